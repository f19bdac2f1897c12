"""NEON, with the dot product and the matrix product (i8mm) where a CPU has them. Vectors are 16 bytes."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tvm import tirx

from ...definitions.arithmetic import Arithmetic
from ...definitions.dot import times
from ...definitions.types import Expr, Statement, Tensor
from ...layouts.codes16 import grouped_codes16
from ...layouts.narrow_planes import narrow_planes
from ...layouts.ternary import RUN, ternary16
from ...runtime.layout import Layout
from .. import meanings, portable
from ..instruction import Instruction, constant_bytes, load, named, repeated, settled, splat
from ..machine import Dot, LongLookup, Lookup, Machine, Matrix


def _intrinsic(dtype: str, name: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, f"llvm.aarch64.neon.{name}", *operands)


def _half(vector: Expr, high: int) -> Expr:
    return tirx.Shuffle([vector], list(range(8 * high, 8 * high + 8)))


def _zip(dtype: str, first: Expr, second: Expr, high: int) -> Expr:
    """Interleaves the low or the high halves, as lanes of `dtype`."""
    lanes = int(dtype.rpartition("x")[2])
    order = [source + high * lanes // 2 + lane for lane in range(lanes // 2) for source in (0, lanes)]
    zipped = tirx.Shuffle([tirx.reinterpret(dtype, first), tirx.reinterpret(dtype, second)], order)
    return tirx.reinterpret(str(first.ty), zipped)


def tbl(table: Expr, index: Expr) -> Expr:
    return _intrinsic("uint8x16", "tbl1", table, index)


def sdot(sums: Expr, first: Expr, second: Expr) -> Expr:
    """Multiplies signed bytes, and adds each four neighbouring products to a 32-bit sum."""
    return _intrinsic("int32x4", "sdot", sums, first, second)


def usdot(sums: Expr, unsigned: Expr, signed: Expr) -> Expr:
    """It comes with i8mm. Stored bytes then need no change of sign."""
    return _intrinsic("int32x4", "usdot", sums, unsigned, signed)


def sdot_by_widening(sums: Expr, first: Expr, second: Expr) -> Expr:
    """The same on plain Armv8. Two products add up to at most 2 · 128 · 127."""
    products = (_intrinsic("int16x8", "smull", _half(first, high), _half(second, high)) for high in (0, 1))
    return settled(sums + _intrinsic("int32x4", "saddlp", _intrinsic("int16x8", "addp", *products)))


def _sums(total: Expr | None, entries: Expr) -> Expr:
    """UADALP: adds each two neighbouring bytes to a 16-bit sum."""
    wide = _intrinsic("uint16x8", "uaddlp", entries)
    return wide if total is None else settled(total + wide)


@functools.cache
def lookup(layout: Layout, steps: int, tokens: int) -> Instruction:
    """A vector of codes takes two inserts, and then two lookups and two adds for each token."""
    bits = layout.format.bits

    def code(sums: Tensor, tables: Tensor, codes: Tensor) -> Iterator[Expr | Statement]:
        # Odd bytes index the second of two tables, so their top nibble is 1. Inserting a nibble keeps the other.
        odd, spent = (tirx.reinterpret("uint8x16", splat(value, "uint16", 8)) for value in (0x100, 0x1000))
        four = tirx.const(4, "int32")
        totals: dict[tuple[int, ...], Expr] = {}
        vectors = list(itertools.product(range(steps), range(bits), (0, 1)))
        if layout.planes:  # their weights take registers, so they finish one half of the rows before the other
            vectors.sort(key=lambda vector: (vector[0], vector[2]))
        for step, plane, half in vectors:
            both = load(codes, 32 * (step * bits + plane) + 16 * half, 16)
            high = yield from named(_intrinsic("uint8x16", "vsri", spent, both, four))
            spent = low = yield from named(_intrinsic("uint8x16", "vsli", both, odd, four))
            for token, (pair, index) in itertools.product(range(tokens), enumerate((low, high))):
                start, key = 64 * (token * steps + step) + 32 * pair, (token, half, plane)
                entries = _intrinsic("uint8x16", "tbl2", load(tables, start, 16), load(tables, start + 16, 16), index)
                totals[key] = yield from named(_sums(totals.get(key), entries))
        for token, half in itertools.product(range(tokens), (0, 1)):
            # Were a weight in sight, LLVM would shift and add, and not multiply-add.
            found = ((totals[token, half, plane], weight) for plane, weight in enumerate(layout.plane_weights))
            first, *rest = (each if by == 1 else each * settled(splat(by, "uint16", 8)) for each, by in found)
            yield load(sums, 16 * token + 8 * half, 8) + sum(rest, first)

    return meanings.lookup("neon_lookup", layout, code, sum_bits=16, steps=steps, tokens=tokens)


@functools.cache
def ternary_lookup(layout: Layout, steps: int, tokens: int) -> Instruction:
    """One step. A widening multiply-add applies a triple's sign, and a flag is the fifth bit of the singles' index."""
    runs, flag_run = layout.step // RUN, layout.format.grid.flag_run

    def code(sums: Tensor, tables: Tensor, *stored: Tensor) -> Iterator[Expr | Statement]:
        def nibbles(piece: int, item: int) -> Expr:
            both = load(stored[piece], 16 * (item // 2), 16)
            return both >> splat(4, "uint8", 16) if item % 2 else both & splat(15, "uint8", 16)

        def ones_where_set(number: int, item: int) -> Expr:
            piece = [*layout.pieces_of("symbols"), *layout.pieces_of("flags")][number]
            masks = constant_bytes([1 << piece.locate(8, row, item)[1] for row in range(16)], 0, 16)
            bits = repeated(load(stored[number], 0, piece.nbytes), 16) & settled(masks)
            return settled(
                tirx.Select(tirx.NE(bits, splat(0, "uint8", 16)), *(splat(n, "uint8", 16) for n in (255, 0)))
            )

        def add(run: int, parts: Sequence[int], index: Expr, sign: Expr | None) -> Iterator[Statement]:
            for token in range(tokens):
                start = (token * runs + run) * int(tables.shape[-1])
                sources = (tirx.reinterpret("uint8x16", load(tables, start + 16 * part, 16)) for part in parts)
                entries = yield from named(_intrinsic("int8x16", f"tbl{len(parts)}", *sources, index))
                for half in (0, 1):
                    own = _half(entries, half)
                    wide = (
                        own.astype("int16x8")
                        if sign is None
                        else _intrinsic("int16x8", "smull", own, _half(sign, half))
                    )
                    totals[token, half] = yield from named(settled(totals[token, half] + wide))

        totals = {key: load(sums, 16 * key[0] + 8 * key[1], 8) for key in itertools.product(range(tokens), (0, 1))}
        for run in range(runs):
            for half in (0, 1):
                sign = ones_where_set(2, 2 * run + half) | splat(1, "uint8", 16)
                sign = yield from named(tirx.reinterpret("int8x16", sign))
                yield from add(run, [half], (yield from named(nibbles(0, 2 * run + half))), sign)
            index = nibbles(1, run)
            if flag_run:
                index |= ones_where_set(3, run * RUN // flag_run) & splat(16, "uint8", 16)
            yield from add(run, [2, 3] if flag_run else [2], (yield from named(index)), None)
        yield from totals.values()

    return meanings.lookup("neon_ternary_lookup", layout, code, sum_bits=16, tokens=tokens)


def _look_up_sized(tables: Tensor, start: int, entries: int, index: Expr) -> Expr:
    """TBL looks in up to four registers."""
    if entries < 16:
        return tbl(repeated(load(tables, start, entries), 16), index)
    parts = [load(tables, at, 16) for at in range(start, start + entries, 16)]
    return _intrinsic("uint8x16", f"tbl{len(parts)}", *parts, index)


def _one_table(table: Tensor, q: Tensor) -> Iterator[Expr]:
    # The narrowings saturate, which leaves the four minuses and then the four pluses.
    values = load(q, 0, 4)
    words = tirx.Shuffle([_intrinsic("int16x4", "sqxtn", each) for each in (-values, values)], list(range(8)))
    parts = _intrinsic("uint8x8", "sqxtun", words)
    a, b, c, d = (tirx.Shuffle([parts, parts], [4 * (index >> j & 1) + j for index in range(16)]) for j in range(4))
    yield (a + b) + (c + d)


def _look_up_codebook(values: Tensor, indices: Tensor, codebook: Tensor) -> Iterator[Expr]:
    yield load(values, 0, 16) + tbl(load(codebook, 0, 16), load(indices, 0, 16) & splat(15, "uint8", 16))


def _look_up_long(table: Sequence[int], index: Expr, _: Expr) -> Expr:
    """TBL looks in up to 64 entries, and TBX in 64 more, leaving alone the lanes whose index lies outside."""
    found: list[Expr] = []
    for start in range(0, len(table), 64):
        parts = [constant_bytes(table, at, 16) for at in range(start, min(start + 64, len(table)), 16)]
        name = f"{'tbx' if found else 'tbl'}{len(parts)}"
        found = [_intrinsic("uint8x16", name, *found, *parts, index - splat(start, "uint8", 16))]
    return found[0]


@functools.cache
def multiply_step(dot: Callable[[Expr, Expr, Expr], Expr]) -> Instruction:
    """Sixteen inputs of four rows."""

    def code(sums: Tensor, codes: Tensor, q: Tensor) -> Iterator[Expr]:
        total, quads = load(sums, 0, 4), tirx.reinterpret("int32x4", load(q, 0, 16))
        for quad in range(4):
            each = tirx.reinterpret("int8x16", tirx.Shuffle([quads], [quad] * 4))
            total = dot(total, tirx.reinterpret("int8x16", load(codes, 16 * quad, 16)), each)
        yield total

    return meanings.dot(f"neon_{dot.__name__}", 4, 4, dot is not usdot, code)


def _weave(woven: Tensor, quads: Tensor) -> Iterator[Expr]:
    for start in range(0, 64, 16):
        for high in (0, 1):
            yield _zip("int32x4", load(quads, start, 16), load(quads, 64 + start, 16), high)


WEAVE = Instruction(
    "neon_weave",
    {"woven": ((16, 2, 4), "uint8"), "quads": ((2, 16, 4), "uint8")},
    meaning=lambda quads, row, quad, input: quads[quad, row, input],
    code=_weave,
    axes=("row", "quad", "input"),
)


@functools.cache
def multiply_matrices(streams: int, tokens: int, quads: int, groups: int = 0) -> Instruction:
    """Two tokens by one block. SMMLA multiplies them by two rows over 8 inputs, into a *square* of 2 by 2 sums.

    If the quads are several `groups`, it applies their sub-scales s. Its squares are not cleared between groups, as

        Σ g  s[g] · dot[g]  =  Σ g  (s[g] - s[g + 1]) · (dot[0] + ... + dot[g]),   where s is 0 past the last group.
    """
    octets, pairs = quads // 2, range(8)  # of rows

    def code(dot: Tensor, woven: Tensor, q: Tensor, *sub_scales: Tensor) -> Iterator[Expr | Statement]:
        def square(first: Expr, second: Expr, pair: int) -> Expr:
            return _zip("int64x2", first, second, pair % 2)

        def step(group: int, pair: int) -> Expr:
            own, *following = (load(sub_scales[0], 16 * each + pair // 2 * 4, 4) for each in range(group, groups))
            difference = own - following[0] if following else own
            return square(difference, difference, pair)

        sums = [square(load(dot, pair // 2 * 4, 4), load(dot, 16 + pair // 2 * 4, 4), pair) for pair in pairs]
        squares = [splat(0, "int32", 4)] * len(pairs) if groups else sums
        for octet in range(octets):
            first, second = (load(q, 8 * (token * octets + octet // 2 * 2), 16) for token in (0, 1))
            both = yield from named(_zip("int64x2", first, second, octet % 2))
            for pair in pairs:
                codes = tirx.reinterpret("int8x16", load(woven, 128 * octet + 16 * pair, 16))
                squares[pair] = yield from named(_intrinsic("int32x4", "smmla", squares[pair], both, codes))
            if groups and (octet + 1) * groups % octets == 0:
                for pair in pairs:
                    sums[pair] = yield from named(sums[pair] + squares[pair] * step(octet * groups // octets, pair))
        for token, pair in itertools.product((0, 1), pairs[::2]):
            yield _zip("int64x2", sums[pair], sums[pair + 1], token)

    def meaning(woven: Tensor, q: Tensor, *rest: Any) -> Expr:
        *sub_scales, token, _, row, quad, input = rest
        product = times(woven[quad // 2, row, quad % 2, input], q[token, quad, input], signed=True)
        return product * sub_scales[0][quad // (quads // groups), row] if groups else product

    operands = {"dot": ((2, 1, 16), "int32"), "woven": ((octets, 16, 2, 4), "uint8"), "q": ((2, quads, 4), "int8")}
    if groups:
        operands["sub_scales"] = (groups, 16), "int32"
    name, axes = f"neon_matrices{streams}x{quads}x{groups}", ("token", "group", "row", "quad", "input")
    flags = ("-misched-limit:uint=12",) * (streams > 2)  # or LLVM overlaps the streams, and spills
    return Instruction(name, operands, meaning, code, (quads, 4), axes=axes, llvm_flags=flags)


def _weigh_totals(sums: Tensor, totals: Tensor, sub_scales: Tensor) -> Iterator[Expr]:
    """Were their bytes in sight, LLVM would widen the sub-scales again for each token."""
    for row in (0, 8):
        total, factors = tirx.Broadcast(load(totals, 0, 1), 8), settled(load(sub_scales, row, 8))
        yield load(sums, row, 8) + total.astype("int32x8") * factors.astype("int32x8")


def _weigh_sums(scaled: Tensor, sums: Tensor, sub_scales: Tensor) -> Iterator[Expr]:
    """SMLAL. LLVM would first add up the parts of a group, which takes more operations."""
    for row, start in itertools.product((0, 8), (0, 4)):
        both = (tirx.Shuffle([load(each, row, 8)], list(range(start, start + 4))) for each in (sums, sub_scales))
        yield settled(load(scaled, row + start, 4) + _intrinsic("int32x4", "smull", *both))


WEIGH_SUMS = Instruction(
    "neon_weigh_sums",
    {"scaled": ((16,), "int32"), "sums": ((1, 16), "int16"), "sub_scales": ((16, 1), "int16")},
    sums=(1,),
    meaning=lambda sums, by, row, group: sums[group, row].astype("int32") * by[row, group].astype("int32"),
    code=_weigh_sums,
    axes=("row", "group"),
)
NEON = Machine(
    vector_bytes=16,
    registers=32,
    lookup=Lookup(
        narrow_planes,
        lookup,
        meanings.build_tables("neon_one_table", 4, _one_table),
        sum_bits=16,
        weigh_sums=WEIGH_SUMS,
        resized=portable.lookup_by_rows("neon", 16, _look_up_sized),
    ),
    dot=Dot(
        grouped_codes16,
        multiply_step(sdot_by_widening),
        meanings.look_up_codebook("neon_look_up_codebook", 4, _look_up_codebook),
        Arithmetic(signed=True, any_start=True, short_exponents=True),
        # A longer table would leave too few registers.
        long_lookup=LongLookup("neon_long_lookup", _look_up_long, lanes=16, most_entries=128),
        has_bit_fields=True,
    ),
)
NEON_TERNARY = replace(NEON, lookup=Lookup(ternary16, ternary_lookup, None, sum_bits=16, weigh_sums=WEIGH_SUMS))
DOTPROD = replace(NEON, dot=replace(NEON.dot, instruction=multiply_step(sdot)))
MIXED_SIGNS = replace(
    NEON, dot=replace(NEON.dot, instruction=multiply_step(usdot), arithmetic=Arithmetic(any_start=True))
)
I8MM = replace(
    DOTPROD,
    matrix=Matrix(multiply_matrices, fewest_tokens=8, most_tokens=2, weave=WEAVE, abreast=2, weighed=multiply_matrices),
    weigh_totals=meanings.weigh_totals("neon_weigh_totals", 16, 1, _weigh_totals),
)
