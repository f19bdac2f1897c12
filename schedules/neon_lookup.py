"""Table lookup with NEON's `tbl`. Its heuristic is an estimate from llvm-mca: no ARM CPU has timed it.

for tile of tokens, block, span:
    for `unroll` steps at a time, stream:
        for step, token:        sums += lookups, in registers
    y += scale · sums
"""

from typing import ClassVar

from tmac_codegen.compiler.prefetching import prefetch
from tmac_codegen.compiler.steps import (
    by_groups,
    largest_divisor,
    reduce_with,
    round_by_spans,
    sum_spans_in_registers,
    unroll,
    vectorize,
    weigh_groups,
)
from tmac_codegen.definitions import tables
from tmac_codegen.definitions.definition import Expr
from tmac_codegen.definitions.narrow_planes import narrow_planes
from tmac_codegen.instructions import neon, portable
from tmac_codegen.knobs import Knobs, Problem
from tmac_codegen.runtime.formats import Format
from tmac_codegen.runtime.layout import Layout
from tmac_codegen.schedule import Schedule
from tmac_codegen.targets import with_feature

FLOATS, WORDS = 4, 8  # in a vector


class NeonLookup(Schedule):
    name = "neon-lookup"
    estimated = True
    targets = with_feature("asimd")
    knobs: ClassVar = {
        "streams": (1, 2, 3, 4),
        "tokens": (1, 2, 3, 4),
        "prefetch": (0, 256, 512, 1024, 2048, 4096),  # bytes ahead
        "unroll": (1, 2, 4, 8),  # steps
        "panel": (8, 16, 32, 96, 8192),
    }

    def preference(self, format: Format, batch: int) -> int:
        return 50

    def layout(self, format: Format) -> Layout:
        return narrow_planes(format)

    def allows(self, problem: Problem, knobs: Knobs) -> bool:
        # A block takes six of the 32 registers for each token.
        return knobs["streams"] * knobs["tokens"] <= 4 and super().allows(problem, knobs)

    def heuristic(self, problem: Problem) -> Knobs:
        format = problem.workload.format
        roomy = format.bits <= 2 and (problem.batch == 1 or not 0 < format.group < 128)
        unroll = 1 if format.super_group else (8 if roomy else 4) // min(problem.batch, 2)
        if format.bits == 1:
            unroll = min(unroll, 4)  # with more, the sums spill
        return Knobs(streams=1, tokens=min(problem.batch, 2), prefetch=1024, unroll=unroll, panel=32)

    def precompute(self, sch: Expr, layout: Layout) -> None:
        round_by_spans(sch, tables.RUN, FLOATS, "low")
        reduce_with(sch, "low", portable.negative_total)
        *_, half, entry = sch.get_loops("tables")
        sch.tensorize(entry, neon.ONE_TABLE)
        unroll(sch, half)

    def accumulate(self, sch: Expr, layout: Layout, knobs: Knobs) -> None:
        format = layout.format
        steps = format.group // layout.step if format.super_group else largest_divisor(layout.steps, knobs["unroll"])
        with sum_spans_in_registers(sch, FLOATS) as (span, scaling_stream, scaling_token):
            unroll(sch, scaling_stream)
            if not format.super_group:
                sch.compute_at("wide", scaling_token, preserve_unit_loops=True)
                vectorize(sch, "wide", WORDS)
            elif format.offsets:
                weigh_groups(sch, "shifted", by_groups(sch, "shifted", scaling_token), WORDS)
            group = by_groups(sch, "scaled", span) if format.super_group else span
            sch.compute_at("found", group, preserve_unit_loops=True)
            *_, stream, token, one, row, step, table, entry = sch.get_loops("found")
            chunk, step = sch.split(step, [None, steps])
            sch.reorder(chunk, stream, token, one, row, step, table, entry)
            if format.super_group:
                weigh_groups(sch, "scaled", group, WORDS)
                unroll(sch, *[group] * (knobs["unroll"] > 1))
            vectorize(sch, sch.decompose_reduction("found", chunk), WORDS, depth=4)
            sch.tensorize(token, neon.lookup(format.bits, steps, knobs["tokens"]))
            once, stream = sch.split(stream, [1, None])
            unroll(sch, once, stream)
        prefetch(sch, once, layout, knobs["prefetch"], steps_a_turn=steps)


schedule = NeonLookup()
