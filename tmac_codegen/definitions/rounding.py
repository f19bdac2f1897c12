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
    """No `run` neighbouring activations have a mean magnitude over `limit` units. Unless it is 0, none passes `cap`."""

    run: int
    limit: int
    cap: int = 0

    @property
    def largest_total(self) -> int:
        """The greatest Σ|q| over a run. Each activation may be rounded up by a half."""
        return self.run * self.limit + self.run // 2

    @property
    def largest(self) -> int:
        """The greatest |q|."""
        return self.cap or self.largest_total

    @property
    def share(self) -> float:
        """An activation passes the cap where this share of it passes the limit."""
        return self.limit / self.cap if self.cap else 0


def run_start(run: int, number: Index) -> Any:
    """Where one of a slab's runs starts. The last ends with the slab, and so may overlap the one before."""
    if SLAB % run == 0:
        return number * run
    return min(number * run, SLAB - run) if isinstance(number, int) else tirx.min(number * run, SLAB - run)


def added_in_pairs(terms: Sequence[Expr]) -> Expr:
    middle = len(terms) // 2
    return added_in_pairs(terms[:middle]) + added_in_pairs(terms[middle:]) if middle else terms[0]


def run_mean(value: Callable[[Expr], Expr], i: Expr, run: int, share: float = 0) -> Expr:
    """The mean magnitude of the `run` activations around `i`, or a `share` of its own if that is more.

    It is given as bits, so that NaN > infinity > all else.
    """
    first = i // run * run if SLAB % run == 0 else i // SLAB * SLAB + run_start(run, i % SLAB // run)
    sizes = [tirx.abs(value(first + j)) * (1 / run) for j in range(run)]
    mean = tirx.reinterpret("int32", added_in_pairs(sizes))
    return tirx.max(mean, tirx.reinterpret("int32", tirx.abs(value(i)) * share)) if share else mean


def by_group(layout: Layout, dtype: str = "int16") -> tuple[tuple[int, ...], str]:
    """The shape and type of a sum for each group. A span's several groups are weighed in integers."""
    return (layout.groups,), dtype if layout.groups > 1 else "float32"


def zero_in_base(layout: Layout, bias: int = 0) -> int:
    """The zero point whose term the precompute puts in `base`. With one group in a span, the scaling applies it."""
    return int(layout.format.fixed_zero or 0) + bias if layout.groups > 1 else 0


class Rounded:
    """Takes the finest unit that keeps to a `Rounding`."""

    def __init__(self, layout: Layout, workspace: Workspace, rounding: Rounding) -> None:
        self._layout, self._workspace, self._spans = layout, workspace, size("spans")
        self._x = x = te.placeholder((self._spans, layout.span), "float32", "x")
        i = axis(layout.span, "input")
        run, limit, share = rounding.run, rounding.limit, rounding.share

        def unit_of(span: Expr) -> Expr:  # rounded up, so that a denormal unit still keeps q in range
            return tirx.Select(peak[span] == 0, 0.0, tirx.reinterpret("float32", peak[span]) / limit + TINIEST)

        def nearest(span: Expr, input: Expr) -> Expr:
            ratio = x[span, input] / tirx.Select(quantum[span] == 0, 1.0, quantum[span])
            return tirx.reinterpret("int32", ratio + ROUNDER) - ROUNDER_BITS

        mean = te.compute(x.shape, lambda span, input: run_mean(lambda at: x[span, at], input, run, share), "mean")
        peak = te.compute((self._spans,), lambda span: te.max(mean[span, i], i), "peak")
        self._quantum = quantum = te.compute((self._spans,), unit_of, "quantum")  # not finite where an activation isn't
        self.q: Tensor = te.compute(x.shape, nearest, "q")
        self.net = self.sum_by_group("net", lambda q: q)

    def sum_by_group(self, name: str, term: Callable[[Expr], Expr]) -> Tensor:
        width = self._layout.span // self._layout.groups
        i = axis(width, "input")
        shape = self._spans, self._layout.groups
        return te.compute(shape, lambda span, group: te.sum(term(self.q[span, group * width + i]), i), name)

    def definition(self, **parts: Callable[..., Expr]) -> Definition:
        """Fills the workspace with `unit`, with `total` = Σ q, and with the family's own parts."""

        def unit(span: Index) -> Expr:  # a grid's values are whole multiples of its own unit
            return self._quantum[span] * (1 / self._layout.format.grid.divisor)

        def total(span: Index, group: Index) -> Expr:
            return self.net[span, group]

        parts |= {"unit": unit, "total": total}
        views = [self._workspace.view(self._part(name, parts[name]), 1) for name in self._workspace.parts]
        return Definition(("x", "workspace"), [self._spans], [View(self._x, "x"), *views])

    def _part(self, name: str, value: Callable[..., Expr]) -> Tensor:
        shape, dtype = self._workspace.parts[name]
        names = value.__code__.co_varnames[: 1 + len(shape)]
        return te.compute((self._spans, *shape), lambda *i: value(*i).astype(dtype), name, varargs_names=list(names))
