"""AVX-512. Lookup also needs VBMI and VNNI."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx

from ..definitions.definition import Expr, looked_up, nibble
from . import avx2
from .instruction import Instruction, load, splat
from .vnni import vpdpbusd


def vpshufb(table: Expr, index: Expr) -> Expr:
    """Looks up 64 indices in one 16-byte table."""
    copies = tirx.Shuffle([table] * 4, list(range(64)))
    return tirx.call_llvm_pure_intrin("uint8x64", "llvm.x86.avx512.pshuf.b.512", copies, index)


def vpermb(table: Expr, index: Expr) -> Expr:
    """Looks up 64 indices in one 64-byte table."""
    return tirx.call_llvm_pure_intrin("uint8x64", "llvm.x86.avx512.permvar.qi.512", table, index)


@functools.cache
def lookup(bits: int) -> Instruction:
    """One step, 32 inputs, of every plane of 16 rows. One permute looks in four tables."""

    def meaning(codes: Expr, tables: Expr, row: Expr, table: Expr, entry: Expr) -> Expr:
        value = tables[table, entry].astype("int32")
        indices = (nibble(codes[64 * plane + 4 * row + table % 4], table // 4 * 4) for plane in range(bits))
        terms = (looked_up(value, entry, index) * (1 << plane) for plane, index in enumerate(indices))
        return functools.reduce(operator.add, terms)

    def code(sums: Expr, codes: Expr, tables: Expr) -> Iterator[Expr]:
        total = load(sums, 0, 16)
        for plane in range(bits):
            words = tirx.reinterpret("int32x16", load(codes, 64 * plane, 64))
            for half in (0, 1):
                low = words >> splat(4 * half, "int32", 16) & splat(0x0F0F0F0F, "int32", 16)
                index = tirx.reinterpret("uint8x64", low | splat(0x30201000, "int32", 16))
                total = vpdpbusd(total, vpermb(load(tables, 64 * half, 64), index), splat(1 << plane, "int8", 64))
        yield total

    operands = {"sums": ((16,), "int32"), "codes": ((64 * bits,), "uint8"), "tables": ((8, 16), "uint8")}
    return Instruction(f"avx512_lookup{bits}", operands, meaning, code, (8, 16))


FOUR_TABLES = avx2.tables_by_packing(4, "llvm.x86.avx512.packssdw.512", "llvm.x86.avx512.packuswb.512")

LOOK_UP_CODEBOOK = replace(
    avx2.LOOK_UP_CODEBOOK,
    name="avx512_look_up_codebook",
    code=lambda values, indices, codebook: [
        load(values, 0, 64) + vpshufb(load(codebook, 0, 16), load(indices, 0, 64) & splat(15, "uint8", 64))
    ],
)
