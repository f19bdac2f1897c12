"""Steps that most schedules take, each a few of TVM's."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx

from ..definitions.rounding import Rounding
from ..definitions.types import Expr
from ..layouts.fields import SLAB
from ..machines import portable
from ..machines.instruction import Instruction
from .scheduling import Loop, Scheduler, Stage


def unroll(sch: Scheduler, *loops: Loop) -> None:
    for loop in loops:
        sch.unroll(loop)


def vectorize(sch: Scheduler, stage: Stage, lanes: int, depth: int = 1) -> None:
    """Turns a stage's innermost `depth` loops into straight code on vectors of `lanes`.

    An innermost loop that is shorter than a vector is first fused with the next.
    """
    nest = sch.get_loops(stage)
    *outer, last = nest[-depth:]
    if sch.extent(last) < lanes:
        outer, last = outer[:-1], sch.fuse(*nest[-2:])
    vectors, lane = sch.split(last, [None, min(lanes, sch.extent(last))])
    sch.vectorize(lane)
    unroll(sch, *outer, vectors)


def clear_sums(sch: Scheduler, stage: Stage, before: Loop, lanes: int) -> None:
    """Gives a stage's sums their first value before a loop, in straight code."""
    outside = sch.depth(stage, before)
    clear = sch.decompose_reduction(stage, before)
    vectorize(sch, clear, lanes, depth=len(sch.get_loops(clear)) - outside)


def sum_with_instruction(sch: Scheduler, stage: str, start: Loop, lanes: int) -> None:
    """Finishes a stage that `Scheduler.tile` cut to an instruction. Its sums are cleared before the loop `start`."""
    clear_sums(sch, stage, start, lanes)
    sch.use_instruction(stage)


def reduce_with(sch: Scheduler, stage: str, instruction: Callable[[int], Instruction]) -> None:
    """Does a stage's last loop, a reduction, with the instruction for its length."""
    loop = sch.get_loops(stage)[-1]
    sch.decompose_reduction(stage, loop)
    sch.tensorize(loop, instruction(sch.extent(loop)))


def by_spans(sch: Scheduler, *stages: str) -> None:
    """Makes a precompute work a span at a time. Name each stage before those that it reads."""
    span = sch.merge(*(sch.get_loops(stage)[0] for stage in sch.get_output_blocks("root")))
    for stage in stages:
        sch.place(stage, span)


def round_by_spans(sch: Scheduler, rounding: Rounding | None, lanes: int, *own_stages: str) -> None:
    """Makes a precompute work a span at a time, and vectorizes its rounding and its sum, `net`.

    Give no `rounding` where the stage `mean` isn't the usual one.
    """
    sums = ["net"] if sch.has("net") else []
    mixed = ["mixed"] if sch.has("mixed") else []
    by_spans(sch, *own_stages, *sums, "q", "quantum", "peak", "mean", *mixed)
    lanes = math.gcd(lanes, sch.extent(sch.loops("q").input))  # a span need not be whole vectors
    for stage in ("q", *mixed):
        vectorize(sch, stage, lanes)
    reduce_with(sch, "peak", portable.greatest)
    for stage in sums:
        reduce_with(sch, stage, portable.total)
    if not rounding:
        vectorize(sch, "mean", 4)
        return
    lanes = max(lanes, rounding.run) if SLAB % rounding.run == 0 else SLAB  # so that vectors start where runs do
    vectors, lane = sch.split(sch.loops("mean").input, [None, lanes])
    sch.tensorize(lane, portable.run_means(rounding, lanes))
    unroll(sch, vectors)


@contextmanager
def sum_spans_in_registers(sch: Scheduler, lanes: int, abreast: int = 1) -> Iterator[tuple[Loop, Loop, Loop]]:
    """Orders an accumulate as tile, block, record, span, stream, token, and stores each block's y once.

    It yields the last three loops, to place the other stages under, and then vectorizes the scaling.
    Each vector holds neighbouring rows of `abreast` tokens.
    """
    stage = sch.get_sblock("y")
    store = sch.cache_write(stage, 0, "global")
    y = sch.loops(stage)
    sch.reorder(y.tile, y.block, y.record, y.span, y.stream, y.token, y.row)
    sch.reverse_compute_at(store, y.block, preserve_unit_loops=True)
    vectorize(sch, store, lanes)
    yield y.span, y.stream, y.token
    if abreast == 1:
        vectorize(sch, stage, lanes, depth=2)
    else:
        _vectorize_abreast(sch, stage, abreast, lanes // abreast)
    sch.decompose_reduction(stage, y.record)  # only after vectorize, which refuses a decomposed reduction


def _vectorize_abreast(sch: Scheduler, stage: Stage, tokens: int, rows: int) -> None:
    """Keeps y in vectors of so many tokens by so many rows, as a matrix product leaves its sums."""

    def order(tile: Expr, token: Expr, stream: Expr, block: Expr, row: Expr) -> list[Expr]:
        return [tile, block, token // tokens, stream, row // rows, token % tokens, row % rows]

    sch.transform_layout(stage, ("write", 0), tirx.IndexMap.from_func(order, index_dtype="int64"))
    *_, token, row = sch.get_loops(stage)
    sets, token = sch.split(token, [None, tokens])
    vectors, row = sch.split(row, [None, rows])
    sch.reorder(vectors, token, row)
    # A vector repeats each token's unit and each row's scale. TVM would work out every lane's address at run time.
    # From a small copy, the addresses are constants, and LLVM turns the loads into shuffles.
    for copy in sch.copy_arguments(stage):
        sch.place(copy, sets)
        unroll(sch, *sch.get_loops(copy)[sch.depth(copy, sets) + 1 :])
    vectorize(sch, stage, tokens * rows, depth=4)


def largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)
