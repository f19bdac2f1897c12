"""Steps that most schedules take, each a few of TVM's."""

from collections.abc import Callable

from ..definitions.definition import Expr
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
    sch.tensorize(loop, instruction(int(sch.get(loop).extent)).registered)


def largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)
