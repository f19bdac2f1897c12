"""AVX-512. Lookup also needs VBMI and VNNI."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import replace

from tvm import tirx

from ..definitions.definition import Expr, looked_up, nibble
from ..definitions.lookup import plane_weight
from . import avx2
from .instruction import Instruction, load, settled, splat
from .vnni import vpdpbusd


def vpshufb(table: Expr, index: Expr) -> Expr:
    """Looks up 64 indices in one 16-byte table."""
    copies = tirx.Shuffle([table] * 4, list(range(64)))
    return tirx.call_llvm_pure_intrin("uint8x64", "llvm.x86.avx512.pshuf.b.512", copies, index)


def vpermb(table: Expr, index: Expr) -> Expr:
    """Looks up 64 indices in one 64-byte table."""
    return tirx.call_llvm_pure_intrin("uint8x64", "llvm.x86.avx512.permvar.qi.512", table, index)


@functools.cache
def lookup(bits: int, scaled: bool = False) -> Instruction:
    """One step, 32 inputs, of every plane of 16 rows. One permute looks in four tables.

    If `scaled`, each half of the step has an integer scale for each row.
    """

    def meaning(codes: Expr, tables: Expr, *rest: Expr) -> Expr:
        *scales, row, table, entry = rest
        value, scale = tables[table, entry].astype("int32"), scales[0][row, table // 4] if scaled else None
        indices = (nibble(codes[64 * plane + 4 * row + table % 4], table // 4 * 4) for plane in range(bits))
        terms = (looked_up(value, entry, index) * plane_weight(plane, scale) for plane, index in enumerate(indices))
        return functools.reduce(operator.add, terms)

    def code(sums: Expr, codes: Expr, tables: Expr, *scales: Expr) -> Iterator[Expr]:
        total = load(sums, 0, 16)
        for half in (0, 1):
            weights = splat(1, "int8", 64)
            if scaled:
                low_bytes = [lane // 4 * 4 + 2 * half for lane in range(64)]
                weights = settled(tirx.Shuffle([tirx.reinterpret("int8x64", load(scales[0], 0, 32))], low_bytes))
            for plane in range(bits):
                words = tirx.reinterpret("int32x16", load(codes, 64 * plane, 64))
                nibbles = words >> splat(4 * half, "int32", 16) & splat(0x0F0F0F0F, "int32", 16)
                index = tirx.reinterpret("uint8x64", nibbles | splat(0x30201000, "int32", 16))
                total = vpdpbusd(total, vpermb(load(tables, 64 * half, 64), index), weights)
                weights = weights + weights
        yield total

    operands = {"sums": ((16,), "int32"), "codes": ((64 * bits,), "uint8"), "tables": ((8, 16), "uint8")}
    scales = {"scales": ((16, 2), "int16")} if scaled else {}
    return Instruction(f"avx512_lookup{bits}{'_scaled' * scaled}", operands | scales, meaning, code, (8, 16))


def _weigh_pair(sums: Expr, values: Expr, scales: Expr) -> Iterator[Expr]:
    pair = tirx.reinterpret("int16x32", tirx.Broadcast(tirx.reinterpret("int32", load(values, 0, 2)), 16))
    operands = load(sums, 0, 16), load(scales, 0, 32), pair
    yield tirx.call_llvm_pure_intrin("int32x16", "llvm.x86.avx512.vpdpwssd.512", *operands)


WEIGH_PAIR = Instruction(
    "avx512_weigh_pair",
    {"sums": ((16,), "int32"), "values": ((2,), "int16"), "scales": ((16, 2), "int16")},
    sums=(2,),
    meaning=lambda values, scales, row, g: values[g].astype("int32") * scales[row, g].astype("int32"),
    code=_weigh_pair,
)

FOUR_TABLES = avx2.tables_by_packing(4, "llvm.x86.avx512.packssdw.512", "llvm.x86.avx512.packuswb.512")

LOOK_UP_CODEBOOK = replace(
    avx2.LOOK_UP_CODEBOOK,
    name="avx512_look_up_codebook",
    code=lambda values, indices, codebook: [
        load(values, 0, 64) + vpshufb(load(codebook, 0, 16), load(indices, 0, 64) & splat(15, "uint8", 64))
    ],
)
