"""The three schedules on ARM. Their untuned knobs are estimates from llvm-mca: no ARM CPU has timed them."""

from dataclasses import replace

from tmac_codegen.knobs import Knobs, Problem
from tmac_codegen.machines.arm.neon import DOTPROD, I8MM, NEON
from tmac_codegen.runtime.formats import Format
from tmac_codegen.targets import with_feature

from .dot import DotSchedule
from .lookup import LookupSchedule
from .matrix import MatrixSchedule


class NeonLookup(LookupSchedule):
    name, machine, targets, estimated = "neon-lookup", NEON, with_feature("asimd"), True

    def heuristic(self, problem: Problem) -> Knobs:
        format, tokens = problem.workload.format, min(problem.batch, 2)
        roomy = format.bits <= 2 and (tokens == 1 or not 0 < format.group < 128)
        unroll = 1 if format.super_group else (8 if roomy else 4) // tokens
        if format.bits == 1:
            unroll = min(unroll, 4)  # with more, the sums spill
        return super().heuristic(problem).but(unroll=unroll)


class NeonWideningDot(DotSchedule):
    name, machine, targets, estimated = "neon-widening-dot", NEON, ("neon",), True

    def preference(self, format: Format, batch: int) -> int:
        return 20


def _repays_expanding(format: Format, batch: int) -> bool:
    """Whether a batch of a format that lookup could take is quicker with its planes put back together."""
    return format.bits >= 4 or bool(format.grid) or (format.bits > 1 and batch >= 16)


class NeonDot(DotSchedule):
    name, machine, targets, estimated = "neon-dot", DOTPROD, with_feature("asimddp"), True

    def preference(self, format: Format, batch: int) -> int:
        return 60 if _repays_expanding(format, batch) else 20


class _NarrowMatrixDot(NeonDot):
    """For what the matrix product leaves over. It reads the same workspace, so it expands to the same bytes."""

    machine = replace(I8MM, matrix=None)


class NeonMatrixDot(MatrixSchedule):
    name, machine, targets, estimated = "neon-matrix-dot", I8MM, with_feature("i8mm"), True
    narrow = _NarrowMatrixDot()

    def preference(self, format: Format, batch: int) -> int:
        return super().preference(format, batch) if _repays_expanding(format, batch) else 0

    def heuristic(self, problem: Problem) -> Knobs:
        """Where each short group is scaled in floats, two streams share the work of pairing up its tokens."""
        format, knobs = problem.workload.format, super().heuristic(problem)
        is_shared = knobs["tokens"] == 64 and 0 < format.group <= 32 and not format.super_group
        return knobs.but(streams=2) if is_shared else knobs


neon_lookup, neon_widening_dot, neon_dot, neon_matrix_dot = NeonLookup(), NeonWideningDot(), NeonDot(), NeonMatrixDot()
