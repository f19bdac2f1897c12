"""Instructions made of LLVM's own vector operations, which every instruction set has."""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator

from tvm import tirx

from ..definitions import quads, tables
from ..definitions.accumulation import Accumulation
from ..definitions.decoder import Decoding
from ..definitions.rounding import Rounding, added_in_pairs, run_mean, run_start
from ..definitions.types import Expr, Statement, Tensor
from ..layouts.fields import SLAB
from ..layouts.sized_planes import sized_planes
from ..runtime.layout import Layout
from . import meanings
from .instruction import Instruction, load, named, settled, splat
from .machine import Lookup


@functools.cache
def run_means(rounding: Rounding, lanes: int) -> Instruction:
    """Where runs don't divide a vector, `lanes` must be a whole slab."""

    def means(x: Tensor, run: int, share: float) -> Generator[Statement, None, Expr]:
        sizes = tirx.abs(load(x, 0, lanes)) * tirx.Broadcast(tirx.const(share / run, "float32"), lanes)
        if lanes % run:
            orders = ([run_start(run, lane // run) + j for lane in range(lanes)] for j in range(run))
            sizes = added_in_pairs([tirx.Shuffle([sizes], order) for order in orders])
        else:
            for doublings in range(run.bit_length() - 1):
                sizes = yield from named(sizes + tirx.Shuffle([sizes], [at ^ 1 << doublings for at in range(lanes)]))
        return tirx.reinterpret(f"int32x{lanes}", sizes)

    def code(_: Tensor, x: Tensor) -> Iterator[Expr | Statement]:
        whole = yield from means(x, rounding.run, 1)
        yield tirx.max(whole, (yield from means(x, rounding.capped, rounding.share))) if rounding.cap else whole

    def meaning(x: Tensor, i: Expr) -> Expr:
        return run_mean(lambda at: x[at], i, rounding)

    operands = {"means": ((lanes,), "int32"), "x": ((lanes,), "float32")}
    return Instruction(f"run_means{'_'.join(map(str, rounding))}x{lanes}", operands, meaning, code)


@functools.cache
def build_tables(size: int, inputs: int, lanes: int) -> Instruction:
    """Those of so many inputs, `lanes` bytes at a time. An entry adds up a shuffle for each input of its run."""
    places = list(itertools.product(range(tables.count(size, inputs)), range(1 << size)))

    def source(table: int, entry: int, j: int) -> int:
        if j < -SLAB % size and tables.is_last(size, inputs, table):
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
                for table in range(-(-SLAB // size)):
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
        return Lookup(layout, instruction, build_tables(size, SLAB, rows), sum_bits=16)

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
def shorts_of_bytes(rows: int) -> Instruction:
    """Widens a quad of some rows to 16 bits: all their first two inputs, and then all their last two."""

    def code(shorts: Tensor, codes: Tensor) -> Iterator[Expr]:
        sources, zero = [load(codes, 0, 4 * rows), splat(0, "uint8", 4 * rows)], 4 * rows
        for pair in (0, 1):
            order = [zero if at % 2 else at // 4 * 4 + 2 * pair + at % 4 // 2 for at in range(4 * rows)]
            yield tirx.reinterpret(f"int16x{2 * rows}", tirx.Shuffle(sources, order))

    return Instruction(
        f"shorts_of_bytes{rows}",
        {"shorts": ((2, rows, 2), "int16"), "codes": ((rows, 4), "uint8")},
        meaning=lambda codes, pair, row, input: codes[row, 2 * pair + input].astype("int16"),
        code=code,
        axes=("pair", "row", "input"),
    )


@functools.cache
def order_inputs(decoder: Decoding, dtype: str) -> Instruction:
    """Narrows a slab of rounded activations, and puts them in the order in which the codes expand."""
    order = [decoder.input_of(quad, place) for quad in range(8) for place in range(4)]
    return Instruction(
        f"order_inputs_{decoder.layout.id}_{dtype}",
        {"ordered": ((8, 4), dtype), "q": ((32,), "int32")},
        meaning=lambda q, quad, input: q[decoder.input_of(quad, input)].astype(dtype),
        code=lambda _, q: [tirx.Shuffle([load(q, 0, 32).astype(f"{dtype}x32")], order)],
        axes=("quad", "input"),
    )


@functools.cache
def find_corrections(plan: Accumulation) -> Instruction:
    """The corrections for one slab, or for a shorter span. It puts each sum's activations side by side, and adds."""
    inputs = math.gcd(plan.layout.span, SLAB)
    firsts = range(0, inputs // 4, plan.stint)
    sums = [plan.inputs_of_sum(first, plan.stint, pair) for first in firsts for pair in (0, 1)]

    def meaning(q: Tensor, run: Expr, pair: Expr) -> Expr:
        return quads.correction(plan, lambda input: q[input], run, pair).astype("int16")

    def code(_: Tensor, q: Tensor) -> Iterator[Expr | Statement]:
        narrow = load(q, 0, inputs).astype(f"int16x{inputs}")
        values = yield from named(tirx.Shuffle([narrow], list(itertools.chain(*sums))))
        while (lanes := values.ty.dtype.lanes) > len(sums):
            even, odd = (tirx.Shuffle([values], list(range(first, lanes, 2))) for first in (0, 1))
            values = yield from named(even + odd)
        yield values * splat(-plan.centre, "int16", lanes)

    operands = {"corrections": ((len(firsts), 2), "int16"), "q": ((inputs,), "int32")}
    return Instruction(f"find_corrections_{plan.layout.id}", operands, meaning, code, axes=("run", "pair"))
