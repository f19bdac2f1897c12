"""Activations become whole multiples q of a `unit`, one unit for each span. This is the kernels' only error.

Both families' precomputes begin here. Each becomes

    void precompute(const float *x, void *workspace, int64_t spans)
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import te, tirx

from ..layouts.fields import SLAB
from ..runtime.layout import Layout
from .definition import Definition, View, axis, size
from .types import Expr, Index, Tensor
from .workspace import Workspace

TINIEST = 2.0**-149
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000  # adding it leaves the nearest integer in a float's low bits


class Rounding(NamedTuple):
    """No `run` neighbouring activations have a mean magnitude over `limit` units.

    Unless `cap` is 0, nor do any `capped` of them have a mean over that.
    """

    run: int
    limit: int
    cap: int = 0
    capped: int = 1

    @property
    def largest_total(self) -> int:
        """The greatest Σ|q| over a run. Each activation may be rounded up by a half."""
        return self.run * self.limit + self.run // 2

    @property
    def largest(self) -> int:
        """The greatest |q|."""
        return self.capped * self.cap + self.capped // 2 if self.cap else self.largest_total

    @property
    def share(self) -> float:
        """A mean passes the cap where this share of it passes the limit."""
        return self.limit / self.cap if self.cap else 0


def run_start(run: int, number: Index) -> Any:
    """Where one of a slab's runs starts. The last ends with the slab, and so may overlap the one before."""
    if SLAB % run == 0:
        return number * run
    return min(number * run, SLAB - run) if isinstance(number, int) else tirx.min(number * run, SLAB - run)


def added_in_pairs(terms: Sequence[Expr]) -> Expr:
    middle = len(terms) // 2
    return added_in_pairs(terms[:middle]) + added_in_pairs(terms[middle:]) if middle else terms[0]


def run_mean(value: Callable[[Expr], Expr], i: Expr, rounding: Rounding) -> Expr:
    """The mean magnitude of the run around `i`, or a share of that of the capped run if that is more.

    It is given as bits, so that NaN > infinity > all else.
    """

    run, capped = rounding.run, rounding.capped
    first = i // run * run if SLAB % run == 0 else i // SLAB * SLAB + run_start(run, i % SLAB // run)

    def mean(start: int, count: int, share: float) -> Expr:
        sizes = [tirx.abs(value(first + j)) * (share / count) for j in range(start, start + count)]
        return tirx.reinterpret("int32", added_in_pairs(sizes))

    if not rounding.cap:
        return mean(0, run, 1)
    own = mean(0, capped, rounding.share)
    for start in range(capped, run, capped):  # TVM can't tell that reading at i // capped stays within the run
        own = tirx.Select(i % run < start, own, mean(start, capped, rounding.share))
    return tirx.max(mean(0, run, 1), own)


def by_group(layout: Layout, parts: int = 1) -> tuple[tuple[int, ...], str]:
    """The shape and type of a sum for each group, or part of one. A span's several groups are weighed in integers."""
    return (layout.groups * parts,), "int16" if layout.groups > 1 else "float32"


def zero_in_base(layout: Layout, bias: int = 0) -> int:
    """The zero point whose term the precompute puts in `base`. With one group in a span, the scaling applies it."""
    return int(layout.format.fixed_zero or 0) + bias if layout.groups > 1 else 0


class Rounded:
    """Takes the finest unit that keeps to a `Rounding`.

    `means(x)` may give the stage `mean` in its own way. Each group is summed in so many `parts`.
    With `mixed(x, input)`, the stage `mixed` is rounded in the activations' place.
    """

    def __init__(
        self,
        layout: Layout,
        workspace: Workspace,
        rounding: Rounding,
        parts: int = 1,
        means: Callable[[Tensor], Tensor] | None = None,
        mixed: Callable[[Callable[[Index], Expr], Expr], Expr] | None = None,
    ) -> None:
        self._layout, self._workspace, self._spans, self._sums = layout, workspace, size("spans"), layout.groups * parts
        self._x = x = te.placeholder((self._spans, layout.span), "float32", "x")
        if mixed:
            x = te.compute(x.shape, lambda span, input: mixed(lambda at: self._x[span, at], input), "mixed")

        def of_run(span: Expr, input: Expr) -> Expr:
            return run_mean(lambda at: x[span, at], input, rounding)

        def unit_of(span: Expr) -> Expr:  # rounded up, so that a denormal unit still keeps q in range
            return tirx.Select(peak[span] == 0, 0.0, tirx.reinterpret("float32", peak[span]) / rounding.limit + TINIEST)

        def nearest(span: Expr, input: Expr) -> Expr:
            ratio = x[span, input] / tirx.Select(quantum[span] == 0, 1.0, quantum[span])
            return tirx.reinterpret("int32", ratio + ROUNDER) - ROUNDER_BITS

        mean = means(x) if means else te.compute(x.shape, of_run, "mean")
        i = axis(mean.shape[1], "input")
        peak = te.compute((self._spans,), lambda span: te.max(mean[span, i], i), "peak")
        self.quantum = quantum = te.compute((self._spans,), unit_of, "quantum")  # not finite where an activation isn't
        self.q: Tensor = te.compute(x.shape, nearest, "q")
        self.net = self.sum_by_group("net", lambda q: q)

    def sum_by_group(self, name: str, term: Callable[[Expr], Expr]) -> Tensor:
        width = self._layout.span // self._sums
        i = axis(width, "input")
        shape = self._spans, self._sums
        return te.compute(shape, lambda span, group: te.sum(term(self.q[span, group * width + i]), i), name)

    def definition(self, **parts: Callable[..., Expr]) -> Definition:
        """Fills the workspace with `unit`, with `total` = Σ q, and with the family's own parts."""

        def unit(span: Index) -> Expr:  # a grid's values are whole multiples of its own unit
            return self.quantum[span] * (self._layout.value_factor / self._layout.format.grid.divisor)

        def total(span: Index, group: Index) -> Expr:
            return self.net[span, group]

        parts.setdefault("unit", unit)
        parts.setdefault("total", total)
        views = [self._workspace.view(self._part(name, parts[name]), 1) for name in self._workspace.parts]
        return Definition(("x", "workspace"), [self._spans], [View(self._x, "x"), *views])

    def _part(self, name: str, value: Callable[..., Expr]) -> Tensor:
        shape, dtype = self._workspace.parts[name]
        names = value.__code__.co_varnames[: 1 + len(shape)]
        return te.compute((self._spans, *shape), lambda *i: value(*i).astype(dtype), name, varargs_names=list(names))
