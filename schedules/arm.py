"""The schedules on ARM. Their untuned knobs are estimates from llvm-mca: no ARM CPU has timed them."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from tmac_codegen.decoders import nibbles
from tmac_codegen.definitions.accumulation import Accumulation
from tmac_codegen.definitions.definition import Definition
from tmac_codegen.knobs import Knobs, Problem
from tmac_codegen.layouts.fields import stored_sub_bits
from tmac_codegen.layouts.ternary import ternary16
from tmac_codegen.machines.arm.neon import DOTPROD, I8MM, MIXED_SIGNS, NEON, NEON_TERNARY
from tmac_codegen.machines.arm.sme import SME, SME2
from tmac_codegen.runtime.formats import Format
from tmac_codegen.runtime.layout import Layout
from tmac_codegen.schedule.attention import AttentionSchedule
from tmac_codegen.targets import Target, with_feature

from .dot import DotSchedule
from .lookup import LookupSchedule
from .matrix import MatrixSchedule
from .outer import OuterSchedule
from .ternary import TernarySchedule


class NeonLookup(LookupSchedule):
    name, machine, targets, estimated = "neon-lookup", NEON, with_feature("asimd"), True

    def reads_ahead(self, format: Format) -> bool:
        """Where groups share the bytes of their sub-scales, a loop over groups would shift by a variable."""
        return stored_sub_bits(format) < 8

    def heuristic(self, problem: Problem) -> Knobs:
        format, tokens = problem.workload.format, min(problem.batch, 2)
        roomy = format.bits <= 2 and (tokens == 1 or not 0 < format.group < 128)
        unroll = 1 if format.super_group else (8 if roomy else 4) // tokens
        if format.bits == 1:
            unroll = min(unroll, 4)  # with more, the sums spill
        return super().heuristic(problem).but(unroll=unroll)


class NeonTernary(TernarySchedule, NeonLookup):
    name, machine = "neon-ternary", NEON_TERNARY

    def heuristic(self, problem: Problem) -> Knobs:
        knobs = super().heuristic(problem)
        return knobs.but(unroll=2) if problem.batch == 1 and problem.workload.format.group == 32 else knobs


class NeonWideningDot(DotSchedule):
    name, machine, targets, estimated = "neon-widening-dot", NEON, ("neon",), True
    other_planes = (ternary16,)

    def leaves_to_lookup(self, format: Format) -> bool:
        return True


class NeonDot(DotSchedule):
    name, machine, targets, estimated = "neon-dot", DOTPROD, with_feature("asimddp"), True
    other_planes = (ternary16,)

    def first_batch_on_planes(self, format: Format) -> int | None:
        return 8 if format.grid else 16 if format.bits > 1 else None


class NeonMixedDot(NeonDot):
    """With USDOT, for the plain codes that then take fewer instructions to expand."""

    name, machine, targets = "neon-mixed-dot", MIXED_SIGNS, with_feature("i8mm")

    def _plans(self, layout: Layout) -> list[Accumulation]:
        found = (
            replace(plan, decoder=own) for plan in super()._plans(layout) if (own := nibbles.quicker(plan.decoder))
        )
        return [plan for plan in found if plan.is_sound]

    def attention(self) -> list[AttentionSchedule]:
        return NeonDot().attention()

    def heuristic(self, problem: Problem) -> Knobs:
        """For one token, two streams share a short group's zero point, and six bits leave no registers to unroll."""
        format, knobs = problem.workload.format, super().heuristic(problem)
        if problem.batch == 1 and format.bits == 6:
            return knobs.but(unroll=1)
        is_shared = problem.batch == 1 and 0 < format.group <= 32 and not format.super_group
        return knobs.but(streams=2) if is_shared else knobs


class _NarrowMatrixDot(NeonDot):
    """For what the matrix product leaves over. It reads the same workspace, so it has the same plan."""

    accumulations = "centred", "plain"


class NeonMatrixDot(MatrixSchedule):
    name, machine, targets, estimated = "neon-matrix-dot", I8MM, with_feature("i8mm"), True
    narrow, accumulations = _NarrowMatrixDot(), _NarrowMatrixDot.accumulations
    knobs: ClassVar[Mapping[str, Sequence[int]]] = {**MatrixSchedule.knobs, "streams": (1, 2, 4)}

    def allows(self, problem: Problem, knobs: Knobs) -> bool:
        most = max(2, self.untuned_streams(problem.workload.format, knobs["tokens"]))
        return knobs["streams"] <= most and super().allows(problem, knobs)

    def untuned_streams(self, format: Format, tokens: int) -> int:
        """Where each short group is scaled in floats, four streams share the work of pairing up its tokens."""
        return 4 if tokens == 64 and 0 < format.group <= 32 and not format.super_group else 1


class SmeDot(OuterSchedule):
    name, machine, targets, estimated = "sme-dot", SME, with_feature("sme"), True
    narrow = NeonMatrixDot()

    def on(self, target: Target) -> "SmeDot":
        if target.name not in with_feature("sme2"):
            return self
        schedule = copy.copy(self)
        schedule.machine = SME2
        return schedule

    def define_accumulate(self, layout: Layout, knobs: Knobs) -> Definition:
        """The cores may apply sub-scales in another place, which gives the same integers."""
        define = super().define_accumulate if "matrix_threads" in knobs else self.narrow.define_accumulate
        return define(layout, knobs)


neon_ternary, neon_mixed_dot, sme_dot = NeonTernary(), NeonMixedDot(), SmeDot()
neon_lookup, neon_widening_dot, neon_dot, neon_matrix_dot = NeonLookup(), NeonWideningDot(), NeonDot(), NeonMatrixDot()
