"""Expand-and-dot with AMX's tile product, for batches of 16 or more. Its default knobs are estimates.

for tile of 16 or 32 tokens, block, span:
    expand the span's codes
    sums = activations · codes, in tile registers
    y += scale · sums

Tokens and blocks that are left over take the AVX-512 kernels.
"""

from typing import ClassVar

from tmac_codegen.compiler.expanding import expand
from tmac_codegen.compiler.prefetching import prefetch
from tmac_codegen.compiler.steps import sum_spans_in_registers, unroll, vectorize
from tmac_codegen.definitions.definition import Expr
from tmac_codegen.instructions import amx
from tmac_codegen.knobs import Knobs, Problem
from tmac_codegen.runtime.formats import Format
from tmac_codegen.runtime.layout import Layout

from .avx512_dot import Avx512Dot


class AmxDot(Avx512Dot):
    name = "amx-dot"
    estimated = True
    targets = ("amx",)
    knobs: ClassVar = {
        "streams": (2,),
        "tokens": (16, 32),
        "prefetch": (0, 256, 512, 1024, 2048, 4096, 8192),  # bytes ahead
        "panel": (4, 8, 16, 32, 96),
    }

    def preference(self, format: Format, batch: int) -> int:
        return 80 if batch >= amx.ROWS else 0

    def allows(self, problem: Problem, knobs: Knobs) -> bool:
        return knobs["tokens"] <= problem.batch

    def heuristic(self, problem: Problem) -> Knobs:
        if problem.batch < amx.ROWS:
            return super().heuristic(problem)
        return Knobs(streams=2, tokens=16 if problem.batch < 32 else 32, prefetch=512, panel=16)

    def plainest(self) -> Knobs:
        return Avx512Dot().plainest()

    def accumulate(self, sch: Expr, layout: Layout, knobs: Knobs) -> None:
        if knobs["tokens"] < amx.ROWS:
            super().accumulate(sch, layout, knobs)
            return
        with sum_spans_in_registers(sch, self.floats) as (span, scaling_stream, _):
            unroll(sch, scaling_stream)
            sch.compute_at("dot", span, preserve_unit_loops=True)
            reads = expand(sch, layout, span, 4 * self.floats, self.look_up_codebook)
            *_, stream, _, _, _, _ = sch.get_loops("dot")
            vectorize(sch, sch.decompose_reduction("dot", stream), self.floats, depth=3)
            sch.tensorize(stream, amx.multiply_tiles(knobs["streams"], knobs["tokens"], layout.span // 4))
        prefetch(sch, reads, layout, knobs["prefetch"], steps_a_turn=4 / layout.step)


schedule = AmxDot()
