"""The `narrow-planes` layout: bit planes of 16 outputs, for table lookups in 16-byte vectors.

Two vectors hold one plane of a *step* of 16 inputs, whose four tables are looked up two at a time. A row has two
neighbouring bytes, so that one pairwise add widens and sums both entries:

    byte           0    1    2    3          15
    low nibble  | t0 | t1 | t0 | t1 | ... | t1 |
    high nibble | t2 | t3 | t2 | t3 | ... | t3 |
    row            0         1          7

    record      | scales | zeros | offsets | span | span | ...
    span        | sub-scales | sub-offsets | step | step | ...
    step        | plane 0 | plane 1 | ...
"""

from ..runtime.formats import Format
from ..runtime.layout import Layout, Piece, digits
from .fields import best_span, scales_and_zeros, sub_scales_in_bytes
from .planes32 import longest_span, planes32

ROWS = 16
STEP = 16


def narrow_planes(format: Format) -> Layout:
    """Its sums are 16 bits wide, as those of `planes32` are, so it serves the same formats."""
    outline, pieces = planes32(format), scales_and_zeros(format, ROWS)
    span = outline.span if format.super_group else best_span(outline.inputs, STEP, longest_span(format))
    if format.super_group:
        pieces += sub_scales_in_bytes(format, span // format.group)
    pieces.append(Piece("codes", "step", digits(f"bit/1:{format.bits} row/1:16 item/4:2 item/8:2 item/1:4")))
    return Layout("narrow-planes", format, ROWS, outline.inputs, span, STEP, tuple(pieces), planes=outline.planes)
