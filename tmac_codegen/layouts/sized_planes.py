"""The `sized-planes` layouts: bit planes for tables of 2, 3, 5 or 6 inputs. They take no more memory than any others.

A row has one lane of bytes for each *slab* of 32 inputs in a step. Four vectors hold a plane, and a lane's 32 bits
run down through them. Indices are cut from those bits in order. With tables of 6:

    bit of the byte     0   1   2   3   4   5   6   7
    vector 0          | t0                    | t1
    vector 1            t1            | t2
    vector 2            t2    | t3                    |
    vector 3          | t4    | t4, t5        | t5    |      the last ends with the slab

    record      | scales | zeros | offsets | span | span | ...
    span        | step | step | ...
    step        | plane 0 | plane 1 | ...
"""

from ..runtime.errors import TmacError
from ..runtime.formats import Format
from ..runtime.layout import Layout, Piece, digits
from .fields import LONGEST_SPAN, SLAB, best_span, require_plain_values, scales_and_zeros

SIZES = 2, 3, 5, 6


def sized_planes(format: Format, size: int, rows: int, slabs: int, sum_bits: int) -> Layout:
    require_plain_values(format)
    step = slabs * SLAB
    if format.codebook or format.bits > 4 or format.super_group or format.group % step:
        raise TmacError(
            f"{format} has no kernel with tables of {size}: on this CPU they need 1 to 4 bits, no codebook, "
            f"one level of scales, and groups of a multiple of {step}"
        )
    largest_sum = ((1 << format.bits) - 1) * 255 * -(-SLAB // size)  # of a slab
    longest = min(LONGEST_SPAN, (1 << sum_bits) // largest_sum * SLAB)
    inputs = format.group or longest
    codes = Piece("codes", "step", digits(f"bit/1:{format.bits} item/8:4 row/1:{rows} item/32:{slabs} item/1:8"))
    pieces, span = (*scales_and_zeros(format, rows), codes), best_span(inputs, step, longest)
    return Layout(f"sized-planes-{size}", format, rows, inputs, span, step, pieces, table_size=size)
