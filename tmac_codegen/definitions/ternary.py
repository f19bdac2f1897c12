"""Lookup for weights in base 3: the tables, and what a row selects from them. `layouts/ternary.py` draws the bits.

A run of 8 inputs has one table, in parts of 16 entries:

    parts 0 and 1    Σ spacing · trit · x over a triple, for each magnitude. The triple's sign weighs the entry.
    part 2           The same over the two singles, plus middle · Σ x over the whole run.
    part 3           Part 2 with the other middle, if there are flags.

An entry is signed, so exact sums would leave three activations only half a byte's range. Instead they are rounded
finely, and each entry is rounded once, as in the T-MAC paper. That halves the error.
"""

from collections.abc import Callable, Iterator

from tvm import te, tirx

from ..layouts.ternary import RUN, Trits
from ..runtime.layout import Layout, Piece
from .definition import Definition, nibble
from .rounding import Rounded, Rounding, added_in_pairs, by_group
from .types import Expr, Index, Tensor
from .workspace import Workspace

FINE_BITS = 7  # of a sum, below its entry's unit
LARGEST_ENTRY = 120  # its thirds and eighths are whole, so a run of equal activations is exact, as is a lone one


def _trits(layout: Layout) -> Trits:
    trits = Trits.of(layout.format)
    assert trits
    return trits


def workspace(layout: Layout) -> Workspace:
    entries = 16 * (2 + len(_trits(layout).middles))
    parts = {"tables": ((layout.steps, layout.step // RUN, entries), "int8"), "unit": ((), "float32")}
    return Workspace(parts | ({"total": by_group(layout)} if layout.groups == 1 else {}), alignment=16)


def selections(
    layout: Layout, byte_of: Callable[[Piece, Index], Expr], row: Index, table: Index
) -> Iterator[tuple[Expr, "Expr | int"]]:
    """A row's indices into one table of a step, each with its weight."""
    magnitudes, singles, signs = layout.pieces_of("symbols")

    def bits(piece: Piece, item: Index, count: int) -> Expr:
        byte, shift = piece.locate(8, row, item)
        return byte_of(piece, byte).astype("int64") >> shift & (1 << count) - 1

    both = byte_of(magnitudes, magnitudes.locate(8, row, 2 * table)[0])
    for half in (0, 1):
        yield nibble(both, 4 * half) + 16 * half, 1 - 2 * bits(signs, 2 * table + half, 1)
    flag_run = layout.format.grid.flag_run
    flag = sum(bits(piece, table // (flag_run // RUN), 1) for piece in layout.pieces_of("flags"))
    yield 16 * flag + bits(singles, 2 * table, 4) + 32, 1


def precompute(layout: Layout) -> Definition:
    spacing, middles = _trits(layout)
    share = max(map(abs, middles)) / spacing

    def quarters(x: Tensor) -> Tensor:
        """A quarter of each table's largest entry, over the spacing. No sum of quarters overflows."""

        def quarter(span: Expr, table: Expr) -> Expr:
            run = [x[span, RUN * table + place] * 0.25 for place in range(RUN)]
            first, second, last = (
                added_in_pairs([tirx.abs(run[place]) for place in part]) for part in ((0, 1, 2), (4, 5, 6), (3, 7))
            )
            if share:
                last += tirx.abs(added_in_pairs([each * share for each in run]))
            first, second, last = (tirx.reinterpret("int32", each) for each in (first, second, last))
            return tirx.max(tirx.max(first, second), last)

        return te.compute((x.shape[0], layout.span // RUN), quarter, "mean")

    fine = 1 << FINE_BITS
    rounded = Rounded(layout, workspace(layout), Rounding(4, LARGEST_ENTRY * fine // spacing // 4), means=quarters)

    def tables(span: Expr, step: Expr, table: Expr, entry: Expr) -> Expr:
        def q(place: Index) -> Expr:
            return rounded.q[span, layout.step * step + RUN * table + place].astype("int16")

        def times(level: Expr, place: Index) -> Expr:
            return ((level - 1) * spacing).astype("int16") * q(place)

        part, index = entry // 16, entry % 16
        triple = added_in_pairs([times((index + 13) // 3**j % 3, part % 2 * 4 + j) for j in range(3)])
        singles = times(index % 4, 3) + times(index // 4, 7)
        if share:
            middle = tirx.Select(part == 2, middles[0], middles[-1]).astype("int16")
            singles += middle * added_in_pairs([q(place) for place in range(RUN)])
        total = tirx.Select(part < 2, triple, singles)
        half, sign_bit, below = (tirx.const(value, "int16") for value in (fine // 2, 15, FINE_BITS))
        return total + half + (total >> sign_bit) >> below  # halves go away from zero, or their bias would add up

    def unit(span: Expr) -> Expr:
        return rounded.quantum[span] * (fine / layout.format.grid.divisor)

    def total(span: Expr, group: Expr) -> Expr:
        return rounded.net[span, group].astype("float32") * (1 / fine)

    return rounded.definition(tables=tables, unit=unit, total=total)
