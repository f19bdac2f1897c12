"""RISC-V's vectors, taken as 32 bytes long. Each instruction is told that length, so longer ones give the same answers.

LLVM finds the widening adds and multiply-adds in plain vector code. Only the lookup needs an intrinsic.
"""

import functools
import itertools
from collections.abc import Iterator

from tvm import tirx

from ...definitions.arithmetic import Arithmetic
from ...definitions.dot import times
from ...definitions.types import Expr, Statement, Tensor
from ...layouts.byte_planes import byte_planes
from ...layouts.codes16 import grouped_codes16
from ...runtime.layout import Layout
from .. import meanings, portable
from ..instruction import Instruction, as_words, load, named, settled, splat
from ..machine import Dot, Lookup, Machine


def vrgather(table: Expr, index: Expr) -> Expr:
    """Looks up 32 or 64 indices in one table. LLVM's intrinsic takes whole registers, of unknown length."""
    lanes = index.ty.dtype.lanes
    whole, start, length = f"uint8xvscalex{lanes // 4}", tirx.const(0, "int64"), tirx.const(lanes, "int64")
    zeros = tirx.Broadcast(tirx.const(0, "uint8"), lanes // 4 * tirx.vscale())
    # The leading zeros of 0 are undefined, and TVM has no other way to say that the rest of a register doesn't matter.
    anything = tirx.call_llvm_pure_intrin(whole, "llvm.ctlz", zeros, tirx.const(True))
    both = (tirx.call_llvm_pure_intrin(whole, "llvm.vector.insert", anything, x, start) for x in (table, index))
    found = tirx.call_llvm_pure_intrin(whole, "llvm.riscv.vrgather.vv", anything, *both, length)
    return tirx.call_llvm_pure_intrin(str(index.ty), "llvm.vector.extract", found, start)


@functools.cache
def lookup(layout: Layout, steps: int = 1, tokens: int = 1) -> Instruction:
    """One step of one token. Each lookup takes one more instruction to widen, weight and add its entries."""

    def code(sums: Tensor, tables: Tensor, codes: Tensor) -> Iterator[Expr]:
        total = load(sums, 0, 32)
        for (plane, weight), half in itertools.product(enumerate(layout.plane_weights), (0, 1)):
            both = load(codes, 32 * plane, 32)
            index = both >> splat(4, "uint8", 32) | splat(16, "uint8", 32) if half else both & splat(15, "uint8", 32)
            entries = vrgather(load(tables, 0, 32), index)
            # Were the weight in sight, LLVM would shift and add, and not multiply-add.
            factor = settled(splat(weight, "uint8", 32)) if weight != 1 else splat(1, "uint8", 32)
            total += entries.astype("uint16x32") * factor.astype("uint16x32")
        yield total

    return meanings.lookup("riscv_lookup", layout, code, sum_bits=16)


def _multiply(sums: Tensor, codes: Tensor, q: Tensor) -> Iterator[Expr]:
    quad = tirx.reinterpret("int8x64", as_words(load(q, 0, 4), 16))
    yield load(sums, 0, 64) + tirx.reinterpret("int8x64", load(codes, 0, 64)).astype("int16x64") * quad.astype(
        "int16x64"
    )


MULTIPLY = Instruction(
    "riscv_multiply",
    {"sums": ((16, 4), "int16"), "codes": ((16, 4), "uint8"), "q": ((4,), "int8")},
    sums=(1,),
    meaning=lambda codes, q, row, lane, _: times(codes[row, lane], q[lane], True, "int16"),
    code=_multiply,
    axes=("row", "pair", "input"),
)


def _add_neighbours(values: Expr, dtype: str) -> Expr:
    lanes = values.ty.dtype.lanes
    even, odd = (tirx.Shuffle([values], list(range(first, lanes, 2))).astype(dtype) for first in (0, 1))
    return even + odd


def _widen(wide: Tensor, sums: Tensor) -> Iterator[Expr | Statement]:
    pairs = yield from named(_add_neighbours(load(sums, 0, 64), "int32x32"))
    yield load(wide, 0, 16) + _add_neighbours(pairs, "int32x16")


WIDEN = Instruction(
    "riscv_widen",
    {"wide": ((16,), "int32"), "sums": ((16, 4), "int16")},
    sums=(4,),
    meaning=lambda sums, row, lane: sums[row, lane].astype("int32"),
    code=_widen,
    axes=("row", "pair"),
)


def _look_up_codebook(values: Tensor, indices: Tensor, codebook: Tensor) -> Iterator[Expr]:
    yield load(values, 0, 64) + vrgather(load(codebook, 0, 16), load(indices, 0, 64) & splat(15, "uint8", 64))


RISCV_V = Machine(
    vector_bytes=64,  # an instruction takes a pair of registers as readily as one
    registers=16,
    lookup=Lookup(byte_planes, lookup, portable.build_tables(size=4, inputs=8, lanes=32), sum_bits=16),
    dot=Dot(
        grouped_codes16,
        MULTIPLY,
        meanings.look_up_codebook("riscv_look_up_codebook", 16, _look_up_codebook),
        Arithmetic(sum_bits=16, products=1, signed=True),
        widen=WIDEN,
    ),
)
