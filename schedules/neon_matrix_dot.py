"""Expand-and-dot with `smmla`, for batches of 8 or more. Its heuristic is an estimate: no ARM CPU has timed it.

for tile of tokens, block, span:
    expand the span's codes, and weave them into rows of eight inputs
    for four tokens at a time:
        sums = activations · codes
        y += scale · sums

Tokens and blocks that are left over take the `sdot` kernels.
"""

from typing import ClassVar

from tmac_codegen.compiler.expanding import expand
from tmac_codegen.compiler.prefetching import prefetch
from tmac_codegen.compiler.steps import unroll, vectorize
from tmac_codegen.definitions import groups, signed_dot
from tmac_codegen.definitions.definition import Definition, Expr
from tmac_codegen.instructions import neon
from tmac_codegen.knobs import Knobs, Problem
from tmac_codegen.runtime.formats import Format
from tmac_codegen.runtime.layout import Layout
from tmac_codegen.targets import with_feature

from .neon_dot import BYTES, FLOATS, NeonDot, sums_for_tokens

HELD, FEWEST = 4, 8  # tokens


class NeonMatrixDot(NeonDot):
    name = "neon-matrix-dot"
    targets = with_feature("i8mm")
    knobs: ClassVar = {
        "streams": (1,),
        "tokens": (8, 16, 32),
        "prefetch": (0, 256, 512, 1024, 2048, 4096),  # bytes ahead
        "panel": (4, 8, 16, 32, 96),
    }

    def preference(self, format: Format, batch: int) -> int:
        return 80 if batch >= FEWEST else 0

    def define_accumulate(self, layout: Layout, knobs: Knobs) -> Definition:
        if knobs["tokens"] < FEWEST:
            return super().define_accumulate(layout, knobs)
        return signed_dot.accumulate(layout, knobs["streams"], knobs["tokens"], octets=True)

    def allows(self, problem: Problem, knobs: Knobs) -> bool:
        return knobs["tokens"] <= problem.batch

    def heuristic(self, problem: Problem) -> Knobs:
        if problem.batch < FEWEST:
            return NeonDot().heuristic(problem)
        return Knobs(
            streams=1, tokens=max(n for n in self.knobs["tokens"] if n <= problem.batch), prefetch=1024, panel=16
        )

    def plainest(self) -> Knobs:
        return NeonDot().plainest()

    def accumulate(self, sch: Expr, layout: Layout, knobs: Knobs) -> None:
        if knobs["tokens"] < FEWEST:
            super().accumulate(sch, layout, knobs)
            return
        octets = layout.span // groups.groups_in_span(layout) // 8
        with sums_for_tokens(sch, layout, HELD) as span:
            sch.compute_at("woven", span, preserve_unit_loops=True)
            *_, octet, row, _ = sch.get_loops("woven")
            expand(sch, layout, octet, BYTES, neon.LOOK_UP_CODEBOOK)
            sch.tensorize(row, neon.WEAVE)
            unroll(sch, octet)
            *_, token, _, _, _, _ = sch.get_loops("dot")
            vectorize(sch, sch.decompose_reduction("dot", token), FLOATS, depth=3)
            sch.tensorize(token, neon.multiply_matrices(HELD, octets, signed_dot.lift(layout.format)))
        prefetch(sch, octet, layout, knobs["prefetch"], steps_a_turn=1 / 2)


schedule = NeonMatrixDot()
