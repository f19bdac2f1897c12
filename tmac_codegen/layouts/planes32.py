"""The `planes32` layout: bit planes of 32 outputs, for byte shuffles on 32-byte vectors.

A nibble holds one plane of four neighbouring codes, and indexes one table. A byte holds two nibbles, for the
two tables of a *step* of eight inputs. Planes go in pairs, so that one multiply-add widens and weights both:

    byte          0     1     2     3          30    31
    vector     | p0  | p1  | p0  | p1  | ... | p0  | p1  |      16 slots, two planes each
    slot          0           1                15

The odd plane of 1- and 3-bit codes has a vector to itself, with a byte for each of the 32 slots.

    record     | scales | zeros | offsets | span | span | ...
    span       | sub-scales | sub-offsets | step | step | ...
    step       | paired planes | odd plane |

Slots hold the rows in the order 0-3, 8-11, 4-7, 12-15 (then the same from 16), which interleaving the 16-bit
sums with zeros turns back into rows 0-7 and 8-15.
"""

from typing import Any

from ..runtime.errors import TmacError
from ..runtime.formats import Format
from ..runtime.layout import Field, Layout, Piece, digits
from .fields import LONGEST_SPAN, best_span, powers_of_two, scales_and_zeros, stored_sub_bits
from .weighted import SHORTEST_SUM, longest_sum, weighted_planes

ROWS = 32
STEP = 8


def row_in(slot: Any) -> Any:
    """The row that a slot holds. The permutation is its own inverse."""
    return slot // 16 * 16 + slot // 4 % 2 * 8 + slot // 8 % 2 * 4 + slot % 4


def planes32(format: Format) -> Layout:
    if format.codebook or format.bits > 4:
        raise TmacError(f"{format.label} has no kernel: table lookup needs 1 to 4 bits and no codebook")
    planes = weighted_planes(format)
    if planes and (format.zeros != "constant" or format.offsets):
        raise TmacError(f"{format.label} has no kernel: a grid's values take no zero points or offsets")
    if format.super_group:
        inputs, span = format.super_group, _two_level_span(format)
    else:
        inputs = format.group or longest_span(format)
        span = best_span(inputs, SHORTEST_SUM if planes else STEP, longest_span(format))

    pieces = scales_and_zeros(format, ROWS)
    if format.super_group:
        sizes = span // format.group, stored_sub_bits(format)
        pieces += paired_sub_scales("sub_scales", *sizes) + paired_sub_scales("sub_offsets", *sizes) * format.offsets

    nibbles, pairs = "item/4:2 item/1:4", format.bits // 2
    if pairs:
        order = f"row/16:2 bit/2:{pairs} row/4:2 row/8:2 row/1:4 bit/1:2 {nibbles}"
        pieces.append(Piece("codes", "step", digits(order)))
    if format.bits % 2:
        pieces.append(Piece("codes", "step", digits(f"row/4:2 row/16:2 row/8:2 row/1:4 {nibbles}"), 2 * pairs))
    return Layout("planes32", format, ROWS, inputs, span, STEP, tuple(pieces), planes=planes)


def longest_span(format: Format) -> int:
    """A table's entries are at most 255, and their weighted sum over a span must fit in 16 bits."""
    if planes := weighted_planes(format):
        return longest_sum(planes, LONGEST_SPAN)
    return LONGEST_SPAN if ((1 << format.bits) - 1) * 255 * LONGEST_SPAN // 4 < 1 << 16 else LONGEST_SPAN // 2


def _two_level_span(format: Format) -> int:
    # One group's sum must fit a signed 16-bit number, and groups are scaled in pairs.
    if format.group not in (16, 32) or format.super_group % LONGEST_SPAN or format.zeros != "constant":
        raise TmacError(
            f"{format.label} has no kernel: two-level scales need groups of 16 or 32, "
            f"super-groups of a multiple of {LONGEST_SPAN}, and a constant zero point"
        )
    if format.bits == 1 and not (format.offsets or format.grid.values):
        raise TmacError(f"{format.label} has no kernel: two-level scales on one bit need offsets")
    return LONGEST_SPAN


def paired_sub_scales(field: Field, groups: int, sub_bits: int) -> list[Piece]:
    """Vectors of 8 rows by 2 groups, in words of up to 16 bits. Further rows, then further groups, fill each word."""
    pieces = []
    for first, bits in powers_of_two(sub_bits):
        octets = min(4, 16 // bits)
        pairs = min(16 // bits // octets, groups // 2)
        order = f"item/{2 * pairs}:{groups // (2 * pairs)} row/{8 * octets}:{4 // octets} row/1:8 item/1:2"
        pieces.append(Piece(field, "span", digits(f"{order} item/2:{pairs} row/8:{octets} bit/1:{bits}"), first))
    return pieces
