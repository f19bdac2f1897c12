"""Steps for the stages that multiply a span's groups by their sub-scales. The three schedules share them."""

from tmac_codegen.compiler.scheduling import Loop, Loops, Scheduler
from tmac_codegen.compiler.steps import clear_sums, unroll, vectorize
from tmac_codegen.machines.instruction import Instruction
from tmac_codegen.machines.machine import Machine


def side_by_side(sch: Scheduler, stage: str, groups: int) -> None:
    """Arranges a stage's sub-scales with those of some neighbouring groups together in each row."""
    sch.rearrange(f"{stage}_by", lambda group, row: {"set": group // groups, "row": row, "group": group % groups})


def unpack(sch: Scheduler, stage: str, under: Loop, machine: Machine, fewest_lanes: int = 16) -> None:
    """Unpacks the sub-scales that one turn of a loop needs, in straight code."""
    name = f"{stage}_by"
    sch.place(name, under)
    lanes = max(machine.lanes(sch.dtype(name)), fewest_lanes)
    vectorize(sch, name, lanes, depth=len(sch.get_loops(name)) - sch.depth(name, under) - 1)


def by_groups(sch: Scheduler, stage: str, under: Loop, instruction: Instruction | None = None) -> Loops:
    """Places a weighed sum, whose loop over groups takes as many in a turn as the instruction does."""
    if instruction is None:
        return sch.place(stage, under)
    side_by_side(sch, stage, instruction.extents["group"])
    sch.place(stage, under)
    return sch.tile(stage, instruction)


def weigh(sch: Scheduler, stage: str, loops: Loops, start: Loop, machine: Machine, shared: Loop | None = None) -> None:
    """Finishes what `by_groups` began, once the stages that it reads are placed.

    Its sums are cleared before `start`. Sub-scales are unpacked under `shared`, or else as they are needed.
    """
    unpack(sch, stage, shared or loops.token, machine)
    if tiled := sch.is_tiled(stage):
        unroll(sch, loops.row)
    else:
        vectorize(sch, stage, sch.extent(loops.row))
    clear_sums(sch, stage, start, machine.lanes("int32"))
    if tiled:
        sch.use_instruction(stage)
    unroll(sch, loops.token)


def weigh_totals(sch: Scheduler, stage: str, under: Loop, machine: Machine, shared: Loop | None = None) -> None:
    """The whole of a weighed sum that reads only the workspace."""
    loops = by_groups(sch, stage, under, machine.weigh_totals)
    sch.reorder(loops.group, loops.stream, loops.token, loops.row)
    weigh(sch, stage, loops, loops.group, machine, shared)
    if machine.weigh_totals:
        unroll(sch, loops.group)
