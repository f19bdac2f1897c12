"""Table lookup with AVX2's byte shuffle.

for tile of tokens, block, span:
    for `unroll` steps at a time:
        for `held` streams at a time:        many streams keep many cache lines in flight
            for step, stream, token:         sums += lookups, in registers
    y += scale · sums
"""

from typing import ClassVar

from tmac_codegen.compiler.prefetching import prefetch
from tmac_codegen.compiler.steps import (
    largest_divisor,
    reduce_with,
    round_by_spans,
    sum_spans_in_registers,
    unroll,
    vectorize,
)
from tmac_codegen.definitions import tables
from tmac_codegen.definitions.definition import Expr
from tmac_codegen.instructions import avx2, portable
from tmac_codegen.instructions.instruction import Instruction
from tmac_codegen.knobs import Knobs, Problem
from tmac_codegen.runtime.formats import Format
from tmac_codegen.runtime.layout import Layout
from tmac_codegen.schedule import Schedule

FLOATS, WORDS = 8, 16  # in a vector


class Avx2Lookup(Schedule):
    name = "avx2-lookup"
    targets = ("avx2", "avx-vnni", "avx512-vnni", "avx512", "amx")
    knobs: ClassVar = {
        "streams": (1, 2, 3, 4, 6, 8),
        "held": (1, 2, 3, 4),  # streams whose sums are in registers together
        "tokens": (1, 2, 3, 4, 5),
        "prefetch": (0, 256, 512, 1024, 2048, 4096, 8192),  # bytes ahead
        "unroll": (1, 2, 4, 8),  # steps
        "panel": (4, 8, 16, 48, 4096),
    }

    def preference(self, format: Format, batch: int) -> int:
        return 25

    def allows(self, problem: Problem, knobs: Knobs) -> bool:
        # A block's sums take two of the sixteen registers for each token.
        fits = knobs["held"] * knobs["tokens"] <= 5 and knobs["streams"] % knobs["held"] == 0
        return fits and super().allows(problem, knobs)

    def heuristic(self, problem: Problem) -> Knobs:
        if problem.batch == 1 and problem.workload.format.super_group:
            return Knobs(streams=2, held=2, tokens=1, prefetch=2048, unroll=2, panel=16)
        if problem.batch < 4:
            return Knobs(streams=4, held=1, tokens=min(problem.batch, 2), prefetch=2048, unroll=2, panel=16)
        return Knobs(streams=1, held=1, tokens=4, prefetch=2048, unroll=1, panel=4)

    def precompute(self, sch: Expr, layout: Layout) -> None:
        round_by_spans(sch, tables.RUN, FLOATS, "low")
        reduce_with(sch, "low", portable.negative_total)
        *_, step, half, _ = sch.get_loops("tables")
        sch.tensorize(half, avx2.TWO_TABLES)
        unroll(sch, step)

    def accumulate(self, sch: Expr, layout: Layout, knobs: Knobs) -> None:
        with sum_spans_in_registers(sch, FLOATS) as (span, stream, token):
            unroll(sch, stream)
            if layout.format.super_group:
                _two_levels(sch, layout, knobs, span, stream)
            else:
                _one_level(sch, layout, knobs, span, token)


def _one_level(sch: Expr, layout: Layout, knobs: Knobs, span: Expr, scaling_token: Expr) -> None:
    sch.compute_at("wide", scaling_token, preserve_unit_loops=True)
    sch.compute_at("found", span, preserve_unit_loops=True)
    sch.tensorize(sch.get_loops("wide")[-1], avx2.WIDEN)
    *_, stream, token, slot, step, half, entry = sch.get_loops("found")
    chunk, step = sch.split(step, [None, largest_divisor(layout.steps, knobs["unroll"])])
    turn, held = sch.split(stream, [None, knobs["held"]])
    sch.reorder(chunk, turn, step, held, token, slot, half, entry)
    _look_up(sch, layout, knobs, chunk, turn, 4)


def _two_levels(sch: Expr, layout: Layout, knobs: Knobs, span: Expr, scaling_stream: Expr) -> None:
    """Streams take turns by pairs of groups, which one instruction scales."""
    if layout.format.offsets:
        pair, *_ = _by_pairs(sch, "shifted", scaling_stream, 1)
        _weigh(sch, "shifted", avx2.SHIFT_PAIR)
        unroll(sch, pair)
    pair, turn, token = _by_pairs(sch, "scaled", span, knobs["held"])
    sch.compute_at("product", token, preserve_unit_loops=True)
    vectorize(sch, "product", WORDS, depth=2)
    sch.compute_at("found", turn, preserve_unit_loops=True)
    *_, held, token, _, group, slot, step, half, entry = sch.get_loops("found")
    sch.reorder(group, step, held, token, slot, half, entry)
    _weigh(sch, "scaled", avx2.SCALE_PAIR)
    unroll(sch, *[group, pair][: (knobs["unroll"] > 1) + (knobs["unroll"] > 2)])
    _look_up(sch, layout, knobs, step, turn, 3)


def _look_up(sch: Expr, layout: Layout, knobs: Knobs, first_sum: Expr, turn: Expr, depth: int) -> None:
    """`first_sum` is the outermost loop that `found` sums over. Clearing the sums takes `depth` loops."""
    *_, step, held, token, slot, _, _ = sch.get_loops("found")
    vectorize(sch, sch.decompose_reduction("found", first_sum), WORDS, depth)
    sch.tensorize(slot, avx2.lookup(layout.format.bits))
    unroll(sch, turn, step, held, token)  # with loads of its own, each stream is plain to the hardware's prefetcher
    prefetch(sch, step, layout, knobs["prefetch"])


def _by_pairs(sch: Expr, stage: str, under: Expr, streams: int) -> tuple[Expr, Expr, Expr]:
    """Orders a sum over groups as pair, turn, held, token, and unpacks its integer scales as it needs them."""
    sch.compute_at(stage, under, preserve_unit_loops=True)
    *_, stream, token, row, pair, group = sch.get_loops(stage)
    turn, held = sch.split(stream, [None, streams])
    sch.reorder(pair, turn, held, token, row, group)
    unpacked = f"{stage}_by"
    sch.compute_at(unpacked, token, preserve_unit_loops=True)
    sch.fuse(*sch.get_loops(unpacked)[-2:])
    vectorize(sch, unpacked, WORDS)
    return pair, turn, token


def _weigh(sch: Expr, stage: str, instruction: Instruction) -> None:
    *_, pair, _, held, token, row, _ = sch.get_loops(stage)
    vectorize(sch, sch.decompose_reduction(stage, pair), FLOATS, depth=4)
    sch.tensorize(row, instruction)
    unroll(sch, held, token)


schedule = Avx2Lookup()
