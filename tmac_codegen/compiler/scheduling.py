"""What a schedule is handed: TVM's `s_tir.Schedule`, whose `tensorize` takes one of our instructions."""

from typing import Any

from tvm import s_tir, tirx

from ..definitions.definition import Expr, PrimFunc
from ..instructions.instruction import Instruction


class Scheduler:
    """With `emulated`, each instruction is replaced by its scalar meaning, which runs on any CPU."""

    def __init__(self, function: PrimFunc, emulated: bool = False) -> None:
        self._sch, self._emulated = s_tir.Schedule(function, error_render_level="fast"), emulated
        self.instructions: dict[str, Instruction] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sch, name)

    def tensorize(self, loop: Expr, instruction: Instruction) -> None:
        """Loops of one turn are moved out of the way, since an instruction's meaning has none."""
        sch = self._sch
        nest = sch.get_loops(sch.get_child_blocks(loop)[-1])
        nest = nest[[sch.get(each).same_as(sch.get(loop)) for each in nest].index(True) :]
        if single := [each for each in nest if int(sch.get(each).extent) == 1]:
            loop, *rest = (each for each in nest if int(sch.get(each).extent) > 1)
            sch.reorder(*single, loop, *rest)
        sch.tensorize(loop, instruction.emulation if self._emulated else instruction.registered)
        self.instructions[instruction.name] = instruction

    def unroll(self, loop: Expr) -> None:
        if not self._emulated:  # scalar loops, unrolled, take seconds to compile
            self._sch.unroll(loop)

    def function(self) -> PrimFunc:
        self._place_loose_stages()
        function = self._sch.mod["main"]
        root = function.body.block
        body = root.body
        for instruction in self.instructions.values():
            if instruction.around and not self._emulated:
                body = instruction.around(body)
        root = s_tir.SBlock([], [], [], "root", body, alloc_buffers=root.alloc_buffers)
        return function.with_body(s_tir.SBlockRealize([], True, root))

    def _place_loose_stages(self) -> None:
        """A stage left at the top would need memory for the whole product, and kernels allocate none.

        So it moves under the outputs' innermost loop of run-time length, where its size is fixed.
        """
        sch = self._sch
        if not isinstance(sch.mod["main"].body.block.body, tirx.SeqStmt):
            return
        outputs = sch.get_output_blocks("root")
        if len({sch.get(sch.get_loops(output)[0]) for output in outputs}) > 1:
            sch.merge(*(sch.get_loops(output)[0] for output in outputs))
        top, *inner = sch.get_loops(outputs[0])
        *_, under = top, *(loop for loop in inner if not isinstance(sch.get(loop).extent, tirx.IntImm))
        for stage in reversed(sch.get_child_blocks(sch.get_sblock("root"))):
            if not sch.get(sch.get_loops(stage)[0]).same_as(sch.get(top)):
                sch.compute_at(stage, under)
