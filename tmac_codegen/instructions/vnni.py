"""VNNI's byte dot product: on 32-byte vectors with AVX-VNNI, and on 64-byte vectors with AVX-512."""

import functools
from collections.abc import Iterator

from tvm import tirx

from ..definitions.definition import Expr
from .instruction import Instruction, load


def vpdpbusd(sums: Expr, unsigned: Expr, signed: Expr) -> Expr:
    """Multiplies bytes, and adds each four neighbouring products to a 32-bit sum."""
    lanes = sums.ty.dtype.lanes
    name, signed = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", tirx.reinterpret(f"int8x{4 * lanes}", signed)
    return tirx.call_llvm_pure_intrin(f"int32x{lanes}", name, sums, unsigned, signed)


@functools.cache
def multiply_quad(lanes: int) -> Instruction:
    """Four inputs of 16 rows, on vectors of `lanes` sums."""

    def code(sums: Expr, codes: Expr, q: Expr) -> Iterator[Expr]:
        quad = tirx.Broadcast(tirx.reinterpret("int32", load(q, 0, 4)), lanes)
        for row in range(0, 16, lanes):
            yield vpdpbusd(load(sums, row, lanes), load(codes, 4 * row, 4 * lanes), quad)

    return Instruction(
        f"vnni_multiply_quad{lanes}",
        {"sums": ((16,), "int32"), "codes": ((16, 4), "uint8"), "q": ((4,), "int8")},
        sums=(4,),
        meaning=lambda codes, q, row, j: codes[row, j].astype("int32") * q[j].astype("int32"),
        code=code,
    )
