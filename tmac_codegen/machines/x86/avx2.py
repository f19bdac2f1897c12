"""AVX2, and AVX-VNNI. Shuffles and interleaves work within each 16-byte half of a vector."""

import functools
import itertools
import operator
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tvm import tirx

from ...definitions.arithmetic import Arithmetic
from ...definitions.dot import times, widened
from ...definitions.types import Expr, Statement, Tensor
from ...layouts.codes16 import grouped_codes16
from ...layouts.planes32 import planes32, row_in
from ...layouts.ternary import RUN, ternary32
from ...runtime.layout import Layout, Piece
from .. import meanings, portable
from ..instruction import Instruction, as_words, constant_bytes, load, named, repeated, settled, splat
from ..machine import Dot, LongLookup, Lookup, Machine


def vpshufb(table: Expr, index: Expr) -> Expr:
    """Looks up 32 indices in one 16-byte table."""
    both = tirx.Shuffle([table, table], list(range(32)))
    return tirx.call_llvm_pure_intrin("uint8x32", "llvm.x86.avx2.pshuf.b", both, index)


def vpmaddubsw(unsigned: Expr, signed: Expr) -> Expr:
    """Multiplies bytes, and adds neighbouring products into 16 bits. It saturates, so callers bound their products."""
    signed = tirx.reinterpret("int8x32", signed)
    return tirx.call_llvm_pure_intrin("int16x16", "llvm.x86.avx2.pmadd.ub.sw", unsigned, signed)


def vpmaddwd(first: Expr, second: Expr) -> Expr:
    """Multiplies 16-bit numbers, and adds neighbouring products into 32 bits."""
    first, second = (tirx.reinterpret("int16x16", each) for each in (first, second))
    return tirx.call_llvm_pure_intrin("int32x8", "llvm.x86.avx2.pmadd.wd", first, second)


