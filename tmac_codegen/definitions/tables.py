"""Precompute: one token's activations become tables.

Activations are rounded to whole multiples q of a `unit`, one unit for each span. With q = plus - minus,

    Σ bit·q  =  Σ (plus if bit else minus)  -  Σ minus,

and the first sum on the right, over four activations, is the table entry that four bits select. It is exact and
never negative, and the unit is chosen so that it fits in a byte. So rounding the activations is the only error,
whatever the weights are.

    span     | table | table | ... | unit, base, total | group_base ... | group_total ... |
               16 bytes each         float32             int16, only for two-level formats

total = Σ q, and base = -(2**bits - 1)·Σ minus turns a weighted sum of entries into Σ code·q.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import te, tirx

from ..runtime.layout import Layout
from .definition import Definition, Expr, View, axis, size

# Four magnitudes that average 63 units add up to at most 254 once each is rounded.
LARGEST_MEAN = 63
TINIEST = 2.0**-149
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000  # adding it leaves the nearest integer in a float's low bits


@dataclass(frozen=True)
class Tables:
    """The arrangement of one token's tables."""

    layout: Layout

    @property
    def groups(self) -> int:
        """Groups in a span that have integer scales of their own."""
        return self.layout.span // self.layout.format.group if self.layout.format.super_group else 0

    @property
    def span_bytes(self) -> int:
        return 4 * self.layout.span + 16 + 4 * self.groups

    def parts(self) -> dict[str, tuple[int, tuple[int, ...], str]]:
        """The byte offset, shape and type of each part of a span."""
        span, end = self.layout.span, 4 * self.layout.span
        parts = {"tables": (0, (span // 8, 2, 16), "uint8"), "unit": (end, (), "float32")}
        if not self.groups:
            return parts | {"base": (end + 4, (), "float32"), "total": (end + 8, (), "float32")}
        return parts | {
            "group_base": (end + 16, (self.groups,), "int16"),
            "group_total": (end + 16 + 2 * self.groups, (self.groups // 2, 2), "int16"),
        }

    def view(self, tensor: Expr, *spans_apart: Expr) -> View:
        """Places a part, whose leading axes step over the given numbers of spans."""
        offset, _, dtype = self.parts()[tensor.name]
        stride = self.span_bytes // {"uint8": 1, "int16": 2, "float32": 4}[dtype]
        return View(tensor, "workspace", offset, [spans * stride for spans in spans_apart])


def run_mean(value: Callable[[Expr], Expr], i: Expr) -> Expr:
    """The mean magnitude of the four activations around `i`, as bits: NaN > infinity > all else."""
    a, b, c, d = (tirx.abs(value(i // 4 * 4 + j)) * 0.25 for j in range(4))
    return tirx.reinterpret("int32", (a + b) + (c + d))


def table_entry(q: Callable[[int], Expr], index: Expr) -> Expr:
    """Σ (plus if bit else minus) over four rounded activations."""
    signed = (tirx.Select(index // (1 << j) % 2 == 1, q(j), -q(j)) for j in range(4))
    a, b, c, d = (tirx.min(tirx.max(value, 0), 255).astype("uint8") for value in signed)
    return (a + b) + (c + d)


def precompute(layout: Layout) -> Definition:
    """void precompute(const float *x, void *workspace, int64_t spans)"""
    spans, span, format, arrangement = size("spans"), layout.span, layout.format, Tables(layout)
    groups = arrangement.groups or 1
    width, top = span // groups, (1 << format.bits) - 1
    i, j, k = axis(span, "i"), axis(width, "j"), axis(width, "k")

    def unit_of(s: Expr) -> Expr:  # rounded up, so that a denormal unit still keeps q in range
        return tirx.Select(peak[s] == 0, 0.0, tirx.reinterpret("float32", peak[s]) / LARGEST_MEAN + TINIEST)

    def rounded(s: Expr, i: Expr) -> Expr:
        ratio = x[s, i] / tirx.Select(quantum[s] == 0, 1.0, quantum[s])
        return tirx.reinterpret("int32", ratio + ROUNDER) - ROUNDER_BITS

    def entry(s: Expr, step: Expr, half: Expr, index: Expr) -> Expr:
        return table_entry(lambda j: q[s, 8 * step + 4 * half + j], index)

    x = te.placeholder((spans, span), "float32", "x")
    mean = te.compute((spans, span), lambda s, i: run_mean(lambda at: x[s, at], i), "mean")
    peak = te.compute((spans,), lambda s: te.max(mean[s, i], i), "peak")
    quantum = te.compute((spans,), unit_of, "quantum")
    q = te.compute((spans, span), rounded, "q")
    tables = te.compute((spans, span // 8, 2, 16), entry, "tables")
    unit = te.compute((spans,), lambda s: quantum[s], "unit")
    net = te.compute((spans, groups), lambda s, g: te.sum(q[s, g * width + j], j), "net")
    low = te.compute((spans, groups), lambda s, g: te.sum(tirx.min(q[s, g * width + k], 0), k), "low")
    if arrangement.groups:
        zero = format.fixed_zero
        base = te.compute(
            (spans, groups), lambda s, g: (low[s, g] * top - net[s, g] * zero).astype("int16"), "group_base"
        )
        total = te.compute(
            (spans, groups // 2, 2), lambda s, pair, g: net[s, 2 * pair + g].astype("int16"), "group_total"
        )
    else:
        base = te.compute((spans,), lambda s: (low[s, 0] * top).astype("float32"), "base")
        total = te.compute((spans,), lambda s: net[s, 0].astype("float32"), "total")
    views = [View(x, "x"), *(arrangement.view(tensor, 1) for tensor in (unit, tables, base, total))]
    return Definition(("x", "workspace"), [spans], views)
