"""Prefetching, which TVM's schedules lack: a step that marks a loop, and the pass that acts on the mark."""

import math
from typing import NamedTuple

import tvm
import tvm_ffi
from tvm import tirx

from ..definitions.types import Expr, Index, PrimFunc, Statement
from ..runtime.layout import Layout
from .rewriting import find_all, substitute
from .scheduling import Loop, Scheduler

CACHE_LINE = 64
_MARK, _TOKENS_MARK = "tmac.prefetch", "tmac.prefetch_tokens"


class Reads(NamedTuple):
    """The loop that reads the codes, for `prefetch`."""

    loop: Loop
    steps_a_turn: float


def prefetch(sch: Scheduler, steps: Loop, layout: Layout, distance: int, steps_a_turn: float = 1) -> None:
    """Makes `steps`, an unrolled loop over steps of codes, prefetch each stream that it reads `distance` bytes ahead.

    Each step also takes a share of the scales that lie between spans. So the prefetches run evenly and in order,
    which matters: bursts stall, and jumps upset the hardware's own prefetcher. They never fault, even past the end.
    Mark the loop last, since other steps rebuild loops and drop their marks.
    """
    share = math.ceil((layout.own_bytes("record") / layout.spans + layout.own_bytes("span")) / layout.steps)
    if distance:
        sch.annotate(steps, _MARK, f"{math.ceil((layout.own_bytes('step') + share) * steps_a_turn)} {share} {distance}")


def prefetch_tokens(sch: Scheduler, turns: Loop, held: int, span_bytes: int) -> None:
    """Makes `turns`, a loop over `held` tokens at a time, prefetch the span of the workspace that its next turn reads.

    A wide tile reads from more places than the hardware's own prefetcher follows. Mark this loop last, too.
    """
    sch.annotate(turns, _TOKENS_MARK, f"{held} {span_bytes}")


def prefetch_call(address: Expr) -> Statement:
    return tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, 0, 3, 1))


def _prefetch_past(start: Expr, offset: Index) -> Statement:
    return prefetch_call(tirx.call_intrin(start.ty, "tirx.handle_add_byte_offset", start, offset))


def with_prefetches(function: PrimFunc) -> PrimFunc:
    def expanded(loop: tirx.For) -> Statement:
        if _TOKENS_MARK in loop.annotations:
            return _expand_for_tokens(loop)
        return _expand(loop) if _MARK in loop.annotations else loop

    return tvm_ffi.structural_map(function, (tirx.For, expanded))


def _expand_for_tokens(loop: tirx.For) -> Statement:
    held, span_bytes = map(int, str(loop.annotations[_TOKENS_MARK]).split())
    load = next(load for load in find_all(tvm.ir.TensorLoad, loop.body) if load.source.name == "bytes")
    tile, record, span, *_ = load.indices
    calls = []
    for token in range(held, 2 * held):
        start = tirx.address_of(load.source[tile, record, span, loop.loop_var * held + token, 0, 0])
        calls += [_prefetch_past(start, ahead) for ahead in range(0, span_bytes, CACHE_LINE)]
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, tirx.stmt_seq(*calls, loop.body))


def _expand(loop: tirx.For) -> Statement:
    pace, share, distance = map(int, str(loop.annotations[_MARK]).split())
    load = next(load for load in find_all(tvm.ir.TensorLoad, loop.body) if load.source.name in ("codes", "symbols"))
    inner = {each.loop_var: each for each in find_all(tirx.For, loop)}
    streams = [inner.pop(variable) for variable in find_all(tirx.Var, load.indices[0]) if variable in inner]
    *outer, step, _ = (
        substitute(index, {variable: each.min for variable, each in inner.items()}) for index in load.indices
    )
    start = tirx.address_of(load.source[*outer, step, 0])

    def line(ahead: int) -> Statement:
        call = _prefetch_past(start, step * share + distance + ahead)
        return tirx.IfThenElse(loop.loop_var == ahead // pace, call, None)

    calls = tirx.stmt_seq(*map(line, range(0, int(loop.extent) * pace, CACHE_LINE)))
    for stream in streams:
        copy = tirx.Var("stream", "int64")
        calls = tirx.For(copy, stream.min, stream.extent, stream.kind, substitute(calls, {stream.loop_var: copy}))
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, tirx.stmt_seq(calls, loop.body))
