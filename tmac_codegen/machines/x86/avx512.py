"""AVX-512 with VNNI. Lookup, and long tables, also need VBMI."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvm import tirx

from ...definitions.rounding import run_start
from ...definitions.types import Expr, Statement, Tensor
from ...layouts.fields import SLAB
from ...layouts.planes16 import planes16
from ...layouts.sized_planes import sized_planes
from ...runtime.layout import Layout
from .. import meanings, portable
from ..instruction import Instruction, as_words, constant_bytes, load, named, repeated, settled, splat
from ..machine import Dot, LongLookup, Lookup, Machine
from .avx2 import AVX2, CODES, multiply_quad, multiply_shorts, tables_by_packing, vpdpbusd, vpdpwssd


def vpshufb(table: Expr, index: Expr) -> Expr:
    """Looks up 64 indices in one 16-byte table."""
    copies = tirx.Shuffle([table] * 4, list(range(64)))
    return tirx.call_llvm_pure_intrin("uint8x64", "llvm.x86.avx512.pshuf.b.512", copies, index)


def vpermb(table: Expr, index: Expr) -> Expr:
    """Looks up 64 indices in one 64-byte table."""
    return tirx.call_llvm_pure_intrin("uint8x64", "llvm.x86.avx512.permvar.qi.512", table, index)


def vpermi2b(first: Expr, second: Expr, index: Expr) -> Expr:
    """Looks up 64 indices in two 64-byte tables, one after the other."""
    return tirx.call_llvm_pure_intrin("uint8x64", "llvm.x86.avx512.vpermi2var.qi.512", first, index, second)


@functools.cache
def lookup(layout: Layout, steps: int = 1, tokens: int = 1) -> Instruction:
    """One step of one token. A permute looks in four tables, and a dot product weights and adds their entries.

    The weight is a signed byte: the plane's power of two, times the group's sub-scale if there is one.
    """

    def code(sums: Tensor, tables: Tensor, codes: Tensor, sub_scales: Tensor | None = None) -> Iterator[Expr]:
        total = load(sums, 0, 16)
        for half in (0, 1):
            weights = splat(1, "int8", 64)
            if sub_scales is not None:
                low_bytes = [lane // 4 * 4 + 2 * half for lane in range(64)]
                weights = settled(tirx.Shuffle([tirx.reinterpret("int8x64", load(sub_scales, 0, 32))], low_bytes))
            for plane in range(layout.format.bits):
                words = tirx.reinterpret("int32x16", load(codes, 64 * plane, 64))
                nibbles = words >> splat(4 * half, "int32", 16) & splat(0x0F0F0F0F, "int32", 16)
                index = tirx.reinterpret("uint8x64", nibbles | splat(0x30201000, "int32", 16))
                total = vpdpbusd(total, vpermb(load(tables, 64 * half, 64), index), weights)
                weights = weights + weights
        yield total

    return meanings.lookup("avx512_lookup", layout, code, sum_bits=32, weighs=layout.groups > 1)


def _look_up_four(tables: Tensor, start: int, entries: int, index: Expr) -> Expr:
    """Each row's four bytes look in four neighbouring tables. One permute takes up to 128 entries."""
    if entries == 64:
        first, second = (
            vpermi2b(load(tables, at, 64), load(tables, at + 64, 64), index) for at in (start, start + 128)
        )
        return tirx.Shuffle([first, second], [lane + lane % 4 // 2 * 64 for lane in range(64)])
    if entries == 32:
        return vpermi2b(load(tables, start, 64), load(tables, start + 64, 64), index)
    return vpermb(repeated(load(tables, start, 4 * entries), 64), index)


@functools.cache
def sized_lookup(layout: Layout, steps: int = 1, tokens: int = 1) -> Instruction:
    """As `lookup`, with the same table of each of a step's four slabs in a permute."""
    size, entries = layout.table_size, 1 << layout.table_size
    starts = splat(0x40004000 if entries == 64 else 0x03020100 * entries, "int32", 16)  # of each byte's table

    def code(sums: Tensor, tables: Tensor, codes: Tensor) -> Iterator[Expr | Statement]:
        total = load(sums, 0, 16)
        for table, plane in itertools.product(range(-(-SLAB // size)), range(layout.format.bits)):
            byte, shift = divmod(run_start(size, table), 8)
            words = tirx.reinterpret("int32x16", load(codes, 256 * plane + 64 * byte, 64)) >> splat(shift, "int32", 16)
            if shift + size > 8:  # one instruction takes each bit from one vector or the other
                rest = tirx.reinterpret("int32x16", load(codes, 256 * plane + 64 * byte + 64, 64))
                own = settled(splat(0x01010101 * (255 >> shift), "int32", 16))
                words = settled(words & own | rest << splat(8 - shift, "int32", 16) & ~own)
            index = tirx.reinterpret("uint8x64", words & splat(0x01010101 * (entries - 1), "int32", 16) | starts)
            found = _look_up_four(tables, table * 4 * entries, entries, (yield from named(index)))
            total = yield from named(vpdpbusd(total, found, splat(1 << plane, "int8", 64)))
        yield total

    return meanings.lookup(f"avx512_lookup_of{size}", layout, code, sum_bits=32)


@functools.cache
def resized(size: int) -> Lookup:
    layout = functools.partial(sized_planes, size=size, rows=16, slabs=4, sum_bits=32)
    return Lookup(layout, sized_lookup, portable.build_tables(size, 4 * SLAB, 64), sum_bits=32)


def _weigh_totals(sums: Tensor, totals: Tensor, sub_scales: Tensor) -> Iterator[Expr]:
    yield vpdpwssd(load(sums, 0, 16), load(sub_scales, 0, 32), as_words(load(totals, 0, 2), 16))


def _look_up_codebook(values: Tensor, indices: Tensor, codebook: Tensor) -> Iterator[Expr]:
    yield load(values, 0, 64) + vpshufb(load(codebook, 0, 16), load(indices, 0, 64) & splat(15, "uint8", 64))


def _permute_codebook(values: Tensor, indices: Tensor, codebook: Tensor) -> Iterator[Expr]:
    """With four copies of the codebook, an index needs no mask."""
    copies = tirx.Shuffle([load(codebook, 0, 16)] * 4, list(range(64)))
    yield load(values, 0, 64) + vpermb(copies, load(indices, 0, 64))


def _look_up_long(table: Sequence[int], low: Expr, high: Expr, start: int = 0, size: int = 0) -> Expr:
    """VPERMI2B looks in 128 entries. Each further bit of the index chooses between two such lookups."""
    size = size or max(128, 1 << (len(table) - 1).bit_length())
    if size == 128:
        return vpermi2b(constant_bytes(table, start, 64), constant_bytes(table, start + 64, 64), low)
    half = size // 2
    bit = low & splat(half, "uint8", 64) if half == 128 else high & splat(half >> 8, "uint8", 64)
    lower, upper = (_look_up_long(table, low, high, at, half) for at in (start, start + half))
    return tirx.Select(tirx.NE(bit, splat(0, "uint8", 64)), upper, lower)


AVX512_VNNI = Machine(
    vector_bytes=64,
    registers=32,
    lookup=None,
    dot=Dot(
        CODES,
        multiply_quad(16),
        meanings.look_up_codebook("avx512_look_up_codebook", 16, _look_up_codebook),
        multiply_shorts=multiply_shorts(16),
        long_lookup=AVX2.dot.long_lookup,
        has_bit_fields=True,
    ),
    weigh_totals=meanings.weigh_totals("avx512_weigh_totals", 16, 2, _weigh_totals),
)
AVX512 = replace(
    AVX512_VNNI,
    lookup=Lookup(
        planes16,
        lookup,
        tables_by_packing(4, "llvm.x86.avx512.packssdw.512", "llvm.x86.avx512.packuswb.512"),
        sum_bits=32,
        weighs=True,
        resized=resized,
    ),
    dot=replace(
        AVX512_VNNI.dot,
        look_up_codebook=meanings.look_up_codebook("avx512_permute_codebook", 16, _permute_codebook),
        long_lookup=LongLookup("avx512_long_lookup", _look_up_long, lanes=64, most_entries=1024),
    ),
)
