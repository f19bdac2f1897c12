"""Expand-and-dot with NEON's `sdot`. Its heuristic is an estimate from llvm-mca: no ARM CPU has timed it.

A tile of tokens that fits in registers:         More than `held` tokens:

for tile, block, span:                           for tile, block, span:
    for step, stream, four rows:                     expand the span's codes, once
        expand their codes                           for `held` tokens at a time:
        for token: sums += codes · q                     for step, four rows, token: sums += codes · q
    y += scale · sums                                    y += scale · sums
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

from tmac_codegen.compiler.expanding import expand, round_to_bytes
from tmac_codegen.compiler.prefetching import prefetch
from tmac_codegen.compiler.steps import (
    by_groups,
    largest_divisor,
    sum_spans_in_registers,
    unroll,
    vectorize,
    weigh_groups,
)
from tmac_codegen.definitions import groups, signed_dot
from tmac_codegen.definitions.definition import Definition, Expr
from tmac_codegen.instructions import neon
from tmac_codegen.knobs import Knobs, Problem
from tmac_codegen.runtime.formats import Format
from tmac_codegen.runtime.layout import Layout
from tmac_codegen.schedule import Schedule
from tmac_codegen.targets import with_feature

FLOATS, BYTES = 4, 16  # in a vector


class NeonDot(Schedule):
    name = "neon-dot"
    estimated = True
    targets: ClassVar[Sequence[str]] = with_feature("asimddp")
    knobs: ClassVar[dict[str, tuple[int, ...]]] = {
        "streams": (1, 2, 3, 4),
        "tokens": (1, 2, 4, 8, 16),
        "held": (1, 2, 4),  # tokens whose sums are in registers together
        "prefetch": (0, 256, 512, 1024, 2048, 4096),  # bytes ahead
        "unroll": (1, 2, 4),  # steps
        "panel": (8, 16, 32, 96, 8192),
    }
    multiply: Callable[[Expr, Expr, Expr], Expr] = staticmethod(neon.sdot)

    def preference(self, format: Format, batch: int) -> int:
        return 60 if format.bits >= 4 else 20

    def layout(self, format: Format) -> Layout:
        return signed_dot.grouped_codes(format)

    def define_precompute(self, layout: Layout) -> Definition:
        return signed_dot.precompute(layout)

    def define_accumulate(self, layout: Layout, knobs: Knobs) -> Definition:
        return signed_dot.accumulate(layout, knobs["streams"], knobs["tokens"])

    def span_bytes(self, layout: Layout) -> int:
        return signed_dot.workspace(layout).span_bytes

    def allows(self, problem: Problem, knobs: Knobs) -> bool:
        tokens, held = knobs["tokens"], knobs["held"]
        fits = (tokens == held or tokens > held > 1) and knobs["streams"] * held <= 4  # four registers each
        return fits and super().allows(problem, knobs)

    def heuristic(self, problem: Problem) -> Knobs:
        tokens = max(count for count in self.knobs["tokens"] if count <= problem.batch)
        held = min(tokens, 2 if tokens <= 4 or problem.workload.format.super_group else 4)
        return Knobs(streams=1, tokens=tokens, held=held, prefetch=1024, unroll=1 + (tokens == 1), panel=32)

    def precompute(self, sch: Expr, layout: Layout) -> None:
        round_to_bytes(sch, layout, FLOATS)

    def accumulate(self, sch: Expr, layout: Layout, knobs: Knobs) -> None:
        shared, steps = knobs["tokens"] > knobs["held"], layout.steps // groups.groups_in_span(layout)
        with sums_for_tokens(sch, layout, knobs["held"]) as span:
            *_, stream, token, one, row, quad, j = sch.get_loops("dot")
            chunk, step, quad = sch.split(quad, [None, largest_divisor(steps, knobs["unroll"]), 4])
            rows, row = sch.split(row, [None, 4])
            sch.reorder(chunk, step, stream, rows, token, one, row, quad, j)
            reads = expand(sch, layout, span if shared else rows, BYTES, neon.LOOK_UP_CODEBOOK)
            vectorize(sch, sch.decompose_reduction("dot", chunk), FLOATS, depth=5)
            sch.tensorize(row, neon.multiply_step(self.multiply, signed_dot.lift(layout.format)))
            unroll(sch, step, stream, rows, token, one)
        prefetch(sch, reads if shared else step, layout, knobs["prefetch"], steps_a_turn=1 / 4 if shared else 1)


@contextmanager
def sums_for_tokens(sch: Expr, layout: Layout, held: int) -> Iterator[Expr]:
    """Places the dot products of one group and `held` tokens beside their scaling. Yields the loop over spans."""
    grouped = groups.groups_in_span(layout) > 1
    with sum_spans_in_registers(sch, FLOATS) as (span, stream, token):
        turn, token = sch.split(token, [None, held])
        sch.reorder(turn, stream, token)
        unroll(sch, stream)
        if grouped and layout.format.offsets:
            weigh_groups(sch, "shifted", by_groups(sch, "shifted", token), 2 * FLOATS)
        group = by_groups(sch, "scaled", turn) if grouped else turn
        sch.compute_at("dot", group, preserve_unit_loops=True)
        yield span
        if grouped:
            weigh_groups(sch, "scaled", group, layout.rows)


schedule = NeonDot()
