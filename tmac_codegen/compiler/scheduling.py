"""What a schedule is handed: TVM's `s_tir.Schedule`, with loops by name, and a `tensorize` for our instructions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from tvm import s_tir, tirx

from ..definitions.resuming import EARLIER
from ..definitions.rewriting import find_all
from ..definitions.types import Expr, Index, PrimFunc
from ..machines.instruction import Instruction
from ..runtime.errors import TmacError
from .sampling import Decisions

LLVM_FLAGS = "tmac.llvm_flags"  # the attribute in which a function has those that its instructions need


class Loop(Protocol):
    """TVM's handle to a loop."""

    def same_as(self, other: "Loop") -> bool: ...


class Block(Protocol):
    """TVM's handle to a stage."""

    def same_as(self, other: "Block") -> bool: ...


Stage: TypeAlias = str | Block


class Loops:
    """A stage's loops, as attributes. Each has the name of its axis in the definition."""

    def __init__(self, stage: str, loops: dict[str, Loop]) -> None:
        self._stage, self._loops = stage, loops

    def __getattr__(self, name: str) -> Loop:
        if name not in self._loops:
            raise AttributeError(f"the stage {self._stage} has no loop {name!r}: it has {', '.join(self._loops)}")
        return self._loops[name]


def _require_instruction(instruction: object) -> None:
    if not isinstance(instruction, Instruction):
        raise TmacError(
            f"{instruction!r:.60} is no Instruction. A TVM intrinsic won't do, as tests need its scalar meaning: "
            "take one from a machine, such as `AVX2.dot.instruction`, or write a `machines.instruction.Instruction`"
        )


class _Unchecked:
    """TVM's schedule, without its check of each argument's type in Python, which takes far longer than most calls."""

    def __init__(self, sch: s_tir.Schedule) -> None:
        self._sch = sch

    def __getattr__(self, name: str) -> Any:
        method = getattr(getattr(s_tir.Schedule, name, None), "__wrapped__", None)
        return functools.partial(method, self._sch) if method else getattr(self._sch, name)


