"""The `ternary` layouts: weights of three levels in base 3, at 14 bits for each 8.

Three weights are a number from -13 to 13 in balanced base 3. Its magnitude is a nibble, which indexes a table, and its
sign is a bit. A run of 8 inputs has two such *triples*. The two weights left over, of two bits each, share a nibble:

    input       0   1   2   3   4   5   6   7
              | triple    | s | triple    | s |           each half is a symbol of 7 bits

A row has one byte in each vector. Where it has under 8 signs or flags in a step, several rows share a byte, so that
the piece, repeated across a vector, gives each row its own.

    record      | scales | span | span | ...
    span        | sub-scales | step | step | ...          a step is a group of 16 inputs, or else 32
    step        | magnitudes | singles | signs | flags |
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..runtime.errors import TmacError
from ..runtime.formats import Format
from ..runtime.layout import Digit, Layout, Piece, Table, digits
from .fields import LONGEST_SPAN, SLAB, powers_of_two, scales_and_zeros
from .planes32 import paired_sub_scales

RUN = 8
_NO_ENTRY = 0xFF  # four levels of 3, for the symbols that mean nothing


def _entry(symbol: int) -> int:
    magnitude, single, negative = symbol & 15, symbol >> 4 & 3, symbol >> 6
    if magnitude > 13 or single > 2 or (negative and not magnitude):
        return _NO_ENTRY
    number = 13 - magnitude if negative else 13 + magnitude
    return sum(number // 3**place % 3 << 2 * place for place in range(3)) | single << 6


TABLE = Table(run=4, width=2, entries=tuple(map(_entry, range(128))))


def is_in_base_3(layout: Layout) -> bool:
    return layout.table == TABLE


class Trits(NamedTuple):
    """A weight's value is `spacing · (level - 1) + middles[flag]`."""

    spacing: int
    middles: tuple[int, ...]

    @staticmethod
    def of(format: Format) -> "Trits | None":
        """None unless it has such values. Without values of its own, a grid's are its codes less 1."""
        grid = format.grid
        if (
            not grid.entries
            or grid.run not in (4, RUN)
            or grid.levels.max() > 2
            or format.bits < 2 + bool(grid.flag_run)
        ):
            return None
        if not grid.values:
            return None if grid.flag_run else Trits(1, (0,))
        sets = [grid.values[flag << format.bits - 1 :][:3] for flag in range(1 + bool(grid.flag_run))]
        spacing = sets[0][1] - sets[0][0]
        is_even = all(middle - low == high - middle == spacing >= abs(middle) for low, middle, high in sets)
        return Trits(spacing, tuple(middle for _, middle, _ in sets)) if is_even and spacing in (1, 2, 4, 8) else None


def ternary32(format: Format) -> Layout:
    """For byte shuffles on 32-byte vectors. Its rows lie as in the odd plane of `planes32`."""
    return _layout(format, (4, 16, 8, 2, 1), lambda groups: paired_sub_scales("sub_scales", groups, format.sub_bits))


def ternary16(format: Format) -> Layout:
    """For 16-byte vectors."""
    units = 8, 4, 2, 1

    def sub_scales(groups: int) -> list[Piece]:
        parts = powers_of_two(format.sub_bits)
        return [Piece("sub_scales", "span", _order(units, groups, bits), first) for first, bits in parts]

    return _layout(format, units, sub_scales)


def _order(row_units: Sequence[int], items: int, bits: int) -> tuple[Digit, ...]:
    """A row's items fill its byte, and then the next vector. If they don't, the leading digits of the row do."""
    in_byte = min(items, 8 // bits)
    shared = (8 // (in_byte * bits)).bit_length() - 1
    own, sharing = (" ".join(f"row/{unit}:2" for unit in part) for part in (row_units[shared:], row_units[:shared]))
    return digits(f"item/{in_byte}:{items // in_byte} {own} {sharing} item/1:{in_byte} bit/1:{bits}")


def _layout(format: Format, row_units: Sequence[int], sub_scales: Callable[[int], list[Piece]]) -> Layout:
    """`row_units` are the binary digits of a row, in the order in which they make its place in a vector."""
    rows, inputs, flag_run = 1 << len(row_units), format.super_group or format.group, format.grid.flag_run
    step = min(format.group, SLAB) if format.super_group else SLAB
    has_levels = not format.super_group or (format.group in (16, 32) and format.grid.values)
    is_shaped = inputs in (LONGEST_SPAN, 2 * LONGEST_SPAN) and has_levels and flag_run in (0, RUN, 16, step)
    if not (Trits.of(format) and is_shaped and format.zeros == "constant" and not format.offsets):
        raise TmacError(
            f"{format.label} has no kernel in base 3, which needs a grid of three evenly spaced values, "
            f"no zero points or offsets, and a scale for {LONGEST_SPAN} or {2 * LONGEST_SPAN} inputs"
        )

    pieces = scales_and_zeros(format, rows) + (sub_scales(LONGEST_SPAN // format.group) if format.super_group else [])
    for first, bits in powers_of_two(len(TABLE.entries).bit_length() - 1):
        pieces.append(Piece("symbols", "step", _order(row_units, step // TABLE.run, bits), first))
    if flag_run:
        pieces.append(Piece("flags", "step", _order(row_units, step // flag_run, 1)))
    return Layout(f"ternary{rows}", format, rows, inputs, LONGEST_SPAN, step, tuple(pieces), table=TABLE)
