"""The `planes16` layout: bit planes of 16 outputs, for 64-byte vectors.

A vector holds one plane of a *step* of 32 inputs. A nibble holds that plane of four neighbouring codes, and indexes
one of the step's eight tables. Each row has a 32-bit lane, so that one dot product adds up its four entries:

    byte           0     1     2     3     4          63
    low nibble  | t0  | t1  | t2  | t3  | t0  | ... | t3  |
    high nibble | t4  | t5  | t6  | t7  | t4  | ... | t7  |
    row            0                       1          15

    record      | scales | zeros | offsets | span | span | ...
    span        | step | step | ...
    step        | plane 0 | plane 1 | ...

Expand-and-dot reads it too: one bit of each of a row's four bytes makes a quad of inputs that lie four apart.
"""

from ..runtime.errors import TmacError
from ..runtime.formats import Format
from ..runtime.layout import Layout, Piece, digits
from .fields import LONGEST_SPAN, best_span, scales_and_zeros

NAME = "planes16"
ROWS = 16
STEP = 32


def planes16(format: Format) -> Layout:
    if format.codebook or format.bits > 4 or format.super_group or format.group % STEP:
        raise TmacError(
            f"{format} has no kernel: lookup in 64-byte vectors needs 1 to 4 bits, one level of scales, "
            f"no codebook, and groups of a multiple of {STEP}"
        )
    inputs = format.group or LONGEST_SPAN
    codes = Piece("codes", "step", digits(f"bit/1:{format.bits} row/1:16 item/4:4 item/16:2 item/1:4"))
    span = best_span(inputs, STEP, LONGEST_SPAN)
    return Layout(NAME, format, ROWS, inputs, span, STEP, (*scales_and_zeros(format, ROWS), codes))
