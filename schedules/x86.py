"""The three schedules on x86. Their first batches and untuned knobs come from timings."""

import copy
from typing import ClassVar

from tmac_codegen.decoders import layouts_for
from tmac_codegen.knobs import Knobs, Problem
from tmac_codegen.layouts.planes32 import planes32
from tmac_codegen.layouts.ternary import Trits, ternary32
from tmac_codegen.machines.x86.amx import AMX
from tmac_codegen.machines.x86.avx2 import AVX2, AVX2_TERNARY, AVX_VNNI
from tmac_codegen.machines.x86.avx512 import AVX512, AVX512_VNNI
from tmac_codegen.runtime.errors import TmacError
from tmac_codegen.runtime.formats import Format
from tmac_codegen.runtime.layout import Layout
from tmac_codegen.schedule import serves
from tmac_codegen.targets import Target, with_feature

from .dot import DotSchedule
from .lookup import LookupSchedule
from .matrix import MatrixSchedule
from .ternary import TernarySchedule

_PREFETCH = (0, 256, 512, 1024, 2048, 4096, 8192)
_WIDE = {"streams": (1, 2, 3, 4, 6, 8), "prefetch": _PREFETCH}
_VNNI_KNOBS = {**DotSchedule.knobs, **_WIDE, "tokens": (*range(1, 9), 16, 32, 48, 64), "held": tuple(range(1, 9))}


def _like_q3_k(format: Format) -> bool:
    """Three planes and sub-scales are the most work for lookup, so prompts in such formats go to a dot product."""
    return format.bits == 3 and bool(format.super_group)


def _for_a_grid_without_long_tables(batch: int) -> Knobs:
    """Expanding is dear, so a tile is as wide as the batch allows."""
    tokens = max(count for count in (1, 2, 4, 8, 16, 32, 64) if count <= batch)
    return Knobs(streams=1, tokens=tokens, held=min(tokens, 2), prefetch=4096, unroll=1, panel=16)