class Scheduler:
    """With `emulated`, each instruction is replaced by its scalar meaning, which runs on any CPU."""

    def __init__(self, function: PrimFunc, emulated: bool = False, decisions: Decisions | None = None) -> None:
        self._sch = _Unchecked(s_tir.Schedule(function, seed=1, error_render_level="fast"))
        self._emulated, self.decisions = emulated, decisions or Decisions()
        self._axes: dict[str, list[str]] = {}  # of stages that TVM has rebuilt, and whose names it has lost
        self._tiles: dict[str, tuple[Loop, Instruction]] = {}
        self.instructions: dict[str, Instruction] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sch, name)

    def has(self, stage: str) -> bool:
        return stage in self._stages()

    def sample_categorical(self, candidates: Sequence[int], probs: Sequence[float], decision: int | None = None) -> int:
        return self.decisions.categorical(candidates, probs) if decision is None else candidates[decision]

    def sample_perfect_tile(
        self, loop: Loop, n: int, max_innermost_factor: int = 16, decision: Sequence[int] | None = None
    ) -> list[int]:
        if not isinstance(self._get(loop).extent, tirx.IntImm):
            raise TmacError("this loop's length is known only at run time: tile it with `streams`, `tokens` or `panel`")
        return list(decision or self.decisions.perfect_tile(self.extent(loop), n, max_innermost_factor))

    def get(self, handle: Loop | Block | int) -> Any:
        """A sample is a number already."""
        return handle if isinstance(handle, int) else self._get(handle)

    def parallel(self, loop: Loop) -> None:
        raise TmacError("a kernel starts no threads, as the driver shares its blocks among them: leave out `parallel`")

    def bind(self, loop: Loop, thread_axis: str) -> None:
        raise TmacError("a kernel runs on one thread of a CPU: leave out `bind`")

    def extent(self, loop: Loop) -> int:
        return int(self._get(loop).extent)

    def dtype(self, stage: Stage) -> str:
        return str(self._block(stage).writes[0].source.dtype)

    def loops(self, stage: Stage) -> Loops:
        """Where an axis is spread over several loops, its name gives the innermost."""
        return Loops(self._name(stage), self._named_loops(stage))

    def depth(self, stage: Stage, loop: Loop) -> int:
        """How many of a stage's loops lie outside one of them."""
        return [self._same(loop, each) for each in self._sch.get_loops(stage)].index(True)

    def split(self, loop: Loop, factors: Sequence[int | None]) -> list[Loop]:
        return list(self._sch.split(loop, list(factors)))

    def reorder(self, *loops: Loop) -> None:
        self._sch.reorder(*loops)

    def unroll(self, loop: Loop) -> None:
        if not self._emulated:  # scalar loops, unrolled, take seconds to compile
            self._sch.unroll(loop)

    def place(self, stage: Stage, under: Loop) -> Loops:
        """Computes, at the start of each turn of a loop, the part of a stage that the turn needs."""
        self._block(stage)  # for a clear error
        self._sch.compute_at(stage, under, preserve_unit_loops=True)
        return self.loops(stage)

    def tile(self, stage: str, instruction: Instruction) -> Loops:
        """Moves innermost the turns that an instruction takes at once. Returns the loops that are left outside."""
        _require_instruction(instruction)
        outer, inner = self._named_loops(stage), []
        for name, extent in instruction.extents.items():
            if extent > 1:
                outer[name], turns = self.split(outer[name], [None, extent])
                inner.append(turns)
        nest = self._sch.get_loops(stage)
        first = min(self.depth(stage, loop) for loop in inner)
        between = [loop for loop in nest[first:] if not any(self._same(loop, each) for each in inner)]
        self.reorder(*between, *inner)
        self._tiles[stage] = inner[0], instruction
        return Loops(stage, outer)

    def is_tiled(self, stage: str) -> bool:
        return stage in self._tiles

    def use_instruction(self, stage: str) -> None:
        """Replaces the tile by its instruction. Do this last, since the stage's loops then have no names."""
        if stage not in self._tiles:
            raise TmacError(f"the stage {stage} has no tile for an instruction: call `sch.tile` on it first")
        self.tensorize(*self._tiles.pop(stage))

    def tensorize(self, loop: Loop, instruction: Instruction) -> None:
        """Loops of one turn are moved out of the way, since an instruction's meaning has none."""
        _require_instruction(instruction)
        sch = self._sch
        stage = sch.get_child_blocks(loop)[-1]
        nest = sch.get_loops(stage)[self.depth(stage, loop) :]
        if single := [each for each in nest if self.extent(each) == 1]:
            loop, *rest = (each for each in nest if self.extent(each) > 1)
            sch.reorder(*single, loop, *rest)
        sch.tensorize(loop, instruction.emulation if self._emulated else instruction.registered)
        self.instructions[instruction.name] = instruction

    def copy_for(self, reader: str, stage: str, axes: Sequence[str] = ()) -> str:
        """A new stage, which copies what one stage reads of another or, given its `axes`, of an argument."""
        sources = [read.source for read in self._block(reader).reads]
        place = [source.name for source in sources].index(stage)
        copy = self._sch.cache_read(reader, place, "global")
        self._axes[self._name(copy)] = [*axes] or self._axis_names(stage)[: len(sources[place].shape)]
        return self._name(copy)

    def copy_arguments(self, reader: Stage) -> list[Block]:
        """New stages, which copy what one stage reads of the weights and the workspace."""
        arguments = [each for each in self._sch.mod["main"].params if each.name != EARLIER]
        sources = [read.source for read in self._block(reader).reads]
        places = [place for place, source in enumerate(sources) if any(map(source.same_as, arguments))]
        return [self._sch.cache_read(reader, place, "global") for place in places]

    def sum_by_lanes(self, stage: str, axis: str, lanes: int) -> str:
        """Splits a stage's sum in two. A new stage sums each `lane` over the axis, and the old one adds the lanes."""
        *kept, _ = self._axis_names(stage)
        _, lane = self.split(self._named_loops(stage)[axis], [None, lanes])
        parts = self._name(self._sch.rfactor(lane, len(kept)))
        # TVM makes the lane the first axis, and instructions have the axes that they sum over last.
        lane_last = tirx.IndexMap.from_func(lambda lane, *rest: [*rest, lane], ndim=len(kept) + 1, index_dtype="int64")
        *outer, lane = self._sch.get_loops(stage)
        self.reorder(lane, *outer)
        self._sch.transform_block_layout(stage, lane_last)
        self._axes |= {parts: ["lane", *kept, axis], stage: [*kept, "lane"]}
        return parts

    def rearrange(self, stage: Stage, order: Callable[..., dict[str, Index]]) -> None:
        """Stores and computes a stage in another order. `order` turns its last axes into new ones, by name."""
        names, count = self._axis_names(stage), order.__code__.co_argcount
        end = len(self._block(stage).writes[0].source.shape)
        start = end - count

        def mapped(*indices: Expr) -> list[Index]:
            return [*indices[:start], *order(*indices[start:end]).values(), *indices[end:]]

        def index_map(length: int) -> object:
            return tirx.IndexMap.from_func(mapped, ndim=length, index_dtype="int64")

        self._sch.transform_layout(stage, ("write", 0), index_map(end))
        self._sch.transform_block_layout(stage, index_map(len(names)))
        self._axes[self._name(stage)] = [*names[:start], *order(*[0] * count), *names[end:]]

    def function(self) -> PrimFunc:
        self._place_loose_stages()
        function = self._sch.mod["main"]
        root = function.body.block
        body = root.body
        for instruction in () if self._emulated else self.instructions.values():
            if instruction.around:
                body = instruction.around(body)
            if instruction.llvm_flags:
                function = function.with_attr(LLVM_FLAGS, " ".join(instruction.llvm_flags))
        root = s_tir.SBlock([], [], [], "root", body, alloc_buffers=root.alloc_buffers)
        return function.with_body(s_tir.SBlockRealize([], True, root))

    def _get(self, handle: Loop | Block) -> Any:
        return self._sch.get(handle)

    def _same(self, first: Loop, second: Loop) -> bool:
        return bool(self._get(first).same_as(self._get(second)))

    def _block(self, stage: Stage) -> Any:
        try:
            return self._get(self._sch.get_sblock(stage) if isinstance(stage, str) else stage)
        except s_tir.ScheduleError:
            raise TmacError(f"there is no stage {stage!r}: choose from {', '.join(self._stages())}") from None

    def _stages(self) -> list[str]:
        return [self._name(block) for block in self._sch.get_child_blocks(self._sch.get_sblock("root"))]

    def _name(self, stage: Stage) -> str:
        return stage if isinstance(stage, str) else str(self._block(stage).name_hint)

    def _axis_names(self, stage: Stage) -> list[str]:
        own = [axis.var.name.removeprefix("v_") for axis in self._block(stage).iter_vars]
        return self._axes.get(self._name(stage), own)

    def _named_loops(self, stage: Stage) -> dict[str, Loop]:
        block, nest = self._block(stage), self._sch.get_loops(stage)
        variables = [self._get(loop).loop_var for loop in nest]
        inside = find_all(s_tir.SBlockRealize, self._get(nest[-1]))
        placed = next(each for each in inside if each.block.same_as(block))
        loops = {}
        for name, value in zip(self._axis_names(stage), placed.iter_values, strict=True):
            used = find_all(tirx.Var, value)
            for loop, variable in zip(nest, variables, strict=True):
                if any(variable.same_as(each) for each in used):
                    loops[name] = loop
        return loops

    def _place_loose_stages(self) -> None:
        """A stage left at the top would need memory for the whole product, and kernels allocate none.

        So it moves under the outputs' innermost loop of run-time length, where its size is fixed.
        """
        sch = self._sch
        body = sch.mod["main"].body.block.body
        is_fixed = all(isinstance(loop.extent, tirx.IntImm) for loop in find_all(tirx.For, body))
        if is_fixed or not isinstance(body, tirx.SeqStmt):
            return
        outputs = sch.get_output_blocks("root")
        if len({self._get(sch.get_loops(output)[0]) for output in outputs}) > 1:
            sch.merge(*(sch.get_loops(output)[0] for output in outputs))
        top, *inner = sch.get_loops(outputs[0])
        *_, under = top, *(loop for loop in inner if not isinstance(self._get(loop).extent, tirx.IntImm))
        for stage in reversed(sch.get_child_blocks(sch.get_sblock("root"))):
            if not self._same(sch.get_loops(stage)[0], top):
                sch.compute_at(stage, under)
