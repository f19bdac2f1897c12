"""Cheaper ways to expand plain codes whose low four bits lie two to a byte. A schedule picks them for its machine."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import tirx

from ..definitions.decoder import Decoding
from ..definitions.operands import At, Operands
from ..definitions.rounding import added_in_pairs
from ..definitions.types import Expr, Index, Tensor
from ..runtime.layout import Piece
from .decoder import byte
from .plain import Plain


def quicker(decoder: Decoding) -> Decoding | None:
    """For plain codes, where products take unsigned bytes. Whole bytes need no expanding."""
    if type(decoder) is not Plain or decoder.bias:
        return None
    kinds = {(4,): Mixed, (4, 2): Inserted, (8,): Plain}
    kind = kinds.get(tuple(piece.extent("bit") for piece in decoder.layout.pieces_of("codes")))
    return kind(decoder.layout) if kind else None


def _partner(quad: Index) -> Any:
    """The quad that has the other nibbles of the same bytes."""
    return quad // 2 * 2 + 1 - quad % 2


def _stored(given: Operands, piece: Piece, at: At, quad: Expr, row: Expr, input: Expr) -> tuple[Expr, Expr]:
    """The byte that holds a code's part of a piece, and how far up that lies."""
    quads = given.layout.step // 4
    place, shift = piece.locate(8, row, quad % quads * 4 + input)
    return given.words(piece, "uint8", at, place, quad // quads), tirx.convert(shift).astype("uint8")


class Mixed(Plain):
    """Two codes of four bits for one shift, where masking them apart takes two operations.

    With `low` and `high` in one byte, and their activations a and b,

        low · a + high · b  =  (16 · low) · (a - b/16)/16  +  (low + 16 · high) · b/16.

    So one quad is the stored bytes shifted up, the next is those bytes as they lie, and the activations are mixed
    before they are rounded. The error in a is then that of one rounding, plus a sixteenth of another.
    """

    mixes = True

    @property
    def value_range(self) -> tuple[int, int]:
        return 0, 255

    def mixed(self, x: Callable[[Index], Expr], input: Expr) -> Expr:
        partner = x(input // 8 * 8 + 4 + input % 4)
        return (x(input) - tirx.Select(input % 8 < 4, partner, 0.0) * (1 / 16)) * (1 / 16)

    def total(self, net: Expr, q: Callable[[int], Expr], count: int) -> Expr:
        return 16 * net + added_in_pairs([q(input) for input in range(count) if input % 8 >= 4])

    def expanded(self, given: Operands) -> Tensor:
        (piece,) = self.layout.pieces_of("codes")

        def code(at: At, quad: Expr, row: Expr, input: Expr) -> Expr:
            stored, shift = _stored(given, piece, at, quad, row, input)
            return stored << byte(4) - shift

        return given.weights_stage(self.stage, (self.layout.span // 4, self.layout.rows, 4), code)


class Inserted(Plain):
    """Six bits, for a CPU that can shift one piece into the other. One mask then clears what came along."""

    @property
    def reach(self) -> int:
        return 8

    def input_of(self, quad: Index, place: Index) -> Any:
        """High nibbles come first, so that the low ones can then be overwritten in their register."""
        return 4 * _partner(quad) + place

    def expanded(self, given: Operands) -> Tensor:
        mask = given.constant(
            "mask", np.array([63], np.uint8)
        )  # were it in sight, LLVM would mask each piece by itself

        def code(at: At, quad: Expr, row: Expr, input: Expr) -> Expr:
            pieces = self.layout.pieces_of("codes")
            low, high = (_stored(given, piece, at, _partner(quad), row, input) for piece in pieces)
            joined = low[0] >> low[1] & byte(15) | high[0] >> high[1] << byte(4)
            return tirx.Select(high[1] == byte(6), joined, joined & mask[0])

        return given.weights_stage(self.stage, (self.layout.span // 4, self.layout.rows, 4), code)