def vpunpck(first: Expr, second: Expr, high: int) -> Expr:
    """Interleaves the low or the high quarters of each half."""
    lanes = first.ty.dtype.lanes
    taken = [half * lanes // 2 + high * lanes // 4 + i for half in (0, 1) for i in range(lanes // 4)]
    return tirx.Shuffle([first, second], [source + i for i in taken for source in (0, lanes)])


def vpdpbusd(sums: Expr, unsigned: Expr, signed: Expr) -> Expr:
    """VNNI, at either width. It multiplies bytes, and adds each four neighbouring products to a 32-bit sum."""
    lanes = sums.ty.dtype.lanes
    name, signed = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", tirx.reinterpret(f"int8x{4 * lanes}", signed)
    return tirx.call_llvm_pure_intrin(f"int32x{lanes}", name, sums, unsigned, signed)


def vpdpwssd(sums: Expr, first: Expr, second: Expr) -> Expr:
    """VNNI, at either width. It multiplies 16-bit numbers, and adds each two neighbouring products to a 32-bit sum."""
    lanes = sums.ty.dtype.lanes
    first, second = (tirx.reinterpret(f"int16x{2 * lanes}", each) for each in (first, second))
    return tirx.call_llvm_pure_intrin(f"int32x{lanes}", f"llvm.x86.avx512.vpdpwssd.{32 * lanes}", sums, first, second)


def tables_by_packing(count: int, packssdw: str, packuswb: str) -> Instruction:
    """Builds one table in each 16 bytes of a vector, with the packs for that width."""

    def code(tables: Tensor, q: Tensor) -> Iterator[Expr]:
        # The packs saturate, which leaves each 16 bytes holding their four minuses and then their four pluses.
        values = load(q, 0, 4 * count)
        words = tirx.call_llvm_pure_intrin(f"int16x{8 * count}", packssdw, -values, values)
        parts = tirx.call_llvm_pure_intrin(f"uint8x{16 * count}", packuswb, words, words)
        a, b, c, d = (
            tirx.Shuffle([parts], [at // 16 * 16 + 4 * (at >> j & 1) + j for at in range(16 * count)]) for j in range(4)
        )
        yield (a + b) + (c + d)

    return meanings.build_tables(f"tables_by_packing{count}", 4 * count, code)


@functools.cache
def lookup(layout: Layout, steps: int = 1, tokens: int = 1) -> Instruction:
    """One step of one token. No product saturates, as two planes' weights add up to under 128."""
    (pairs, odd), weights = divmod(layout.format.bits, 2), layout.plane_weights

    def code(sums: Tensor, tables: Tensor, *pieces: Tensor) -> Iterator[Expr]:
        def entries(codes: Expr) -> list[Expr]:
            indices = codes & splat(15, "uint8", 32), codes >> splat(4, "uint8", 32)
            return [vpshufb(load(tables, 16 * half, 16), indices[half]) for half in (0, 1)]

        def weighted(entries: Expr, even: int, odd: int) -> Expr:
            return tirx.reinterpret("uint16x16", vpmaddubsw(entries, splat(even | odd << 8, "int16", 16)))

        for vector in (0, 1):
            total = load(sums, 16 * vector, 16)
            for pair in range(pairs):
                low, high = entries(load(pieces[0], (vector * pairs + pair) * 32, 32))
                both = weights[2 * pair : 2 * pair + 2]
                total = settled(total + (weighted(low, *both) + weighted(high, *both)))
            if odd:
                low, high = map(settled, entries(load(pieces[-1], 0, 32)))  # or LLVM looks up again for each vector
                total = settled(total + weighted(vpunpck(low, high, vector), weights[-1], weights[-1]))
            yield total

    return meanings.lookup("avx2_lookup", layout, code, sum_bits=16, row_in=row_in)


def _at_top(piece: Piece, stored: Tensor) -> Generator[Statement, None, list[Expr]]:
    """For each item of a piece of single bits, a vector whose bytes have the rows' bits at the top, and aren't 0."""
    count, one = piece.extent("item"), splat(1, "uint8", 32)
    words = tirx.reinterpret("uint32x8", repeated(load(stored, 0, piece.nbytes), 32))
    shifts = [tirx.const(8 - count * (1 + lane // count), "uint32") for lane in range(8)]
    bits = yield from named(tirx.reinterpret("uint8x32", words << tirx.Shuffle(shifts, list(range(8)))))
    found = [bits | one]
    for _ in range(1, count):  # a bit that is set after the first doubling never reaches the top
        doubled = settled(bits + bits)
        bits = yield from named(doubled | one if len(found) == 1 else doubled)
        found.append(bits)
    return found[::-1]


@functools.cache
def ternary_lookup(layout: Layout, steps: int, tokens: int) -> Instruction:
    """One step. Entries are widened two vectors at a time: a run's two triples, or two runs' singles."""
    runs, flag_run = layout.step // RUN, layout.format.grid.flag_run

    def code(sums: Tensor, tables: Tensor, *stored: Tensor) -> Iterator[Expr | Statement]:
        def look_up(token: int, run: int, part: int, index: Expr) -> Expr:
            start = (token * runs + run) * int(tables.shape[-1]) + 16 * part
            return tirx.reinterpret("int8x32", vpshufb(tirx.reinterpret("uint8x16", load(tables, start, 16)), index))

        def triple(token: int, number: int, index: Expr) -> Expr:
            entries, sign = look_up(token, *divmod(number, 2), index), tirx.reinterpret("int8x32", signs[number])
            return tirx.call_llvm_pure_intrin("int8x32", "llvm.x86.avx2.psign.b", entries, sign)

        def singles(token: int, run: int, index: Expr) -> Expr:
            if not flag_run:
                return look_up(token, run, 2, index)
            is_set = tirx.reinterpret("int8x32", flags[run * RUN // flag_run]) < splat(0, "int8", 32)
            return tirx.Select(is_set, look_up(token, run, 3, index), look_up(token, run, 2, index))

        signs = yield from _at_top(layout.pieces_of("symbols")[2], stored[2])
        flags = (yield from _at_top(layout.pieces_of("flags")[0], stored[3])) if flag_run else []
        totals = {key: load(sums, 32 * key[0] + 16 * key[1], 16) for key in itertools.product(range(tokens), (0, 1))}
        vectors = [(triple, stored[0], run) for run in reversed(range(runs))]
        for found, piece, number in vectors + [(singles, stored[1], pair) for pair in range(runs // 2)]:
            both = load(piece, 32 * number, 32)
            low = yield from named(both & splat(15, "uint8", 32))
            high = yield from named(both >> splat(4, "uint8", 32))
            for token in range(tokens):
                first = yield from named(found(token, 2 * number, low))
                second = yield from named(found(token, 2 * number + 1, high))
                for half in (0, 1):
                    added = vpmaddubsw(splat(1, "uint8", 32), vpunpck(first, second, half))
                    totals[token, half] = yield from named(settled(totals[token, half] + added))
        yield from totals.values()

    return meanings.lookup("avx2_ternary_lookup", layout, code, sum_bits=16, tokens=tokens, row_in=row_in)


def widen(dtype: str) -> Instruction:
    def code(wide: Tensor, sums: Tensor) -> Iterator[Expr]:
        for start, high in itertools.product((0, 16), (0, 1)):
            narrow = load(sums, start, 16)
            above = narrow >> splat(15, dtype, 16) if dtype == "int16" else splat(0, dtype, 16)
            yield tirx.reinterpret("int32x8", vpunpck(narrow, above, high))

    def meaning(sums: Tensor, row: Expr) -> Expr:
        return sums[row_in(row)].astype("int32")

    operands = {"wide": ((32,), "int32"), "sums": ((32,), dtype)}
    return Instruction(f"avx2_widen_{dtype}", operands, meaning, code, axes=("row",))


WIDEN = widen("uint16")


def _weigh_sums(scaled: Tensor, sums: Tensor, sub_scales: Tensor) -> Iterator[Expr]:
    for octet in range(4):
        both = vpunpck(load(sums, octet // 2 * 16, 16), load(sums, 32 + octet // 2 * 16, 16), octet % 2)
        yield settled(load(scaled, 8 * octet, 8) + vpmaddwd(both, load(sub_scales, 16 * octet, 16)))


WEIGH_SUMS = Instruction(
    "avx2_weigh_sums",
    {"scaled": ((32,), "int32"), "sums": ((2, 32), "int16"), "sub_scales": ((32, 2), "int16")},
    sums=(2,),
    meaning=lambda sums, by, row, group: sums[group, row_in(row)].astype("int32") * by[row, group].astype("int32"),
    code=_weigh_sums,
    axes=("row", "group"),
)


def _weigh_totals(sums: Tensor, totals: Tensor, sub_scales: Tensor) -> Iterator[Expr]:
    for row in (0, 8):
        yield load(sums, row, 8) + vpmaddwd(as_words(load(totals, 0, 2), 8), load(sub_scales, 2 * row, 16))


def _multiply_pairs(sums: Tensor, codes: Tensor, q: Tensor) -> Iterator[Expr]:
    for row in (0, 8):
        yield settled(load(sums, 2 * row, 16) + vpmaddubsw(load(codes, 4 * row, 32), as_words(load(q, 0, 4), 8)))


MULTIPLY_PAIRS = Instruction(
    "avx2_multiply_pairs",
    {"sums": ((16, 2), "int16"), "codes": ((16, 4), "uint8"), "q": ((4,), "int8")},
    sums=(2,),
    meaning=lambda codes, q, row, pair, input: times(codes[row, 2 * pair + input], q[2 * pair + input], False, "int16"),
    code=_multiply_pairs,
    axes=("row", "pair", "input"),
)


@functools.cache
def add_pairs(corrects: bool = False, weighs: bool = False) -> Instruction:
    """Widening is a multiplication anyway, so a sub-scale costs nothing."""
    operands: dict[str, tuple[tuple[int, ...], str]] = {"wide": ((16,), "int32"), "sums": ((16, 2), "int16")}
    if corrects:
        operands["corrections"] = (2,), "int16"
    if weighs:
        operands["sub_scales"] = (16,), "uint32"

    def meaning(sums: Tensor, *rest: Any) -> Expr:
        *more, row, pair = rest
        return widened(sums[row, pair], more[0][pair] if corrects else None, more[-1][row] if weighs else None, pair)

    def code(wide: Tensor, sums: Tensor, *more: Tensor) -> Iterator[Expr]:
        for row in (0, 8):
            narrow = load(sums, 2 * row, 16)
            if corrects:
                narrow += tirx.reinterpret("int16x16", as_words(load(more[0], 0, 2), 8))
            by = load(more[-1], row, 8) if weighs else splat(1, "int16", 16)
            yield settled(load(wide, row, 8) + vpmaddwd(narrow, by))

    name = "avx2_add_pairs" + "_corrected" * corrects + "_weighed" * weighs
    return Instruction(name, operands, meaning, code, sums=(2,), axes=("row", "pair"))


ADD_PAIRS = add_pairs()


def _multiply_shorts(sums: Tensor, codes: Tensor, q: Tensor) -> Iterator[Expr]:
    for row in (0, 8):
        yield settled(load(sums, row, 8) + vpmaddwd(load(codes, 2 * row, 16), as_words(load(q, 0, 2), 8)))


@functools.cache
def multiply_quad(lanes: int) -> Instruction:
    """With VNNI, on vectors of `lanes` sums."""

    def code(sums: Tensor, codes: Tensor, q: Tensor) -> Iterator[Expr]:
        for row in range(0, 16, lanes):
            yield vpdpbusd(load(sums, row, lanes), load(codes, 4 * row, 4 * lanes), as_words(load(q, 0, 4), lanes))

    return meanings.dot(f"vnni_multiply_quad{lanes}", 16, 1, False, code)


def multiply_shorts(lanes: int) -> Instruction:
    """With VNNI, on vectors of `lanes` sums."""

    def code(sums: Tensor, codes: Tensor, q: Tensor) -> Iterator[Expr]:
        for row in range(0, 16, lanes):
            yield vpdpwssd(load(sums, row, lanes), load(codes, 2 * row, 2 * lanes), as_words(load(q, 0, 2), lanes))

    return meanings.multiply_shorts(f"vnni_multiply_shorts{lanes}", 16, code)


def _look_up_codebook(values: Tensor, indices: Tensor, codebook: Tensor) -> Iterator[Expr]:
    for at in (0, 32):
        yield load(values, at, 32) + vpshufb(load(codebook, 0, 16), load(indices, at, 32) & splat(15, "uint8", 32))


def _look_up_long(table: Sequence[int], index: Expr, _: Expr) -> Expr:
    """A shuffle gives 0 for a negative index. So each 16 entries are stored as their difference from the 16 before."""
    changes = [entry ^ (table[at - 16] if at >= 16 else 0) for at, entry in enumerate(table)]
    parts = (
        vpshufb(constant_bytes(changes, start, 16), index - splat(start, "uint8", 32))
        for start in range(0, len(table), 16)
    )
    return functools.reduce(operator.xor, parts)


def _look_up_sized(tables: Tensor, start: int, entries: int, index: Expr) -> Expr:
    """A shuffle looks in 16 entries. Each further bit of the index chooses between two such lookups."""
    if entries <= 16:
        return vpshufb(repeated(load(tables, start, entries), 16), index)
    half = entries // 2
    lower, upper = (_look_up_sized(tables, at, half, index) for at in (start, start + half))
    return tirx.Select(tirx.NE(index & splat(half, "uint8", 32), splat(0, "uint8", 32)), upper, lower)


CODES = functools.partial(grouped_codes16, paired=True)

AVX2 = Machine(
    vector_bytes=32,
    registers=16,
    lookup=Lookup(
        planes32,
        lookup,
        tables_by_packing(2, "llvm.x86.avx2.packssdw", "llvm.x86.avx2.packuswb"),
        sum_bits=16,
        slot_of=row_in,
        widen=WIDEN,
        weigh_sums=WEIGH_SUMS,
        resized=portable.lookup_by_rows("avx2", 32, _look_up_sized),
    ),
    dot=Dot(
        CODES,
        MULTIPLY_PAIRS,
        meanings.look_up_codebook("avx2_look_up_codebook", 16, _look_up_codebook),
        Arithmetic(sum_bits=16),
        widen=ADD_PAIRS,
        fused_widen=add_pairs,
        multiply_shorts=meanings.multiply_shorts("avx2_multiply_shorts", 16, _multiply_shorts),
        long_lookup=LongLookup("avx2_long_lookup", _look_up_long, lanes=32, most_entries=128),
        has_bit_fields=True,
    ),
    weigh_totals=meanings.weigh_totals("avx2_weigh_totals", 16, 2, _weigh_totals),
)
AVX2_TERNARY = replace(
    AVX2,
    lookup=Lookup(ternary32, ternary_lookup, None, 16, slot_of=row_in, widen=widen("int16"), weigh_sums=WEIGH_SUMS),
)
AVX_VNNI = replace(
    AVX2,
    dot=Dot(
        CODES,
        multiply_quad(8),
        AVX2.dot.look_up_codebook,
        multiply_shorts=multiply_shorts(8),
        long_lookup=AVX2.dot.long_lookup,
        has_bit_fields=True,
    ),
)
