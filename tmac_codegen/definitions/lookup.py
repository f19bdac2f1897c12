"""Lookup: each bit plane of a run of codes is an index into a table of that run's activations' sums.

    found[group, row]  =  Σ step, table, plane   weight[plane] · tables[step, table][index]
    y                  =  scaled(found)

A plane's weight is the layout's: a power of two for plain codes, and any whole number for a grid's values. Weights in
base 3 have signs for their weights. `tables.py` and `ternary.py` make the tables. The sums are exact: a layout's spans
are short enough for the bits that they are given.
"""

import functools
import operator
from collections.abc import Callable, Iterator

from tvm import te, tirx

from ..layouts.fields import SLAB
from ..layouts.ternary import is_in_base_3
from ..runtime.layout import USUAL_TABLE_SIZE, Layout, Piece
from . import scaling, tables, ternary
from .definition import Definition, axis, looked_up, nibble
from .operands import At, Operands
from .rounding import run_start
from .types import Expr, Index
from .workspace import Workspace

Bytes = Callable[[Piece, Index], Expr]  # reads one of a step's pieces


def workspace(layout: Layout) -> Workspace:
    return (ternary if is_in_base_3(layout) else tables).workspace(layout)


def sum_type(layout: Layout, sum_bits: int) -> str:
    return "uint16" if (sum_bits, workspace(layout).parts["tables"][1]) == (16, "uint8") else f"int{sum_bits}"


def indices(layout: Layout, byte_of: Bytes, row: Index, table: Index) -> Iterator[Expr]:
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


def over_planes(layout: Layout, byte_of: Bytes, row: Index, table: Index, entry: Index, value: Expr) -> Expr:
    """Σ plane  weight · table[index], once summed over `entry`, where `value` is `table[entry]`."""
    planes = zip(indices(layout, byte_of, row, table), layout.plane_weights, strict=True)
    first, *rest = (
        looked_up(value, entry, index) * tirx.convert(weight).astype(str(value.ty))
        for index, weight in (ternary.selections(layout, byte_of, row, table) if is_in_base_3(layout) else planes)
    )
    return sum(rest, first)


def accumulate(
    layout: Layout, streams: int = 1, tokens: int = 1, sum_bits: int = 16, weighs: bool = False
) -> Definition:
    """If it `weighs`, each term is multiplied by its group's sub-scale, and a span has a single sum."""
    tabled, dtype = workspace(layout), sum_type(layout, sum_bits)
    given = Operands(layout, tabled, streams, tokens)
    sub_scales = scaling.sub_scales(given, "found", "sub_scales", "int16") if weighs and layout.groups > 1 else None
    groups = layout.groups * tables.parts_of_group(layout) if sub_scales is None else 1
    (_, count, entries), _ = tabled.parts["tables"]
    steps = layout.steps // groups
    step, table, entry = axis(steps, "step"), axis(count, "table"), axis(entries, "entry")

    def lookups(at: At, group: Expr, row: Expr) -> Expr:
        def byte_of(piece: Piece, byte: Index) -> Expr:
            return given.words(piece, "uint8", at, byte, place)

        place = group * steps + step
        value = given.workspace("tables", at, place, table, entry).astype(dtype)
        term = over_planes(layout, byte_of, row, table, entry, value)
        if sub_scales is not None:
            first = (count * step + table) * layout.table_size
            term *= sub_scales[*at.weights, first // layout.format.group, row].astype(dtype)
        return te.sum(term, [step, table, entry])

    found = given.stage("found", (groups, layout.rows), lookups)
    bias = -1 if is_in_base_3(layout) and not layout.values else 0  # a trit is its code less 1
    return scaling.scaled(given, found, bias, weighed=sub_scales is not None)
