"""Instructions made of LLVM's own vector operations, which every instruction set has."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from tvm import tirx

from ..definitions import grids, planes, quads, tables
from ..definitions.arithmetic import Arithmetic
from ..definitions.codes import byte_of, input_of
from ..definitions.rounding import added_in_pairs, run_mean, run_start
from ..definitions.types import Expr, Statement, Tensor
from ..layouts.sized_planes import sized_planes
from ..runtime.layout import Layout, Piece
from . import meanings
from .instruction import Instruction, load, named, settled, splat, store
from .machine import Lookup


@functools.cache
def run_means(run: int, lanes: int, share: float = 0) -> Instruction:
    """Where runs don't divide a slab, `lanes` must be a whole slab."""

    def magnitudes(x: Tensor, factor: float) -> Expr:
        return tirx.abs(load(x, 0, lanes)) * tirx.Broadcast(tirx.const(factor, "float32"), lanes)

    def code(means: Tensor, x: Tensor) -> Iterator[Expr]:
        sizes = magnitudes(x, 1 / run)
        if lanes % run:
            orders = ([run_start(run, lane // run) + j for lane in range(lanes)] for j in range(run))
            sizes = added_in_pairs([tirx.Shuffle([sizes], order) for order in orders])
        else:
            for distance in (1, 2)[: run // 2]:
                sizes = sizes + tirx.Shuffle([sizes], [lane ^ distance for lane in range(lanes)])
        bits = tirx.reinterpret(f"int32x{lanes}", sizes)
        yield tirx.max(bits, tirx.reinterpret(f"int32x{lanes}", magnitudes(x, share))) if share else bits

    def meaning(x: Tensor, i: Expr) -> Expr:
        return run_mean(lambda at: x[at], i, run, share)

    operands = {"means": ((lanes,), "int32"), "x": ((lanes,), "float32")}
    return Instruction(f"run_means{run}x{lanes}_{share}", operands, meaning, code)


@functools.cache
def build_tables(size: int, inputs: int, lanes: int) -> Instruction:
    """Those of so many inputs, `lanes` bytes at a time. An entry adds up a shuffle for each input of its run."""
    places = list(itertools.product(range(tables.count(size, inputs)), range(1 << size)))

    def source(table: int, entry: int, j: int) -> int:
        if j < -planes.SLAB % size and tables.is_last(size, inputs, table):
            return 2 * inputs
        return (entry >> j & 1) * inputs + tables.first_input(size, inputs, table) + j

    def code(_: Tensor, q: Tensor) -> Iterator[Expr | Statement]:
        values, zeros = load(q, 0, inputs), splat(0, "int32", inputs)
        minus = yield from named(tirx.max(-values, zeros).astype(f"uint8x{inputs}"))
        plus = yield from named(tirx.max(values, zeros).astype(f"uint8x{inputs}"))
        for start in range(0, len(places), lanes):
            orders = ([source(*place, j) for place in places[start : start + lanes]] for j in range(size))
            yield added_in_pairs([tirx.Shuffle([minus, plus, splat(0, "uint8", lanes)], order) for order in orders])

    return meanings.build_tables(f"tables{size}x{inputs}x{lanes}", inputs, code, size)


def lookup_by_rows(name: str, rows: int, look_up: Callable[[Tensor, int, int, Expr], Expr]) -> Callable[[int], Lookup]:
    """Tables of other sizes, with a vector's bytes as rows. It is given `look_up(tables, start, entries, index)`."""

    @functools.cache
    def instruction(layout: Layout, steps: int, tokens: int) -> Instruction:
        size, wide = layout.table_size, f"uint16x{rows}"

        def code(sums: Tensor, tables: Tensor, codes: Tensor) -> Iterator[Expr | Statement]:
            total = splat(0, "uint16", rows)
            for plane in reversed(range(layout.format.bits)):
                total += total
                for table in range(-(-planes.SLAB // size)):
                    byte, shift = divmod(run_start(size, table), 8)
                    index = load(codes, (4 * plane + byte) * rows, rows) >> splat(shift, "uint8", rows)
                    if shift + size > 8:
                        index |= load(codes, (4 * plane + byte + 1) * rows, rows) << splat(8 - shift, "uint8", rows)
                    index = yield from named(index & splat((1 << size) - 1, "uint8", rows))
                    total = yield from named(
                        settled(total + look_up(tables, table << size, 1 << size, index).astype(wide))
                    )
            yield load(sums, 0, rows) + total

        return meanings.lookup(f"{name}_lookup_of{size}", layout, code, sum_bits=16)

    @functools.cache
    def resized(size: int) -> Lookup:
        layout = functools.partial(sized_planes, size=size, rows=rows, slabs=1, sum_bits=16)
        return Lookup(layout, instruction, build_tables(size, planes.SLAB, rows), sum_bits=16)

    return resized


def _across(operation: str, values: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin("int32", f"llvm.vector.reduce.{operation}", values)


def _reduction(count: int) -> dict[str, tuple[tuple[int, ...], str]]:
    return {"result": ((), "int32"), "values": ((count,), "int32")}


@functools.cache
def greatest(count: int) -> Instruction:
    return Instruction(
        f"greatest{count}",
        _reduction(count),
        meaning=lambda values, i: values[i],
        code=lambda result, values: [tirx.max(result[()], _across("smax", load(values, 0, count)))],
        sums=(count,),
        combine=tirx.max,
    )


@functools.cache
def total(count: int) -> Instruction:
    return Instruction(
        f"total{count}",
        _reduction(count),
        meaning=lambda values, i: values[i],
        code=lambda result, values: [result[()] + _across("add", load(values, 0, count))],
        sums=(count,),
    )


@functools.cache
def negative_total(count: int) -> Instruction:
    return Instruction(
        f"negative_total{count}",
        _reduction(count),
        meaning=lambda values, i: tirx.min(values[i], 0),
        code=lambda result, values: [
            result[()] + _across("add", tirx.min(load(values, 0, count), splat(0, "int32", count)))
        ],
        sums=(count,),
    )


@functools.cache
def bytes_of_words(rows: int, addend: int) -> Instruction:
    def code(quad: Tensor, words: Tensor) -> Iterator[Expr]:
        yield tirx.reinterpret(f"uint8x{4 * rows}", load(words, 0, rows)) + splat(addend % 256, "uint8", 4 * rows)

    operands = {"quad": ((rows, 4), "uint8"), "words": ((rows,), "uint32")}
    name, axes = f"bytes_of_words{rows}_{addend}", ("row", "input")
    return Instruction(name, operands, lambda words, row, input: byte_of(words[row], input, addend), code, axes=axes)


@functools.cache
def gather_planes(layout: Layout, piece: Piece) -> Instruction:
    """Puts each row's four bytes of a slab side by side, for every plane of a piece."""
    steps, count = planes.SLAB // layout.step, piece.extent("bit")

    def meaning(codes: Tensor, plane: Expr, row: Expr) -> Expr:
        return planes.word_of(layout, piece, lambda step, byte: codes[step, byte], plane, row)

    def code(words: Tensor, codes: Tensor) -> Iterator[Expr]:
        for plane, first in itertools.product(range(count), range(0, layout.rows, 16)):
            places = [each for row in range(first, first + 16) for each in planes.places(layout, piece, plane, row)]
            start, end = min(byte for _, byte in places) // 32 * 32, max(byte for _, byte in places) // 32 * 32 + 32
            sources = [load(codes, step * piece.nbytes + start, end - start) for step in range(steps)]
            order = [step * (end - start) + byte - start for step, byte in places]
            yield tirx.reinterpret("uint32x16", tirx.Shuffle(sources, order))

    operands = {"words": ((count, layout.rows), "uint32"), "codes": ((steps, piece.nbytes), "uint8")}
    name = f"gather_{layout.id}_{piece.first_bit}"
    return Instruction(name, operands, meaning, code, axes=("plane", "row"))


@functools.cache
def load_entries(layout: Layout, in_fours: bool) -> Instruction:
    """Looks a chunk's symbols up with scalar loads. Those set its pace, so it may read small symbols `in_fours`."""
    table = grids.table_of(layout)
    count = 4 if in_fours and grids.symbol_type(table) == "uint8" else 1

    def code(levels: Tensor, symbols: Tensor, *entries: Tensor) -> Iterator[Expr | Statement]:
        words: dict[int, Expr] = {}
        piece = layout.pieces_of("symbols")[0]

        def symbol(place: Any) -> Expr:
            word = words[place // count]
            return (
                tirx.reinterpret("uint32", word) >> planes.word(place % 4 * 8) & planes.word(255) if count > 1 else word
            )

        for row, half in itertools.product(range(layout.rows), range(table.entry_bytes)):
            places = (piece.locate(8, row, half * len(entries) + number)[0] for number in range(len(entries)))
            for word in sorted({place // count for place in places} - words.keys()):
                words[word] = yield from named(load(symbols, word * count, count))
            yield store(levels, half * layout.rows + row, grids.levels_of(layout, symbol, entries, half, row))

    return meanings.expand_symbols(f"load_entries{count}", layout, code)


@functools.cache
def order_inputs(layout: Layout) -> Instruction:
    """Narrows a slab of rounded activations to bytes, in the order in which the layout's codes expand."""
    order = [input_of(layout, quad, place) for quad in range(8) for place in range(4)]
    return Instruction(
        f"order_inputs_{layout.id}",
        {"bytes": ((8, 4), "int8"), "q": ((32,), "int32")},
        meaning=lambda q, quad, input: q[input_of(layout, quad, input)].astype("int8"),
        code=lambda _, q: [tirx.Shuffle([load(q, 0, 32).astype("int8x32")], order)],
        axes=("quad", "input"),
    )


@functools.cache
def find_corrections(layout: Layout, arithmetic: Arithmetic) -> Instruction:
    """Those of up to a slab. Each sum's activations are put side by side, and then added in pairs."""
    inputs = math.gcd(layout.span, planes.SLAB)
    runs = inputs // 4 // arithmetic.quads_in_run(layout)
    sums = [quads.inputs_of_sum(layout, arithmetic, run, pair) for run in range(runs) for pair in (0, 1)]

    def meaning(q: Tensor, run: Expr, pair: Expr) -> Expr:
        return quads.correction(layout, arithmetic, lambda input: q[input], run, pair).astype("int16")

    def code(_: Tensor, q: Tensor) -> Iterator[Expr | Statement]:
        narrow = load(q, 0, inputs).astype(f"int16x{inputs}")
        values = yield from named(tirx.Shuffle([narrow], list(itertools.chain(*sums))))
        while (lanes := values.ty.dtype.lanes) > len(sums):
            even, odd = (tirx.Shuffle([values], list(range(first, lanes, 2))) for first in (0, 1))
            values = yield from named(even + odd)
        yield values * splat(-arithmetic.centre(layout), "int16", lanes)

    operands = {"corrections": ((runs, 2), "int16"), "q": ((inputs,), "int32")}
    return Instruction(f"find_corrections_{layout.id}", operands, meaning, code, axes=("run", "pair"))
