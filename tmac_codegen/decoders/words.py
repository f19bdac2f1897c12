"""What the decoders share that unpack a slab at a time, and then build each row's quad as one 32-bit word."""

import functools
from abc import abstractmethod
from collections.abc import Iterator

from tvm import tirx

from ..compiler.scheduling import Loop, Scheduler
from ..compiler.steps import unroll, vectorize
from ..definitions.operands import At, Operands
from ..definitions.types import Expr, Tensor
from ..layouts.fields import SLAB
from ..machines.instruction import Instruction, load, splat
from ..machines.machine import Machine
from .decoder import Decoder, byte

ONES = 0x01010101


class ByWords(Decoder):
    @property
    def slab(self) -> int:
        return SLAB

    @abstractmethod
    def words(self, given: Operands) -> Tensor:
        """The stage `words[quad, row]`, whose four bytes are a quad's values less the least that there can be."""

    @property
    def _addend(self) -> int:
        return self.value_range[0] + self.bias

    def expanded(self, given: Operands) -> Tensor:
        words = self.words(given)

        def code(at: At, quad: Expr, row: Expr, input: Expr) -> Expr:
            return _byte_of(words[*at.weights, quad, row], input, self._addend)

        return given.weights_stage(self.stage, (self.layout.span // 4, self.layout.rows, 4), code)

    def expand(self, sch: Scheduler, machine: Machine, quad: Loop) -> None:
        sch.place("words", quad)
        vectorize(sch, "words", machine.lanes("uint32"))
        unroll(sch, sch.tile(self.stage, _bytes_of_words(machine.lanes("uint32"), self._addend)).row)
        sch.use_instruction(self.stage)


def word(value: int) -> Expr:
    return tirx.const(value % (1 << 32), "uint32")


def _byte_of(word: Expr, input: Expr, addend: int) -> Expr:
    return (word >> (8 * input).astype("uint32")).astype("uint8") + byte(addend)


@functools.cache
def _bytes_of_words(rows: int, addend: int) -> Instruction:
    def code(quad: Tensor, words: Tensor) -> Iterator[Expr]:
        yield tirx.reinterpret(f"uint8x{4 * rows}", load(words, 0, rows)) + splat(addend % 256, "uint8", 4 * rows)

    operands = {"quad": ((rows, 4), "uint8"), "words": ((rows,), "uint32")}
    name, axes = f"bytes_of_words{rows}_{addend}", ("row", "input")
    return Instruction(name, operands, lambda words, row, input: _byte_of(words[row], input, addend), code, axes=axes)
