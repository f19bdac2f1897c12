"""Elastic kernels: an accumulate that takes one tile, of any number of tokens up to its own.

Its argument `tiles` counts those tokens, and its loop over pairs of tokens stops after the last of them. With an odd
count, the last pair is one token twice, so that nothing is read past the workspace. The copy isn't stored.
"""

import tvm
import tvm_ffi
from tvm import tirx

from ..definitions.definition import Definition
from ..definitions.rewriting import find_all, substitute
from ..definitions.types import Expr, PrimFunc, Statement
from ..runtime.errors import TmacError
from .arguments import Arguments


def stopping_early(definition: Definition, function: PrimFunc) -> PrimFunc:
    """For plain loops whose buffers have their sizes already."""
    count, arguments = next(each for each in function.params if each.name == "tiles"), Arguments(definition, function)

    def tokens_read(body: Statement) -> list[Expr]:
        return [access.named["token"] for access in arguments.reads(body, "workspace")]

    def clamped(load: tvm.ir.TensorLoad) -> Expr:
        access = arguments.access(load.source, load.indices)
        if not access or access.view.pointer != "workspace":
            return load
        token = access.named["token"]
        # A pair's first token is left alone, so that LLVM steps its address and doesn't multiply.
        return access.moved(token=tirx.Select(token % 2 == 0, token, tirx.min(token, count - 1)))

    def shortened(loop: tirx.For) -> Statement:
        if loop.extent.same_as(count):
            return _with_extent(loop, tirx.const(1, "int64"))
        return _with_extent(loop, (count + 1) // 2) if _takes_pairs(loop, tokens_read(loop.body)) else loop

    def guarded(store: tirx.BufferStore) -> Statement:
        output = arguments.access(store.buffer, store.indices)
        return tirx.IfThenElse(output.named["token"] < count, store, None) if output else store

    pairs = [loop for loop in find_all(tirx.For, function.body) if _takes_pairs(loop, tokens_read(loop.body))]
    if sum(len(tokens_read(loop.body)) for loop in pairs) != len(tokens_read(function.body)):
        raise TmacError("an elastic kernel must read the workspace only in a plain loop over pairs of tokens")
    body = tvm_ffi.structural_map(function.body, (tirx.For, shortened))
    body = tvm_ffi.structural_map(body, (tvm.ir.TensorLoad, clamped))
    return function.with_body(tvm_ffi.structural_map(body, (tirx.BufferStore, guarded)))


def _takes_pairs(loop: tirx.For, tokens: list[Expr]) -> bool:
    """Whether it is a loop that stays, and each of these tokens starts in the pair of its turn."""
    starts = {inner.loop_var: inner.min for inner in find_all(tirx.For, loop.body)}
    pairs = (substitute(token, starts) // 2 for token in tokens)
    is_plain = bool(tokens) and loop.kind == tirx.ForKind.SERIAL
    return is_plain and all(tvm.sym.Analyzer().can_prove_equal(pair, loop.loop_var) for pair in pairs)


def _with_extent(loop: tirx.For, extent: Expr) -> Statement:
    return tirx.For(loop.loop_var, loop.min, extent, loop.kind, loop.body, annotations=loop.annotations)
