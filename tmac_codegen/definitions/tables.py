"""The lookup family's precompute: one token's activations become tables.

With each rounded activation written q = plus - minus,

    Σ bit·q  =  Σ (plus if bit else minus)  -  Σ minus,

and the first sum on the right, over a run of activations, is the table entry that their bits select. It is exact and
never negative, and the unit is chosen so that it fits in a byte.

So base = -(Σ planes' weights)·Σ minus turns a weighted sum of entries into Σ code·q.

A run has `layout.table_size` activations. Where that doesn't divide a slab of 32 inputs, the slab's last run overlaps
the one before, and its table leaves out the activations that they share.
"""

from collections.abc import Callable
from typing import Any

from tvm import tirx

from ..layouts import weighted
from ..layouts.fields import SLAB
from ..runtime.layout import USUAL_TABLE_SIZE, Layout
from .definition import Definition
from .rounding import Rounded, Rounding, added_in_pairs, by_group, run_start, zero_in_base
from .types import Expr, Index
from .workspace import Workspace


def count(size: int, step: int) -> int:
    """The tables in a step."""
    return step // size if SLAB % size == 0 else step // SLAB * -(-SLAB // size)


def first_input(size: int, step: int, table: Index) -> Any:
    """Where in its step a table's run starts. At other sizes than the usual one, the slabs of a step take turns."""
    slabs = step // SLAB
    return size * table if size == USUAL_TABLE_SIZE else table % slabs * SLAB + run_start(size, table // slabs)


def is_last(size: int, step: int, table: Index) -> Any:
    """Whether a table's run overlaps the one before."""
    return table // (step // SLAB * (SLAB // size)) == 1


def largest_mean(size: int) -> int:
    """Magnitudes with this mean add up to at most 255, even if each is rounded up by a half."""
    return (255 - size // 2) // size


def rounding(layout: Layout) -> Rounding:
    size, mean = layout.table_size, largest_mean(layout.table_size)
    return Rounding(weighted.SHORTEST_SUM, weighted.MEAN, mean, size) if layout.planes else Rounding(size, mean)


def parts_of_group(layout: Layout) -> int:
    """The sums that a group takes. Only heavy planes need more than one."""
    inputs = layout.span // layout.groups
    return inputs // weighted.longest_sum(layout.planes, inputs) if layout.planes else 1


def workspace(layout: Layout) -> Workspace:
    tables = (layout.steps, count(layout.table_size, layout.step), 1 << layout.table_size), "uint8"
    sums = by_group(layout, parts_of_group(layout))
    parts = {"tables": tables, "unit": ((), "float32"), "base": sums, "total": sums}
    return Workspace(parts, alignment=min(2 * layout.step, 64))  # half a step's tables are loaded at once


def table_entry(q: Callable[[Expr], Expr], size: int, step: int, table: Expr, entry: Expr) -> Expr:
    """Σ (plus if bit else minus) over a table's run. `q` gives the step's rounded activations."""
    run = [q(first_input(size, step, table) + j) for j in range(size)]
    for j in range(-SLAB % size):
        run[j] = tirx.Select(is_last(size, step, table), 0, run[j])
    signed = (tirx.Select(entry // (1 << j) % 2 == 1, value, -value) for j, value in enumerate(run))
    return added_in_pairs([tirx.min(tirx.max(value, 0), 255).astype("uint8") for value in signed])


def precompute(layout: Layout) -> Definition:
    size = layout.table_size
    rounded = Rounded(layout, workspace(layout), rounding(layout), parts_of_group(layout))
    low = rounded.sum_by_group("low", lambda q: tirx.min(q, 0))
    top, zero = sum(layout.plane_weights), -layout.planes.least if layout.planes else zero_in_base(layout)

    def tables(span: Expr, step: Expr, table: Expr, entry: Expr) -> Expr:
        return table_entry(lambda input: rounded.q[span, layout.step * step + input], size, layout.step, table, entry)

    def base(span: Expr, group: Expr) -> Expr:
        return top * low[span, group] - zero * rounded.net[span, group]

    return rounded.definition(tables=tables, base=base)
