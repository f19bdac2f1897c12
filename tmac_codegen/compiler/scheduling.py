"""What a schedule is handed: TVM's `s_tir.Schedule`, whose `tensorize` takes one of our instructions."""

from typing import Any

from tvm import s_tir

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
        self._sch.tensorize(loop, instruction.emulation if self._emulated else instruction.registered)
        self.instructions[instruction.name] = instruction

    def function(self) -> PrimFunc:
        function = self._sch.mod["main"]
        root = function.body.block
        body = root.body
        for instruction in self.instructions.values():
            if instruction.around and not self._emulated:
                body = instruction.around(body)
        root = s_tir.SBlock([], [], [], "root", body, alloc_buffers=root.alloc_buffers)
        return function.with_body(s_tir.SBlockRealize([], True, root))
