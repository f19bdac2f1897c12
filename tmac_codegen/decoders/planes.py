"""Bit planes, put back together into codes, so that a dot product can take batches of weights packed for lookup.

A *slab* is 32 inputs, and a row has four bytes of each plane in it. The k-th bits of those four bytes make quad k.
So a quad may take inputs from two groups. Their sub-scales can then be *folded* into the codes. A grid's values are too
large for that, so there the slab's nibbles are first *sorted*: the first group's go low, and the second's high.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tvm import tirx

from ..compiler.prefetching import Reads
from ..compiler.scheduling import Scheduler
from ..compiler.steps import unroll
from ..definitions.operands import At, Operands
from ..definitions.types import Expr, Index, Tensor
from ..layouts.fields import SLAB
from ..machines.instruction import Instruction, load
from ..machines.machine import Machine
from ..runtime.layout import Digit, Layout, Piece
from .decoder import Turns
from .words import ONES, ByWords, word


class Planes(ByWords):
    can_fold = True

    @staticmethod
    def reads(layout: Layout) -> bool:
        return any(piece.digits[-1].axis == "item" for piece in layout.pieces_of("codes"))

    @property
    def value_range(self) -> tuple[int, int]:
        if not self.folded:
            return super().value_range
        zero = int(self.layout.format.fixed_zero or 0)
        corners = [sub * (code - zero) for code in super().value_range for sub in self.layout.format.sub_range]
        return min(corners), max(corners)

    @property
    def _is_sorted(self) -> bool:
        return bool(self.layout.planes) and self.layout.groups > 1 and self.layout.format.group < SLAB

    @property
    def reach(self) -> int:
        return SLAB // 2 if self._is_sorted else SLAB

    def input_of(self, quad: Index, place: Index) -> Any:
        if self._is_sorted:  # which swaps the top bit of the byte's number with that of the bit's
            quad, place = quad // 8 * 8 + place // 2 * 4 + quad % 4, quad // 4 % 2 * 2 + place % 2
        return self._input_as_stored(quad, place)

    def _input_as_stored(self, quad: Index, place: Index) -> Any:
        digits = [digit for digit in reversed(self.layout.pieces_of("codes")[0].digits) if digit.axis == "item"]
        digits.append(Digit("item", self.layout.step, SLAB // self.layout.step))
        input, bit = quad // 8 * SLAB, 1
        for _, unit, extent in digits:  # the first count through a byte's bits, and the rest through the four bytes
            input += (quad // bit if bit < 8 else place // (bit // 8)) % extent * unit
            bit *= extent
        return input

    def words(self, given: Operands) -> Tensor:
        layout, format = self.layout, self.layout.format
        stages = [self._gathered(given, number, piece) for number, piece in enumerate(layout.pieces_of("codes"))]
        joined = self._joining(given)

        def codes(at: At, quad: Expr, row: Expr) -> Expr:
            planes = [each[*at.weights, quad // 8, bit, row] for each in stages for bit in range(int(each.shape[-2]))]
            return joined(planes, (quad % 8).astype("uint32"))

        def folded(at: At, quad: Expr, row: Expr) -> Expr:
            """Borrows between the bytes cancel, since each ends between 0 and 255."""
            two_groups = self.input_of(0, 2) >= format.group
            total = word(-self.value_range[0] * ONES)
            for place, mask in ((0, 0xFFFF), (2, 0xFFFF0000)) if two_groups else ((0, 0xFFFFFFFF),):
                group = self.input_of(quad, place) // format.group
                sub_scale = given.integer("sub_scales", "uint32", at, row, group) + format.sub_range[0]
                centred = (codes(at, quad, row) & word(mask)) - word(int(format.fixed_zero or 0) * ONES & mask)
                total += centred * sub_scale.astype("uint32")
            return total

        return given.weights_stage("words", (layout.span // 4, layout.rows), folded if self.folded else codes)

    def _joining(self, given: Operands) -> Callable[[list[Expr], Expr], Expr]:
        """How a row's words of the planes give the codes of a slab's k-th quad."""

        def joined(planes: list[Expr], k: Expr) -> Expr:
            planes = [_sort_nibbles(plane, word(0xF0F0)) if self._is_sorted else plane for plane in planes]
            bits = ((plane >> k & word(ONES)) << word(n) for n, plane in enumerate(planes))
            return functools.reduce(operator.or_, bits)

        return joined

    def _gathered(self, given: Operands, number: int, piece: Piece) -> Tensor:
        """The stage `planes{number}[slab, plane, row]`: a row's four bytes of a plane, as one word."""
        layout = self.layout

        def value(at: At, slab: Expr, plane: Expr, row: Expr) -> Expr:
            first = slab * (SLAB // layout.step)
            return self._word(piece, lambda step, byte: given.words(piece, "uint8", at, byte, first + step), plane, row)

        return given.weights_stage(f"planes{number}", (layout.span // SLAB, piece.extent("bit"), layout.rows), value)

    def _places(self, piece: Piece, plane: Index, row: Index) -> list[tuple[int, Any]]:
        """The step of the slab, and the byte of the piece, where each of those four bytes lies."""
        firsts = (divmod(self._input_as_stored(0, place), self.layout.step) for place in range(4))
        return [(step, piece.locate(8, row, item, plane)[0]) for step, item in firsts]

    def _word(self, piece: Piece, byte_at: Callable[[int, Index], Expr], plane: Index, row: Index) -> Expr:
        found = (byte_at(*place).astype("uint32") for place in self._places(piece, plane, row))
        return functools.reduce(operator.or_, (byte << word(8 * number) for number, byte in enumerate(found)))

    def unpack(self, sch: Scheduler, machine: Machine, turns: Turns) -> Reads:
        for number, piece in enumerate(self.layout.pieces_of("codes")):
            sch.place(f"planes{number}", turns.slab)
            unroll(sch, sch.tile(f"planes{number}", _gather(Planes(self.layout), piece)).stream)
            sch.use_instruction(f"planes{number}")
        return Reads(turns.slab, SLAB / self.layout.step)


class NarrowPlanes(Planes):
    """For NEON, which selects bits by a mask. Planes are merged two by two, so that quads share most of the work.

    Two planes make two words of 2-bit fields, for the even and the odd quads. Two such words then make two of nibbles.
    """

    @staticmethod
    def reads(layout: Layout) -> bool:
        return layout.name == "narrow-planes"

    def _joining(self, given: Operands) -> Callable[[list[Expr], Expr], Expr]:
        # Were the masks in sight, LLVM would take each quad's bits apart again.
        masks = given.constant("masks", np.array([0xF0F0, 0x55555555, 0x33333333], np.uint32))

        def joined(planes: list[Expr], k: Expr) -> Expr:
            fields, width = [_sort_nibbles(plane, masks[0]) if self._is_sorted else plane for plane in planes], 1
            while len(fields) > 1:
                lows = [low >> (k & word(width)) for low in fields[::2]]
                for place, high in enumerate(fields[1::2]):
                    high <<= ~k & word(width)
                    lows[place] = (lows[place] ^ high) & masks[width] ^ high
                fields, width = lows, 2 * width
            return fields[0] >> (k & word(-width)) & word(ONES * ((1 << len(planes)) - 1))

        return joined


def _sort_nibbles(plane: Expr, mask: Expr) -> Expr:
    """Swaps the high nibbles of the first two bytes, which the mask has, with the low nibbles of the last two."""
    change = (plane >> word(12) ^ plane) & mask
    return plane ^ change ^ change << word(12)


@functools.cache
def _gather(planes: Planes, piece: Piece) -> Instruction:
    """Shuffles each row's four bytes of a slab together, for every plane of a piece."""
    layout = planes.layout
    steps, count = SLAB // layout.step, piece.extent("bit")

    def meaning(codes: Tensor, plane: Expr, row: Expr) -> Expr:
        return planes._word(piece, lambda step, byte: codes[step, byte], plane, row)

    def code(words: Tensor, codes: Tensor) -> Iterator[Expr]:
        for plane, first in itertools.product(range(count), range(0, layout.rows, 16)):
            places = [each for row in range(first, first + 16) for each in planes._places(piece, plane, row)]
            start, end = min(byte for _, byte in places) // 32 * 32, max(byte for _, byte in places) // 32 * 32 + 32
            sources = [load(codes, step * piece.nbytes + start, end - start) for step in range(steps)]
            order = [step * (end - start) + byte - start for step, byte in places]
            yield tirx.reinterpret("uint32x16", tirx.Shuffle(sources, order))

    operands = {"words": ((count, layout.rows), "uint32"), "codes": ((steps, piece.nbytes), "uint8")}
    return Instruction(f"gather_{layout.id}_{piece.first_bit}", operands, meaning, code, axes=("plane", "row"))
