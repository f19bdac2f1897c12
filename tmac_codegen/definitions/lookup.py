"""Lookup: each bit plane of a run of codes is an index into a table of that run's activations' sums.

    found[group, row]  =  Σ step, table, plane   2**plane · tables[step, table][index]
    y                  =  scaled(found)

`tables.py` makes the tables. The sums are exact: a layout's spans are short enough for the bits that they are given.
"""

import functools
import operator
from collections.abc import Callable, Iterator

from tvm import te, tirx

from ..layouts.fields import SLAB
from ..runtime.layout import USUAL_TABLE_SIZE, Layout, Piece
from . import scaling, tables
from .definition import Definition, axis, looked_up, nibble
from .operands import At, Operands
from .rounding import run_start
from .types import Expr, Index

SUMS = {16: "uint16", 32: "int32"}


def indices(layout: Layout, byte_of: Callable[[Piece, Index], Expr], row: Index, table: Index) -> Iterator[Expr]:
    """A row's index into one table of a step, for each plane."""
    size, slabs = layout.table_size, layout.step // SLAB
    for piece in layout.pieces_of("codes"):
        for bit in range(piece.extent("bit")):
            if size == USUAL_TABLE_SIZE:
                byte, shift = piece.locate(8, row, size * table, bit)
                yield nibble(byte_of(piece, byte), shift)
            else:  # an index may straddle bytes, so it is cut from all the bits of its slab
                places = {at: piece.locate(8, row, table % slabs * SLAB + at, bit)[0] for at in range(0, SLAB, 8)}
                slab = functools.reduce(
                    operator.or_, (byte_of(piece, byte).astype("int64") << at for at, byte in places.items())
                )
                yield slab >> run_start(size, table // slabs) & (1 << size) - 1


def over_planes(value: Expr, entry: Index, planes: Iterator[Expr]) -> Expr:
    """Σ plane  2**plane · table[index], once summed over `entry`, where `value` is `table[entry]`."""
    first, *rest = (
        looked_up(value, entry, index) * tirx.const(1 << n, value.ty.dtype) for n, index in enumerate(planes)
    )
    return sum(rest, first)


def accumulate(
    layout: Layout, streams: int = 1, tokens: int = 1, sum_bits: int = 16, weighs: bool = False
) -> Definition:
    """If it `weighs`, each term is multiplied by its group's sub-scale, and a span has a single sum."""
    given, dtype = Operands(layout, tables.workspace(layout), streams, tokens), SUMS[sum_bits]
    sub_scales = scaling.sub_scales(given, "found", "sub_scales", "int16") if weighs and layout.groups > 1 else None
    groups = layout.groups if sub_scales is None else 1
    size = layout.table_size
    steps, count = layout.steps // groups, tables.count(size, layout.step)
    step, table, entry = axis(steps, "step"), axis(count, "table"), axis(1 << size, "entry")

    def lookups(at: At, group: Expr, row: Expr) -> Expr:
        place = group * steps + step
        planes = indices(layout, lambda piece, byte: given.words(piece, "uint8", at, byte, place), row, table)
        term = over_planes(given.workspace("tables", at, place, table, entry).astype(dtype), entry, planes)
        if sub_scales is not None:
            term *= sub_scales[*at.weights, (count * step + table) * size // layout.format.group, row].astype(dtype)
        return te.sum(term, [step, table, entry])

    found = given.stage("found", (groups, layout.rows), lookups)
    return scaling.scaled(given, found, weighed=sub_scales is not None)
