"""An idea to try: let each stream finish a span before the next starts, where `avx2-lookup` has them take turns.

tmac bench w2g128z:4096x4096 --target avx2 --schedule avx2-lookup,examples/schedules/whole_spans.py
"""

from tmac_codegen import TmacError
from tmac_codegen.compiler.prefetching import prefetch
from tmac_codegen.compiler.steps import largest_divisor, sum_spans_in_registers, unroll, vectorize
from tmac_codegen.instructions import avx2
from tmac_codegen.knobs import Knobs
from tmac_codegen.schedule import Schedule
from tmac_schedules.avx2_lookup import schedule as built_in


class WholeSpans(Schedule):
    name = "whole-spans"
    targets = built_in.targets
    knobs = {  # noqa: RUF012
        "streams": (1, 2, 3, 4),
        "tokens": (1, 2, 4),
        "panel": (4, 16, 48),
        "prefetch": (0, 512, 2048, 8192),
        "unroll": (1, 2, 4, 8),
    }

    def layout(self, format):
        if format.super_group:
            raise TmacError(f"{self.name} has no kernel for two-level formats, such as {format}")
        return super().layout(format)

    def allows(self, problem, knobs):
        return knobs["streams"] * knobs["tokens"] <= 8 and super().allows(problem, knobs)

    def heuristic(self, problem):
        return Knobs(streams=2, tokens=min(problem.batch, 2), panel=16, prefetch=2048, unroll=4)

    def precompute(self, sch, layout):
        built_in.precompute(sch, layout)

    def accumulate(self, sch, layout, knobs):
        with sum_spans_in_registers(sch, lanes=8) as (_, stream, token):
            sch.compute_at("wide", token, preserve_unit_loops=True)
            sch.compute_at("found", stream, preserve_unit_loops=True)  # the idea is this line
            sch.tensorize(sch.get_loops("wide")[-1], avx2.WIDEN)
            *_, token, slot, step, half, entry = sch.get_loops("found")
            chunk, step = sch.split(step, [None, largest_divisor(layout.steps, knobs["unroll"])])
            sch.reorder(chunk, step, token, slot, half, entry)
            vectorize(sch, sch.decompose_reduction("found", chunk), lanes=16, depth=2)
            sch.tensorize(slot, avx2.lookup(layout.format.bits))
            unroll(sch, stream, step, token)
        prefetch(sch, step, layout, knobs["prefetch"])


schedule = WholeSpans()
