"""Bit planes, put back together into codes, so that a dot product can take batches of weights packed for lookup.

A *slab* is 32 inputs, and a row has four bytes of each plane in it. The k-th bits of those four bytes make quad k.
With two levels of scales, a quad may span groups. Unless the CPU sums those apart, each code is therefore *folded*:
multiplied by its group's sub-scale.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from tvm import tirx

from ..runtime.layout import Digit, Layout, Piece
from .operands import At, Operands
from .types import Expr, Index, Tensor

SLAB = 32
ONES = 0x01010101


def has_planes(layout: Layout) -> bool:
    return any(piece.digits[-1].axis == "item" for piece in layout.pieces_of("codes"))


def input_of(layout: Layout, quad: Index, byte: Index) -> Any:
    """Which of a span's inputs is at a place in a quad."""
    digits = [digit for digit in reversed(layout.pieces_of("codes")[0].digits) if digit.axis == "item"]
    digits.append(Digit("item", layout.step, SLAB // layout.step))
    input, place = quad // 8 * SLAB, 1
    for _, unit, extent in digits:  # the first count through the bits of a byte, and the rest through the four bytes
        input += (quad // place if place < 8 else byte // (place // 8)) % extent * unit
        place *= extent
    return input


def pairs_keep_apart(layout: Layout) -> bool:
    """Whether the first two inputs of a slab's quads are all of one group, and the last two likewise."""
    return all(
        len({input_of(layout, quad, byte) // layout.format.group for quad in range(8) for byte in pair}) == 1
        for pair in ((0, 1), (2, 3))
    )


def places(layout: Layout, piece: Piece, bit: Index, row: Index) -> list[tuple[int, Any]]:
    """The step of a slab, and the byte of the piece, for each of a row's four bytes of a plane."""
    firsts = (divmod(input_of(layout, 0, byte), layout.step) for byte in range(4))
    return [(step, piece.locate(8, row, item, bit)[0]) for step, item in firsts]


def word_of(layout: Layout, piece: Piece, byte_at: Callable[[int, Index], Expr], bit: Index, row: Index) -> Expr:
    found = (byte_at(*place).astype("uint32") for place in places(layout, piece, bit, row))
    return functools.reduce(operator.or_, (byte << word(8 * number) for number, byte in enumerate(found)))


def word(value: int) -> Expr:
    return tirx.const(value % (1 << 32), "uint32")


def words(given: Operands, lowest: int, folds: bool) -> Tensor:
    """The stage `words[quad, row]`, whose four bytes are a quad's values less `lowest`."""
    layout, format = given.layout, given.layout.format
    stages = [_gathered(given, number, piece) for number, piece in enumerate(layout.pieces_of("codes"))]

    def codes(at: At, quad: Expr, row: Expr) -> Expr:
        planes = (each[*at.weights, quad // 8, bit, row] for each in stages for bit in range(int(each.shape[-2])))
        shift = (quad % 8).astype("uint32")
        return functools.reduce(
            operator.or_, ((bits >> shift & word(ONES)) << word(n) for n, bits in enumerate(planes))
        )

    def folded(at: At, quad: Expr, row: Expr) -> Expr:
        """Borrows between the bytes cancel, since each ends between 0 and 255."""
        apart = input_of(layout, 0, 2)
        total = word(-lowest * ONES)
        for byte, mask in ((0, 0xFFFF), (2, 0xFFFF0000)) if apart >= format.group else ((0, 0xFFFFFFFF),):
            group = input_of(layout, quad, byte) // format.group
            sub_scale = given.integer("sub_scales", "uint32", at, row, group) + format.sub_range[0]
            centred = (codes(at, quad, row) & word(mask)) - word(int(format.fixed_zero or 0) * ONES & mask)
            total += centred * sub_scale.astype("uint32")
        return total

    return given.weights_stage("words", (layout.span // 4, layout.rows), folded if folds else codes)


def _gathered(given: Operands, number: int, piece: Piece) -> Tensor:
    layout = given.layout

    def value(at: At, slab: Expr, plane: Expr, row: Expr) -> Expr:
        first = slab * (SLAB // layout.step)
        return word_of(
            layout, piece, lambda step, byte: given.words(piece, "uint8", at, byte, first + step), plane, row
        )

    return given.weights_stage(f"planes{number}", (layout.span // SLAB, piece.extent("bit"), layout.rows), value)
