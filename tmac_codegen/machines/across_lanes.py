"""Portable instructions that work across the lanes of vectors, for attention."""

import functools
import operator
from collections.abc import Callable, Iterator

from tvm import tirx

from ..definitions.types import Expr, Statement, Tensor
from .instruction import Instruction, load, named, splat


def _combined(combine: Callable[[Expr, Expr], Expr], terms: list[Expr]) -> Expr:
    middle = len(terms) // 2
    return combine(_combined(combine, terms[:middle]), _combined(combine, terms[middle:])) if middle else terms[0]


@functools.cache
def fold(count: int, lanes: int, greatest: bool = False) -> Instruction:
    """The sum of some floats, or the greatest."""
    combine = tirx.max if greatest else operator.add

    def code(result: Tensor, values: Tensor) -> Iterator[Expr | Statement]:
        vector = yield from named(_combined(combine, [load(values, at, lanes) for at in range(0, count, lanes)]))
        while (half := vector.ty.dtype.lanes // 2) > 0:
            low, high = (tirx.Shuffle([vector], list(range(start, start + half))) for start in (0, half))
            vector = yield from named(combine(low, high))
        yield combine(result[()], vector)

    operands = {"result": ((), "float32"), "values": ((count,), "float32")}
    name = f"fold{count}x{lanes}{'_greatest' * greatest}"
    return Instruction(name, operands, lambda values, i: values[i], code, (count,), combine if greatest else None)


@functools.cache
def add_lanes(lanes: int) -> Instruction:
    """Adds up each of `lanes` vectors, into one vector of their sums.

    Each step adds neighbours, and so halves the number of vectors. The first two stay within each 16 bytes.
    """

    def halved(first: Expr, second: Expr, step: int) -> Expr:
        if step < 2:
            evens = [lane // 4 * 4 + lane % 4 // 2 * lanes + lane % 2 * 2 for lane in range(lanes)]
        else:
            evens = [lane // 4 * 8 + lane % 4 for lane in range(lanes)]
        odds = [lane + (1 if step < 2 else 4) for lane in evens]
        return tirx.Shuffle([first, second], evens) + tirx.Shuffle([first, second], odds)

    def code(sums: Tensor, parts: Tensor) -> Iterator[Expr | Statement]:
        vectors = [load(parts, lanes * number, lanes) for number in range(lanes)]
        for step in range(lanes.bit_length() - 1):
            pairs, vectors = list(zip(vectors[::2], vectors[1::2], strict=True)), []
            for first, second in pairs:
                vectors.append((yield from named(halved(first, second, step))))
        yield load(sums, 0, lanes) + vectors[0]

    operands = {"sums": ((lanes,), "float32"), "parts": ((lanes, lanes), "float32")}
    return Instruction(f"add_lanes{lanes}", operands, lambda parts, sum, lane: parts[sum, lane], code, (lanes,))


@functools.cache
def pair_up(lanes: int) -> Instruction:
    """Interleaves the low 16 bits of two vectors' lanes."""

    def code(_: Tensor, whole: Tensor) -> Iterator[Expr]:
        low, high = load(whole, 0, lanes) & splat(0xFFFF, "int32", lanes), load(whole, lanes, lanes)
        yield tirx.reinterpret(f"int16x{2 * lanes}", low | high << splat(16, "int32", lanes))

    return Instruction(
        f"pair_up{lanes}",
        {"pairs": ((lanes, 2), "int16"), "whole": ((2, lanes), "int32")},
        meaning=lambda whole, lane, input: whole[input, lane].astype("int16"),
        code=code,
        axes=("lane", "input"),
    )
