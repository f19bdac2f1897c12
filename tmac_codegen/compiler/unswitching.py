"""Taking tests out of a loop: a step that marks the loop, and the pass that acts on the mark.

for i: f(a if test else b)     ─►     if test: for i: f(a)
                                      else:    for i: f(b)
"""

import tvm
import tvm_ffi
from tvm import tirx

from ..definitions.rewriting import find_all
from ..definitions.types import Expr, PrimFunc, Statement
from .scheduling import Loop, Scheduler

_MARK = "tmac.unswitch"


def unswitch(sch: Scheduler, loop: Loop) -> None:
    """Every `if_then_else` in the loop must test only the kernel's scalar arguments. Mark the loop last."""
    sch.annotate(loop, _MARK, 1)


def with_unswitching(function: PrimFunc) -> PrimFunc:
    return tvm_ffi.structural_map(
        function, (tirx.For, lambda loop: _versions(loop) if _MARK in loop.annotations else loop)
    )


def without_options(function: PrimFunc) -> PrimFunc:
    """Only the version in which every test fails, for estimates."""
    return tvm_ffi.structural_map(function, (tvm.ir.Call, lambda call: call.args[2] if _is_choice(call) else call))


def _versions(loop: Statement) -> Statement:
    test = next((call.args[0] for call in find_all(tvm.ir.Call, loop) if _is_choice(call)), None)
    if test is None:
        return loop
    return tirx.IfThenElse(test, _versions(_given(loop, test, True)), _versions(_given(loop, test, False)))


def _given(loop: Statement, test: Expr, holds: bool) -> Statement:
    def chosen(call: tvm.ir.Call) -> Expr:
        return (
            call.args[1 if holds else 2] if _is_choice(call) and tvm_ffi.structural_equal(call.args[0], test) else call
        )

    return tvm_ffi.structural_map(loop, (tvm.ir.Call, chosen))


def _is_choice(call: tvm.ir.Call) -> bool:
    return getattr(call.op, "name", "").endswith(".if_then_else")
