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

from dataclasses import dataclass

from tvm import te, tirx

from ..runtime.layout import Layout
from .definition import Definition, Expr, View, axis, size

# Four magnitudes that average 63 units add up to at most 254 once each is rounded.
LARGEST_MEAN = 63
TINIEST = 2.0**-149
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits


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


def precompute(layout: Layout) -> Definition:
    """void precompute(const float *x, void *workspace, int64_t spans)"""
    spans, span, format, arrangement = size("spans"), layout.span, layout.format, Tables(layout)
    x = te.placeholder((spans, span), "float32", "x")

    def mean_bits(s: Expr, r: Expr) -> Expr:
        a, b, c, d = (tirx.abs(x[s, 4 * r + j]) * 0.25 for j in range(4))
        return tirx.reinterpret("int32", (a + b) + (c + d))  # as integers, NaN > infinity > all else

    def unit_of(s: Expr) -> Expr:
        # Rounded up, so that a denormal unit still keeps q in range.
        return tirx.Select(peak[s] == 0, 0.0, tirx.reinterpret("float32", peak[s]) / LARGEST_MEAN + TINIEST)

    def rounded(s: Expr, i: Expr) -> Expr:
        ratio = x[s, i] / tirx.Select(quantum[s] == 0, 1.0, quantum[s])
        return tirx.reinterpret("int32", ratio + ROUNDER).astype("int16")

    def part(s: Expr, step: Expr, plus: Expr, i: Expr) -> Expr:
        value = q[s, 8 * step + i]
        return tirx.max(tirx.Select(plus == 1, value, -value), tirx.const(0, "int16")).astype("uint8")

    run = axis(span // 4, "run")
    mean = te.compute((spans, span // 4), mean_bits, "mean")
    peak = te.compute((spans,), lambda s: te.max(mean[s, run], run), "peak")
    quantum = te.compute((spans,), unit_of, "quantum")
    unit = te.compute((spans,), lambda s: quantum[s], "unit")
    q = te.compute((spans, span), rounded, "q")
    parts = te.compute((spans, span // 8, 2, 8), part, "parts")

    def entry(s: Expr, step: Expr, half: Expr, index: Expr) -> Expr:
        a, b, c, d = (parts[s, step, index // (1 << j) % 2, 4 * half + j] for j in range(4))
        return (a + b) + (c + d)

    tables = te.compute((spans, span // 8, 2, 16), entry, "tables")

    groups = arrangement.groups or 1
    width, top = span // groups, (1 << format.bits) - 1
    i, k = axis(width, "i"), axis(width, "k")
    net = te.compute((spans, groups), lambda s, g: te.sum(q[s, g * width + i], i), "net")
    minus = te.compute(
        (spans, groups), lambda s, g: te.sum(tirx.min(q[s, g * width + k], tirx.const(0, "int16")), k), "minus"
    )
    if arrangement.groups:
        top, zero = (tirx.const(value, "int16") for value in (top, format.fixed_zero))
        base = te.compute((spans, groups), lambda s, g: minus[s, g] * top - net[s, g] * zero, "group_base")
        total = te.compute((spans, groups // 2, 2), lambda s, pair, g: net[s, 2 * pair + g], "group_total")
    else:
        base = te.compute((spans,), lambda s: minus[s, 0].astype("float32") * top, "base")
        total = te.compute((spans,), lambda s: net[s, 0].astype("float32"), "total")
    views = [View(x, "x"), *(arrangement.view(tensor, 1) for tensor in (unit, tables, base, total))]
    return Definition(("x", "workspace"), [spans], views)
