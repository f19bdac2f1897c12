"""Codes that select one of up to 16 values: a codebook in the weights, or a grid's own values."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from tvm import te

from ..compiler.prefetching import Reads
from ..compiler.scheduling import Loop, Scheduler
from ..compiler.steps import sum_with_instruction, unroll, vectorize
from ..definitions.definition import axis, looked_up, nibble
from ..definitions.operands import At, Operands
from ..definitions.types import Expr, Index, Tensor
from ..machines.machine import Machine
from ..runtime.layout import CODEBOOK_BIAS, Layout
from .decoder import Decoder, Turns, byte


@dataclass(frozen=True)
class Codebook(Decoder):
    indices: Decoder = field(kw_only=True)  # gives the codes

    @staticmethod
    def reads(layout: Layout) -> bool:
        return bool(layout.format.codebook or layout.format.grid.values)

    @staticmethod
    def around(codes: Decoder) -> Decoder:
        """The same decoder where the codes are the values themselves."""
        return (
            Codebook(codes.layout, indices=replace(codes, stage="indices")) if Codebook.reads(codes.layout) else codes
        )

    @property
    def value_range(self) -> tuple[int, int]:
        values = self.layout.values
        return (min(0, *values), max(values)) if values else self.layout.format.codebook_range

    @property
    def reach(self) -> int:
        return self.indices.reach

    @property
    def slab(self) -> int:
        return self.indices.slab

    def input_of(self, quad: Index, place: Index) -> Any:
        return self.indices.input_of(quad, place)

    def expanded(self, given: Operands) -> Tensor:
        indices, codebook, entry = self.indices.expanded(given), self._biased(given), axis(16, "entry")

        def value(at: At, quad: Expr, row: Expr, input: Expr) -> Expr:
            index = nibble(indices[*at.weights, quad, row, input], 0)
            return te.sum(looked_up(codebook[*at.weights, entry].astype("uint8"), entry, index), entry)

        return given.weights_stage(self.stage, (self.layout.span // 4, self.layout.rows, 4), value)

    def _biased(self, given: Operands) -> Tensor:
        """The stage `biased[entry]`: each value's byte."""
        if values := self.layout.values:
            table = given.constant("values", (np.resize(values, 16) + self.bias).astype(np.uint8))
            return given.weights_stage("biased", (16,), lambda at, entry: table[entry])
        (piece,), change = self.layout.pieces_of("codebook"), byte(self.bias - CODEBOOK_BIAS)
        return given.weights_stage("biased", (16,), lambda at, entry: given.words(piece, "uint8", at, entry) + change)

    def expand(self, sch: Scheduler, machine: Machine, quad: Loop) -> None:
        stream = sch.loops(self.stage).stream
        sch.place("indices", quad)
        rows = sch.tile(self.stage, machine.dot.look_up_codebook).row
        sch.place("biased", stream)  # LLVM takes it out of the loops
        vectorize(sch, "biased", 16)
        self.indices.expand(sch, machine, quad)
        sum_with_instruction(sch, self.stage, rows, machine.vector_bytes)
        unroll(sch, rows)

    def unpack(self, sch: Scheduler, machine: Machine, turns: Turns) -> Reads:
        return self.indices.unpack(sch, machine, turns)
