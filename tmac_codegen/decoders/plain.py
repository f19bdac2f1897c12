"""Plain codes, as `layouts/codes16.py` draws them. Each piece gives some of a code's bits, with a shift and a mask."""

import functools
import operator

from tvm import tirx

from ..compiler.scheduling import Loop, Scheduler
from ..compiler.steps import vectorize
from ..definitions.operands import At, Operands
from ..definitions.types import Expr, Index, Tensor
from ..machines.machine import Machine
from ..runtime.formats import Format
from ..runtime.layout import Layout, Piece
from .decoder import Decoder, byte


class Plain(Decoder):
    @staticmethod
    def reads(layout: Layout) -> bool:
        return True

    @staticmethod
    def layouts(format: Format, machine: Machine) -> list[Layout]:
        return [machine.dot.layout(format)]

    @property
    def _rows_share_bytes(self) -> bool:
        """In a piece of one bit they do. The stage `unshared` then first gives each row bytes of its own."""
        return self.layout.pieces_of("codes")[-1].nbytes < 4 * self.layout.rows

    def expanded(self, given: Operands) -> Tensor:
        layout, quads, pieces = self.layout, self.layout.step // 4, self.layout.pieces_of("codes")

        def shifted(piece: Piece, at: At, step: Index, row: Expr, item: Index) -> Expr:
            place, shift = piece.locate(8, row, item)
            return given.words(piece, "uint8", at, place, step) >> tirx.convert(shift).astype("uint8")

        def apart(at: At, step: Expr, row: Expr, input: Expr) -> Expr:
            return shifted(pieces[-1], at, step, row, input)

        def code(at: At, quad: Expr, row: Expr, input: Expr) -> Expr:
            parts = []
            for piece in pieces:
                if self._rows_share_bytes and piece is pieces[-1]:
                    bits = unshared[*at.weights, quad // quads, row, input] >> (quad % quads).astype("uint8")
                else:
                    bits = shifted(piece, at, quad // quads, row, quad % quads * 4 + input)
                parts.append((bits & byte((1 << piece.extent("bit")) - 1)) << byte(piece.first_bit))
            return functools.reduce(operator.or_, parts) + byte(self.bias)

        if self._rows_share_bytes:
            unshared = given.weights_stage("unshared", (layout.steps, layout.rows, 4), apart)
        return given.weights_stage(self.stage, (layout.span // 4, layout.rows, 4), code)

    def expand(self, sch: Scheduler, machine: Machine, quad: Loop) -> None:
        if self._rows_share_bytes:
            sch.place("unshared", quad)  # LLVM shares it among a step's quads
            vectorize(sch, "unshared", min(machine.vector_bytes, 32))
        vectorize(sch, self.stage, machine.vector_bytes)
