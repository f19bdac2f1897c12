"""Weights in base 3, turned back into codes, so that a dot product can take batches of weights packed for lookup.

`layouts/ternary.py` draws them. A *chunk* is 16 inputs, for which a row has four symbols. Each becomes a byte of four
levels, and the k-th levels of the four bytes make quad k.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tvm import tirx

from ..compiler.prefetching import Reads
from ..compiler.scheduling import Loop, Scheduler
from ..compiler.steps import unroll, vectorize
from ..definitions.operands import At, Operands
from ..definitions.types import Expr, Index, Statement, Tensor
from ..layouts.fields import SLAB
from ..layouts.ternary import TABLE, is_in_base_3
from ..machines.instruction import Instruction, constant_bytes, load, named, repeated, splat
from ..machines.machine import Machine
from ..runtime.layout import Field, Layout, Piece
from .decoder import Decoder, Turns, byte

CHUNK = 4 * TABLE.run


class Ternary(Decoder):
    @staticmethod
    def reads(layout: Layout) -> bool:
        return is_in_base_3(layout)

    @property
    def slab(self) -> int:
        return SLAB

    @property
    def reach(self) -> int:
        return CHUNK

    def input_of(self, quad: Index, place: Index) -> Any:
        return quad // 4 * CHUNK + place * 4 + quad % 4

    @property
    def _fields(self) -> list[Field]:
        return ["symbols", "flags"] if self.layout.pieces_of("flags") else ["symbols"]

    def expanded(self, given: Operands) -> Tensor:
        layout = self.layout
        shape = layout.steps, layout.step // CHUNK, layout.rows, 4

        def gathered(field: Field) -> Tensor:
            def value(at: At, step: Expr, chunk: Expr, row: Expr, input: Expr) -> Expr:
                def byte_of(piece: Piece, place: Index) -> Expr:
                    return given.words(piece, "uint8", at, place, step)

                return _unpacked(layout, field, byte_of, chunk, row, input)

            return given.weights_stage(f"whole_{field}", shape, value)

        levels, *flags = map(gathered, self._fields)

        def code(at: At, quad: Expr, row: Expr, input: Expr) -> Expr:
            place = *at.weights, quad // (layout.step // 4), quad // 4 % shape[1], row, input
            level = levels[place] >> (quad % 4 * 2).astype("uint8") & byte(3)
            return functools.reduce(operator.or_, (each[place] for each in flags), level) + byte(self.bias)

        return given.weights_stage(self.stage, (layout.span // 4, layout.rows, 4), code)

    def expand(self, sch: Scheduler, machine: Machine, quad: Loop) -> None:
        vectorize(sch, self.stage, machine.vector_bytes)

    def unpack(self, sch: Scheduler, machine: Machine, turns: Turns) -> Reads:
        for field in self._fields:
            stage = f"whole_{field}"
            sch.place(stage, turns.slab)
            loops = sch.tile(stage, _unpack(self.layout, field))
            sch.use_instruction(stage)
            unroll(sch, loops.stream, loops.step)
        return Reads(turns.slab, SLAB / self.layout.step)


def _item(layout: Layout, field: Field, chunk: Index, input: Index) -> Any:
    """The symbol, or the flag, at a place in a chunk's quads."""
    return (4 * chunk + input) // (layout.format.grid.flag_run // TABLE.run if field == "flags" else 1)


def _joined(layout: Layout, parts: Sequence[Expr], number: Callable[[int], Expr]) -> Expr:
    """From each piece's bits: a symbol's four levels, or a flag at the top of a code. They may be vectors."""
    if len(parts) == 1:
        return parts[0] << number(layout.format.bits - 1)
    magnitude, single, sign = parts
    triple = tirx.Select(sign == number(0), number(13) + magnitude, number(13) - magnitude)
    third = triple * number(7) + number(7) >> number(6)  # these two divide by 9 and by 3, within a byte
    second = (triple - third * number(9)) * number(11) >> number(5)
    return triple + second + third * number(7) | single << number(6)


def _unpacked(layout: Layout, field: Field, byte_of: Callable[[Piece, Index], Expr], *index: Index) -> Expr:
    (chunk, row, input), parts = index, []
    for piece in layout.pieces_of(field):
        place, shift = piece.locate(8, row, _item(layout, field, chunk, input))
        parts.append(
            byte_of(piece, place) >> tirx.convert(shift).astype("uint8") & byte((1 << piece.extent("bit")) - 1)
        )
    return _joined(layout, parts, byte)


@functools.cache
def _unpack(layout: Layout, field: Field) -> Instruction:
    """A step. It spreads each piece over a byte for each row and item, and then interleaves the items."""
    pieces, rows, chunks = layout.pieces_of(field), layout.rows, layout.step // CHUNK
    places = [layout.pieces_of("symbols")[0].locate(8, row)[0] for row in range(rows)]  # of the rows in a vector

    def meaning(*operands: Any) -> Expr:
        return _unpacked(layout, field, lambda piece, at: operands[pieces.index(piece)][at], *operands[-3:])

    def number(value: int) -> Expr:
        return splat(value, "uint8", rows)

    def bits_of(piece: Piece, stored: Tensor, item: int) -> Expr:
        starts, shifts = zip(*(piece.locate(8, places.index(place), item) for place in range(rows)), strict=True)
        source = repeated(load(stored, min(starts), min(rows, piece.nbytes)), rows)
        if piece.extent("bit") > 1:
            return source >> number(shifts[0]) & number((1 << piece.extent("bit")) - 1)
        masks = constant_bytes([1 << shift for shift in shifts], 0, rows)
        return tirx.Select(source & masks == masks, number(1), number(0))

    def code(_: Tensor, *inputs: Tensor) -> Iterator[Expr | Statement]:
        for chunk in range(chunks):
            found = []
            for input in range(4):
                item = _item(layout, field, chunk, input)
                parts = [bits_of(piece, stored, item) for piece, stored in zip(pieces, inputs, strict=True)]
                found.append((yield from named(_joined(layout, parts, number))))
            yield tirx.Shuffle(found, [place + rows * input for place, input in itertools.product(places, range(4))])

    stored = {f"piece{place}": ((piece.nbytes,), "uint8") for place, piece in enumerate(pieces)}
    operands = {"unpacked": ((chunks, rows, 4), "uint8"), **stored}
    return Instruction(f"unpack_{field}_{layout.id}", operands, meaning, code, axes=("chunk", "row", "input"))
