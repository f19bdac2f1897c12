"""Prefetching, which TVM's schedules lack: a step that marks a loop, and the pass that acts on the mark."""

import math
from typing import NamedTuple

import tvm_ffi
from tvm import tirx

from ..definitions.definition import Definition
from ..definitions.operands import operand_name
from ..definitions.rewriting import find_all, substitute
from ..definitions.types import Expr, Index, PrimFunc, Statement
from ..runtime.layout import Layout
from .arguments import Access, Arguments
from .scheduling import Loop, Scheduler
from .steps import largest_divisor

CACHE_LINE = 64
_MARK, _TOKENS_MARK, _ROWS_MARK = "tmac.prefetch", "tmac.prefetch_tokens", "tmac.prefetch_rows"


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
    pace = math.ceil((layout.own_bytes("step") + share) * steps_a_turn)  # bytes in a turn
    first = next(piece for piece in layout.pieces if piece.field in ("codes", "symbols"))
    if distance:
        sch.annotate(steps, _MARK, f"{operand_name(layout, first)} {pace} {share} {distance}")


def prefetch_tokens(sch: Scheduler, turns: Loop, part: str, held: int, span_bytes: int) -> None:
    """Makes `turns`, a loop over `held` tokens at a time, prefetch the span of the workspace that its next turn reads.

    `part` is the workspace's first.
    A wide tile reads from more places than the hardware's own prefetcher follows. Mark this loop last, too.
    """
    sch.annotate(turns, _TOKENS_MARK, f"{part} {held} {span_bytes}")


def prefetch_rows(sch: Scheduler, loop: Loop, name: str, count: int, nbytes: int) -> None:
    """Spreads evenly, over all the turns of a loop, the prefetches of `count` rows of `nbytes`.

    The kernel's arguments `{name}_ahead` and `{name}_step` say where the rows lie. Mark this loop last, too.
    """
    sch.annotate(loop, _ROWS_MARK, f"{name} {count} {nbytes}")


def prefetch_call(address: Expr) -> Statement:
    return tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", address, 0, 3, 1))


def _prefetch_past(start: Expr, offset: Index) -> Statement:
    return prefetch_call(tirx.call_intrin(start.ty, "tirx.handle_add_byte_offset", start, offset))


def with_prefetches(definition: Definition, function: PrimFunc) -> PrimFunc:
    arguments = Arguments(definition, function)

    def expanded(loop: tirx.For) -> Statement:
        for mark, pointer, calls in ((_MARK, "weights", _for_weights), (_TOKENS_MARK, "workspace", _for_tokens)):
            if mark in loop.annotations:
                name, *numbers = str(loop.annotations[mark]).split()
                read = next(each for each in arguments.reads(loop.body, pointer) if each.view.tensor.name == name)
                body = tirx.stmt_seq(calls(loop, read, *map(int, numbers)), loop.body)
                return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body)
        return loop

    return tvm_ffi.structural_map(function, (tirx.For, expanded))


def with_row_prefetches(function: PrimFunc) -> PrimFunc:
    """For a function whose arguments are pointers already."""
    arguments = {each.name: each for each in function.params}
    nests = [(loop, {each.loop_var for each in find_all(tirx.For, loop)}) for loop in find_all(tirx.For, function.body)]

    def expanded(loop: tirx.For) -> Statement:
        if _ROWS_MARK not in loop.annotations:
            return loop
        name, *numbers = str(loop.annotations[_ROWS_MARK]).split()
        (count, nbytes), turn, turns = map(int, numbers), tirx.const(0, "int64"), 1
        for around, _ in sorted((nest for nest in nests if loop.loop_var in nest[1]), key=lambda nest: len(nest[1])):
            turn, turns = turn + around.loop_var * turns, turns * int(around.extent)
        lines = range(0, nbytes, CACHE_LINE)
        rows, shares = -(-count // turns), largest_divisor(len(lines), max(1, turns // count))  # in a turn; of a row
        first = (
            tirx.min(turn // shares * rows, count - rows) if turns != count * shares // rows else turn // shares * rows
        )
        offsets = [
            (first + row) * arguments[f"{name}_step"] + turn % shares * (len(lines) // shares * CACHE_LINE) + line
            for row in range(rows)
            for line in lines[: len(lines) // shares]
        ]
        calls = (_prefetch_past(arguments[f"{name}_ahead"], offset) for offset in offsets)
        body = tirx.stmt_seq(*calls, loop.body)
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, annotations=loop.annotations)

    return tvm_ffi.structural_map(function, (tirx.For, expanded))


def _for_tokens(loop: tirx.For, read: Access, *numbers: int) -> Statement:
    held, span_bytes = numbers
    starts = (tirx.address_of(read.first(token=loop.loop_var * held + token)) for token in range(held, 2 * held))
    return tirx.stmt_seq(*(_prefetch_past(start, at) for start in starts for at in range(0, span_bytes, CACHE_LINE)))


def _for_weights(loop: tirx.For, read: Access, *numbers: int) -> Statement:
    pace, share, distance = numbers
    inner = {each.loop_var: each for each in find_all(tirx.For, loop)}
    streams = [inner.pop(variable) for variable in find_all(tirx.Var, read.named["stream"]) if variable in inner]
    firsts = {variable: each.min for variable, each in inner.items()}
    at = {name: substitute(index, firsts) for name, index in read.named.items()}
    start = tirx.address_of(read.first(**at))

    def line(ahead: int) -> Statement:
        call = _prefetch_past(start, at.get("step", at["span"]) * share + distance + ahead)
        return tirx.IfThenElse(loop.loop_var == ahead // pace, call, None)

    calls = tirx.stmt_seq(*map(line, range(0, int(loop.extent) * pace, CACHE_LINE)))
    for stream in streams:
        copy = tirx.Var("stream", "int64")
        calls = tirx.For(copy, stream.min, stream.extent, stream.kind, substitute(calls, {stream.loop_var: copy}))
    return calls
