"""Overlapping two loops: a step that marks them, and the pass that acts on the marks.

    for i: make(i)              make(0)
    for i: use(i)       ─►      for i, but the last: make(i + 1); use(i)
                                use(last)

The CPU then runs both at once, and what `make` stores has reached the cache by the time that `use` loads it.
"""

import tvm_ffi
from tvm import tirx

from ..definitions.rewriting import find_all, substitute
from ..definitions.types import Index, PrimFunc, Statement
from .scheduling import Loop, Scheduler

_MARK = "tmac.overlap"


def overlap(sch: Scheduler, making: Loop, using: Loop) -> None:
    """The loops have as many turns, and run equally often. Each turn of `using` reads only what that of `making` wrote.

    Mark the loops last, since other steps rebuild loops and drop their marks.
    """
    if sch.extent(using) > 1:
        sch.annotate(making, _MARK, "making")
        sch.annotate(using, _MARK, "using")


def with_overlaps(function: PrimFunc) -> PrimFunc:
    marked = [loop for loop in find_all(tirx.For, function.body) if _MARK in loop.annotations]
    if not marked:
        return function
    making, _ = marked

    def rewritten(loop: tirx.For) -> Statement:
        if _MARK not in loop.annotations:
            return loop
        if loop.annotations[_MARK] == "making":
            return _turn(making, 0)
        both, last = tirx.stmt_seq(_turn(making, loop.loop_var + 1), loop.body), loop.extent - 1
        return tirx.stmt_seq(tirx.For(loop.loop_var, loop.min, last, loop.kind, both), _turn(loop, last))

    return tvm_ffi.structural_map(function, (tirx.For, rewritten))


def _turn(loop: tirx.For, number: Index) -> Statement:
    return substitute(loop.body, {loop.loop_var: tirx.const(0, "int64") + number})
