"""Steps that most schedules take, each a few of TVM's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..definitions.definition import Expr
from ..instructions import portable
from ..instructions.instruction import Instruction


def unroll(sch: Expr, *loops: Expr) -> None:
    for loop in loops:
        sch.unroll(loop)


def vectorize(sch: Expr, stage: Expr, lanes: int, depth: int = 1) -> None:
    """Turns a stage's innermost `depth` loops into straight code on vectors of `lanes`."""
    *outer, last = sch.get_loops(stage)[-depth:]
    vectors, lane = sch.split(last, [None, lanes])
    sch.vectorize(lane)
    unroll(sch, *outer, vectors)


def reduce_with(sch: Expr, stage: str, instruction: Callable[[int], Instruction]) -> None:
    """Does a stage's last loop, a reduction, with the instruction for its length."""
    loop = sch.get_loops(stage)[-1]
    sch.decompose_reduction(stage, loop)
    sch.tensorize(loop, instruction(int(sch.get(loop).extent)))


def by_spans(sch: Expr, *stages: str) -> None:
    """Makes a precompute work a span at a time. Name each stage before those that it reads."""
    span = sch.merge(*(sch.get_loops(stage)[0] for stage in sch.get_output_blocks("root")))
    for stage in stages:
        sch.compute_at(stage, span, preserve_unit_loops=True)


def round_by_spans(sch: Expr, run: int, lanes: int, *own_stages: str) -> None:
    """Makes a precompute work a span at a time, and vectorizes its rounding and its sum, `net`."""
    by_spans(sch, *own_stages, "net", "q", "quantum", "peak", "mean")
    vectorize(sch, "q", lanes)
    reduce_with(sch, "peak", portable.greatest)
    reduce_with(sch, "net", portable.total)
    vectors, lane = sch.split(sch.get_loops("mean")[-1], [None, lanes])
    sch.tensorize(lane, portable.run_means(run, lanes))
    unroll(sch, vectors)


@contextmanager
def sum_spans_in_registers(sch: Expr, lanes: int) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Orders an accumulate as tile, block, record, span, stream, token, and stores each block's y once.

    It yields the last three loops, to place the other stages under, and then vectorizes the scaling.
    """
    y = sch.get_sblock("y")
    store = sch.cache_write(y, 0, "global")
    tile, token, stream, block, row, record, span = sch.get_loops(y)
    sch.reorder(tile, block, record, span, stream, token, row)
    sch.reverse_compute_at(store, block, preserve_unit_loops=True)
    vectorize(sch, store, lanes)
    yield span, stream, token
    vectorize(sch, y, lanes, depth=2)
    sch.decompose_reduction(y, record)  # only after vectorize, which refuses a decomposed reduction


def by_groups(sch: Expr, stage: str, under: Expr) -> Expr:
    """Places one of the sums of `definitions.groups`, with its integer scales. Returns the loop over groups."""
    sch.compute_at(stage, under, preserve_unit_loops=True)
    *_, stream, token, row, group = sch.get_loops(stage)
    sch.reorder(group, stream, token, row)
    sch.compute_at(f"{stage}_by", token, preserve_unit_loops=True)
    vectorize(sch, f"{stage}_by", 16)
    return group


def weigh_groups(sch: Expr, stage: str, group: Expr, lanes: int) -> None:
    """Finishes what `by_groups` began, once the stages that it reads are placed."""
    vectorize(sch, stage, lanes, depth=3)
    sch.decompose_reduction(stage, group)


def largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)
