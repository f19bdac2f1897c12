"""Elastic kernels: an accumulate that takes one tile, of any number of tokens up to its own.

Its argument `tiles` counts those tokens. It leaves out the turns that hold none of them. The rest of its last turn
repeats the last token, so that nothing is read past the workspace, and isn't stored.
"""

import tvm
import tvm_ffi
from tvm import tirx

from ..definitions.definition import Definition
from ..definitions.types import Expr, PrimFunc, Statement, Tensor
from .rewriting import find_all, substitute

_WORKSPACE_TOKEN, _Y_TOKEN = 3, 1  # the axes, as `Operands` orders them


def stopping_early(definition: Definition, function: PrimFunc) -> PrimFunc:
    """For plain loops whose buffers have their sizes already."""
    count = next(each for each in function.params if each.name == "tiles")
    pointers = [(buffer, view.pointer) for buffer, view in zip(function.params, definition.views, strict=False)]

    def lies_in(pointer: str, buffer: Tensor) -> bool:
        return any(name == pointer and each.same_as(buffer) for each, name in pointers)

    def shortened(loop: tirx.For) -> Statement:
        loads = [each for each in find_all(tvm.ir.TensorLoad, loop.body) if lies_in("workspace", each.source)]
        if loop.extent.same_as(count):
            return _with_extent(loop, tirx.const(1, "int64"))
        if tokens := _tokens_a_turn(loop, [each.indices[_WORKSPACE_TOKEN] for each in loads]):
            return _with_extent(loop, (count + tokens - 1) // tokens)
        return loop

    def clamped(load: tvm.ir.TensorLoad) -> Expr:
        if not lies_in("workspace", load.source):
            return load
        indices = list(load.indices)
        indices[_WORKSPACE_TOKEN] = tirx.min(indices[_WORKSPACE_TOKEN], count - 1)
        return load.source[*indices]

    def guarded(store: tirx.BufferStore) -> Statement:
        return tirx.IfThenElse(store.indices[_Y_TOKEN] < count, store, None) if lies_in("y", store.buffer) else store

    body = tvm_ffi.structural_map(function.body, (tirx.For, shortened))
    body = tvm_ffi.structural_map(body, (tvm.ir.TensorLoad, clamped))
    return function.with_body(tvm_ffi.structural_map(body, (tirx.BufferStore, guarded)))


def _tokens_a_turn(loop: tirx.For, tokens: list[Expr]) -> int:
    """By how many the first of these tokens moves on in each turn. It is 0 if the loop isn't a plain one over them."""
    if loop.kind != tirx.ForKind.SERIAL or not tokens:
        return 0
    starts = {inner.loop_var: inner.min for inner in find_all(tirx.For, loop.body)}
    second = starts | {loop.loop_var: tirx.const(1, "int64")}
    firsts = [tvm.sym.Analyzer().simplify(substitute(token, second)) for token in tokens]
    return min(map(int, firsts)) if all(isinstance(first, tirx.IntImm) for first in firsts) else 0


def _with_extent(loop: tirx.For, extent: Expr) -> Statement:
    return tirx.For(loop.loop_var, loop.min, extent, loop.kind, loop.body)
