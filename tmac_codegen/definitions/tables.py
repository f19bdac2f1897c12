"""The lookup family's precompute: one token's activations become tables.

With each rounded activation written q = plus - minus,

    Σ bit·q  =  Σ (plus if bit else minus)  -  Σ minus,

and the first sum on the right, over four activations, is the table entry that four bits select. It is exact and
never negative, and the unit is chosen so that it fits in a byte.

total = Σ q, and base = -(2**bits - 1)·Σ minus turns a weighted sum of entries into Σ code·q. Two-level formats
have both for each group, with the zero point's term in the base.
"""

from collections.abc import Callable

from tvm import te, tirx

from ..runtime.layout import Layout
from .definition import Definition, Expr, View, axis, size
from .rounding import rounded
from .workspace import Workspace

RUN = 4
LARGEST_MEAN = 63  # four such magnitudes add up to at most 254 once each is rounded


def workspace(layout: Layout) -> Workspace:
    parts = {"tables": ((layout.steps, layout.step // RUN, 16), "uint8"), "unit": ((), "float32")}
    if layout.format.super_group:
        pairs = layout.span // layout.format.group // 2
        parts |= {"group_base": ((pairs, 2), "int16"), "group_total": ((pairs, 2), "int16")}
    else:
        parts |= {"base": ((), "float32"), "total": ((), "float32")}
    return Workspace(parts, alignment=2 * layout.step)  # half a step's tables are loaded at once


def table_entry(q: Callable[[int], Expr], index: Expr) -> Expr:
    """Σ (plus if bit else minus) over four rounded activations."""
    signed = (tirx.Select(index // (1 << j) % 2 == 1, q(j), -q(j)) for j in range(RUN))
    a, b, c, d = (tirx.min(tirx.max(value, 0), 255).astype("uint8") for value in signed)
    return (a + b) + (c + d)


def precompute(layout: Layout) -> Definition:
    """void precompute(const float *x, void *workspace, int64_t spans)"""
    spans, format = size("spans"), layout.format
    width = format.group if format.super_group else layout.span
    groups, top, j, k = layout.span // width, (1 << format.bits) - 1, axis(width, "j"), axis(width, "k")

    def entry(s: Expr, step: Expr, table: Expr, index: Expr) -> Expr:
        return table_entry(lambda j: q[s, layout.step * step + RUN * table + j], index)

    x = te.placeholder((spans, layout.span), "float32", "x")
    q, unit = rounded(x, RUN, LARGEST_MEAN)
    tables = te.compute((spans, layout.steps, layout.step // RUN, 16), entry, "tables")
    net = te.compute((spans, groups), lambda s, g: te.sum(q[s, g * width + j], j), "net")
    low = te.compute((spans, groups), lambda s, g: te.sum(tirx.min(q[s, g * width + k], 0), k), "low")
    if format.super_group:

        def group_base(s: Expr, p: Expr, g: Expr) -> Expr:
            return (low[s, 2 * p + g] * top - net[s, 2 * p + g] * format.fixed_zero).astype("int16")

        base = te.compute((spans, groups // 2, 2), group_base, "group_base")
        total = te.compute((spans, groups // 2, 2), lambda s, p, g: net[s, 2 * p + g].astype("int16"), "group_total")
    else:
        base = te.compute((spans,), lambda s: (low[s, 0] * top).astype("float32"), "base")
        total = te.compute((spans,), lambda s: net[s, 0].astype("float32"), "total")
    views = [workspace(layout).view(tensor, 1) for tensor in (unit, tables, base, total)]
    return Definition(("x", "workspace"), [spans], [View(x, "x"), *views])