class Avx2Lookup(LookupSchedule):
    name, machine, targets = "avx2-lookup", AVX2, with_feature("avx2")
    knobs: ClassVar = {
        **LookupSchedule.knobs,
        **_WIDE,
        "held": (1, 2, 3, 4),
        "tokens": (1, 2, 3, 4, 5),
        "panel": (4, 8, 16, 48, 4096),
    }

    def heuristic(self, problem: Problem) -> Knobs:
        format = problem.workload.format
        two_levels = bool(format.super_group)  # whose code is long, and each stream repeats it
        if problem.batch == 1 and two_levels and format.grid:
            return Knobs(streams=2, held=1, tokens=1, prefetch=2048, unroll=32 // format.group, panel=48)
        if problem.batch == 1 and two_levels:
            return Knobs(streams=3, held=1, tokens=1, prefetch=2048, unroll=2, panel=48)
        if problem.batch == 1:
            return Knobs(streams=4, held=1, tokens=1, prefetch=2048, unroll=2, panel=16)
        if problem.batch < 4:
            return Knobs(streams=1 if two_levels else 2, held=1, tokens=2, prefetch=2048, unroll=2, panel=16)
        return Knobs(streams=1, held=1, tokens=4, prefetch=2048, unroll=1, panel=4)


class Avx2Ternary(TernarySchedule, Avx2Lookup):
    """Not for VBMI, which looks a grid's entries up in registers."""

    name, machine, targets = "avx2-ternary", AVX2_TERNARY, ("avx2", "avx-vnni", "avx512-vnni")

    def heuristic(self, problem: Problem) -> Knobs:
        """A step is long already."""
        knobs = super().heuristic(problem)
        return knobs if problem.workload.format.super_group else knobs.but(unroll=1)


class Avx2Dot(DotSchedule):
    name, machine, targets, other_planes = "avx2-dot", AVX2, ("avx2",), (ternary32,)
    knobs: ClassVar = {
        **DotSchedule.knobs,
        **_WIDE,
        "tokens": (1, 2, 3, 4, 5, 6, 8, 12, 16, 32, 64),
        "held": (1, 2, 3, 4, 5, 6),
    }

    def heuristic(self, problem: Problem) -> Knobs:
        format, batch = problem.workload.format, problem.batch
        if format.grid:
            return _for_a_grid_without_long_tables(batch)
        if batch == 1:  # a codebook's kernel waits less for memory, and has fewer registers to spare
            streams = 4 if not format.codebook else 3 if format.super_group else 2
            return Knobs(streams=streams, tokens=1, held=1, prefetch=2048, unroll=2, panel=32)
        if batch < 4:
            return Knobs(streams=2, tokens=2, held=2, prefetch=2048, unroll=2, panel=32)
        widest = 32 if batch >= 32 else 16 if batch >= 16 else 8
        if batch >= 5 and format.bits == 8 and self.plan(self.layout(format)).shorts:
            # Widening the codes again is quicker than storing the shorts.
            return Knobs(streams=1, tokens=5, held=5, prefetch=2048, unroll=4, panel=32)
        if batch >= 8 and format.super_group and not format.offsets:
            tokens, held = widest, 2
        elif batch >= 16:
            tokens, held = widest, 4
        else:
            tokens = held = batch if batch in (5, 6) else 4
        return Knobs(streams=1, tokens=tokens, held=held, prefetch=4096, unroll=2, panel=8)


class Avx2FusedDot(Avx2Dot):
    """Widens its sums half as often, and weighs them as it does. A few tokens don't repay preparing for that."""

    name, accumulations = "avx2-fused-dot", ("fused",)
    knobs: ClassVar = {**Avx2Dot.knobs, "tokens": Avx2Dot.knobs["tokens"][1:]}

    def first_batch(self, layout: Layout) -> int | None:
        first = super().first_batch(layout)
        return None if first is None else max(first, 4)

    def first_batch_on_planes(self, format: Format) -> int | None:
        """Weighted planes stay with lookup, as putting them together and then finding their values gains nothing."""
        return 16 if _like_q3_k(format) and (not format.grid or Trits.of(format)) else None

    def layouts(self, format: Format) -> list[Layout]:
        offered = layouts_for(format, self.machine)
        if format.super_group and format.bits <= 3 and not self._plans(offered[0]):
            offered = self._planes(format)
        if not (offered and self._plans(offered[0])):
            raise TmacError(f"{self.name} has nothing to fuse in {format.label}: use avx2-dot")
        return offered

    def prefetches_tokens(self, layout: Layout, knobs: Knobs) -> bool:
        return knobs["tokens"] > 32 and layout.span >= 128

    def heuristic(self, problem: Problem) -> Knobs:
        format, usual = problem.workload.format, super().heuristic(problem)
        if format.grid or not format.super_group or problem.batch < 16:
            return usual
        if format.bits < 4:
            return usual.but(tokens=64 if problem.batch >= 64 else usual["tokens"], held=2, unroll=1)
        return usual.but(tokens=64, held=4) if problem.batch >= 64 else usual


class AvxVnniDot(DotSchedule):
    name, machine, targets, knobs = "avx-vnni-dot", AVX_VNNI, ("avx-vnni",), _VNNI_KNOBS
    other_planes = (ternary32,)

    def leaves_to_lookup(self, format: Format) -> bool:
        return format.bits <= 2 or _like_q3_k(format)

    def first_batch_on_planes(self, format: Format) -> int | None:
        return 16 if format.grid else None

    def heuristic(self, problem: Problem) -> Knobs:
        if problem.workload.format.grid:
            return _for_a_grid_without_long_tables(problem.batch)
        if problem.batch < 4:
            tokens = min(problem.batch, 2)
            return Knobs(streams=4 // tokens, tokens=tokens, held=tokens, prefetch=2048, unroll=2, panel=32)
        return Knobs(streams=1, tokens=4 if problem.batch < 16 else 16, held=4, prefetch=4096, unroll=2, panel=16)


class Avx512Lookup(LookupSchedule):
    name, machine, targets = "avx512-lookup", AVX512, with_feature("avx512vbmi")
    knobs: ClassVar = {**LookupSchedule.knobs, **_WIDE, "tokens": (*range(1, 9), 16), "unroll": (1, 2, 4)}

    def heuristic(self, problem: Problem) -> Knobs:
        if problem.batch == 1:
            return Knobs(streams=4, tokens=1, prefetch=2048, unroll=2, panel=96)
        if problem.batch < 4:
            return Knobs(streams=2, tokens=2, prefetch=2048, unroll=1, panel=32)
        if problem.batch < 8 or problem.workload.format.bits == 1:
            return Knobs(streams=2, tokens=4, prefetch=2048, unroll=1, panel=16)
        return Knobs(streams=1, tokens=8, prefetch=2048, unroll=1, panel=16)


class Avx512Dot(DotSchedule):
    name, machine, targets, knobs = "avx512-dot", AVX512, with_feature("avx512_vnni"), _VNNI_KNOBS
    other_planes = planes32, ternary32

    def leaves_to_lookup(self, format: Format) -> bool:
        """Without VBMI, lookup has only AVX2's narrower vectors."""
        if format.grid and not self.machine.dot.has_long_tables:
            return format.bits < 4
        is_wide = self.machine.lookup and serves(self.machine.lookup.layout, format)
        return format.bits == 1 or bool(is_wide and (format.bits == 2 or format.super_group))

    def first_batch_on_planes(self, format: Format) -> int | None:
        return 16 if _like_q3_k(format) or (format.grid and not self.machine.dot.has_long_tables) else None

    def on(self, target: Target) -> "Avx512Dot":
        """Without VBMI, a long table is looked up as with AVX2."""
        schedule = copy.copy(self)
        schedule.machine = AVX512 if target.name in Avx512Lookup.targets else AVX512_VNNI
        return schedule

    def heuristic(self, problem: Problem) -> Knobs:
        format, batch = problem.workload.format, problem.batch
        if format.grid and batch < 16:
            tokens = 1 << batch.bit_length() - 1
            unroll = 8 if self.machine.dot.has_long_tables else 1
            return Knobs(streams=1, tokens=tokens, held=tokens, prefetch=4096, unroll=unroll, panel=96)
        if batch == 1:
            return Knobs(streams=4, tokens=1, held=1, prefetch=2048, unroll=2, panel=96)
        if batch < 4:
            return Knobs(streams=4, tokens=2, held=2, prefetch=2048, unroll=2, panel=32)
        if batch >= 8 and not (0 < format.group <= 32 or format.grid):  # few sums are scaled, so many fit
            return Knobs(streams=2, tokens=8, held=8, prefetch=2048, unroll=2, panel=16)
        if batch >= 32:  # where the sub-scales are folded into the codes, more sums fit
            held = 8 if _like_q3_k(format) and not format.grid else 4
            return Knobs(streams=2, tokens=64 if batch >= 64 else 32, held=held, prefetch=2048, unroll=2, panel=16)
        tokens = 16 if batch >= 16 and (format.grid or format.bits < 4) else 4
        return Knobs(streams=2, tokens=tokens, held=4, prefetch=2048, unroll=2, panel=16)


class AmxDot(MatrixSchedule):
    name, machine, targets, narrow = "amx-dot", AMX, ("amx",), Avx512Dot()
    knobs: ClassVar = {**MatrixSchedule.knobs, "streams": (2,), "tokens": (16, 32), "prefetch": _PREFETCH}
    untuned_prefetch = 512
    estimated = True

    def reads(self, layout: Layout) -> bool:
        """With blocks of more rows than a tile has, its sums and expanded codes would overflow the stack."""
        return layout.rows == self.machine.dot.rows and super().reads(layout)

    def first_batch(self, layout: Layout) -> int | None:
        """Tiles are so much faster that they repay putting any planes back together."""
        return self.matrix.fewest_tokens


avx2_lookup, avx2_dot, avx2_fused_dot, avx_vnni_dot = Avx2Lookup(), Avx2Dot(), Avx2FusedDot(), AvxVnniDot()
avx2_ternary, avx512_lookup, avx512_dot, amx_dot = Avx2Ternary(), Avx512Lookup(), Avx512Dot(), AmxDot()
