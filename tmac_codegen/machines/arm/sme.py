"""SME and SME2 at a streaming length of 512 bits: outer products of bytes, summed in the array ZA.

ZA holds four tiles of 16 by 16 sums. SMOPA adds Σ input  a[token][input] · b[row][input], over one quad, to a tile.
So `b` is a quad of expanded codes just as it lies, and `a` is the same quad of 16 tokens.

NEON is illegal in streaming mode, so the whole kernel is compiled for that mode, in which LLVM gives each 64-byte
vector one register. `machine.h` enters the mode around each call, and nothing else ever runs SVE's instructions.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from tvm import tirx

from ...definitions.dot import times
from ...definitions.types import Expr, Index, Statement, Tensor
from .. import meanings
from ..instruction import Instruction, bytes_apart, load, named, settled, splat
from ..machine import Outer
from .neon import DOTPROD

SIDE, TILES, BYTES = 16, 4, 64
_STREAMING = (
    "-force-streaming:bool=true",
    f"-aarch64-sve-vector-bits-min:uint={8 * BYTES}",
    f"-aarch64-sve-vector-bits-max:uint={8 * BYTES}",
)
_REGISTERS = {"uint8": "uint8xvscalex16", "int8": "int8xvscalex16", "int32": "int32xvscalex4"}


def _pure(dtype: str, name: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype, f"llvm.{name}", *operands)


def _za(dtype: str, name: str, *operands: Index) -> Expr:
    """Integers name tiles and their slices."""
    values = (tirx.const(value, "int32") if isinstance(value, int) else value for value in operands)
    return tirx.call_llvm_intrin(dtype, f"llvm.aarch64.sme.{name}", *values)


def _do(name: str, *operands: Index) -> Statement:
    return tirx.Evaluate(_za("void", name, *operands))


def _lanes(dtype: str, count: int | None = None) -> Expr:
    """A predicate for all lanes, or for the first few."""
    mask = f"boolxvscale{_REGISTERS[dtype].rpartition('vscale')[2]}"
    if count is None:
        return _pure(mask, "aarch64.sve.ptrue", tirx.const(31, "int32"))
    return _pure(mask, "aarch64.sve.whilelo", tirx.const(0, "int64"), tirx.const(count, "int64"))


def _anything(dtype: str) -> Expr:
    """A register whose lanes don't matter, and so cost nothing to set. TVM has no word for LLVM's poison."""
    poison = _pure(dtype, "cttz", tirx.const(0, dtype), tirx.const(1, "bool"))
    return tirx.Broadcast(poison, tirx.vscale() * int(_REGISTERS[dtype].rpartition("x")[2]))


def _register(vector: Expr) -> Expr:
    """LLVM's instructions for SME take vectors of any length, where the schedules' have a fixed one."""
    dtype = str(vector.ty).partition("x")[0]
    return _pure(_REGISTERS[dtype], "vector.insert", _anything(dtype), vector, tirx.const(0, "int64"))


def _fixed(dtype: str, register: Expr) -> Expr:
    return _pure(dtype, "vector.extract", register, tirx.const(0, "int64"))


def _slice(number: Index, slices: int = SIDE) -> Expr:
    """A register picks a quarter of a tile's slices, and the instruction one of those.

    Given a constant, LLVM would set the register for each slice. So this counts with vscale, which is 4.
    """
    quarter = slices // 4
    return tirx.vscale() * (number // quarter * (quarter // 4)) + number % quarter


@functools.cache
def transpose(quads: int) -> Instruction:
    """Tokens go into a tile as its rows, and quads come out as its columns. Streaming mode has no gather."""

    def code(turned: Tensor, q: Tensor) -> Iterator[Expr | Statement]:
        start, apart = tirx.address_of(q[0, 0, 0]), bytes_apart(q[0, 0, 0], q[1, 0, 0])
        for token in range(SIDE):
            yield _do("ld1w.horiz", _lanes("int32", quads), start, 0, _slice(token))
            start = yield from named(tirx.call_intrin(start.ty, "tirx.handle_add_byte_offset", start, apart))
        for quad in range(quads):
            column = _za(_REGISTERS["int32"], "read.vert", _anything("int32"), _lanes("int32"), 0, _slice(quad))
            yield tirx.reinterpret(f"int8x{BYTES}", _fixed(f"int32x{SIDE}", column))

    def meaning(q: Tensor, quad: Expr, token: Expr, input: Expr) -> Expr:
        return q[token, quad, input]

    operands = {"turned": ((quads, SIDE, 4), "int8"), "q": ((SIDE, quads, 4), "int8")}
    return Instruction(f"sme_transpose{quads}", operands, meaning, code, axes=("quad", "token", "input"))


@functools.cache
def multiply(streams: int, tokens: int, quads: int) -> Instruction:
    """A whole group, with a tile for each 16 tokens of each stream. A tile's tokens must start from the same sums.

    The results stay in ZA, in the order of `dot`, for `read`.
    """
    tiles = list(enumerate(itertools.product(range(streams), range(0, tokens, SIDE))))

    def code(dot: Tensor, codes: Tensor, turned: Tensor) -> Iterator[Statement]:
        words, every = _lanes("int32"), _lanes("int8")
        yield _do("zero", 255)
        for tile, _ in tiles:
            yield _do("addha", tile, words, words, _register(load(dot, tile * SIDE * SIDE, SIDE)))
        for quad in range(quads):
            of_tokens, of_rows = {}, {}
            for token in range(0, tokens, SIDE):
                of_tokens[token] = yield from named(_register(load(turned, 4 * (quad * tokens + token), BYTES)))
            for stream in range(streams):
                values = tirx.reinterpret(f"int8x{BYTES}", load(codes, BYTES * (stream * quads + quad), BYTES))
                of_rows[stream] = yield from named(_register(values))
            for tile, (stream, token) in tiles:
                yield _do("smopa.wide", tile, every, every, of_tokens[token], of_rows[stream])

    def meaning(codes: Tensor, turned: Tensor, *indices: Expr) -> Expr:
        stream, token, _, row, quad, input = indices
        return times(codes[stream, quad, row, input], turned[quad, token, input], signed=True)

    operands = {
        "dot": ((streams, tokens, 1, SIDE), "int32"),
        "codes": ((streams, quads, SIDE, 4), "uint8"),
        "turned": ((quads, tokens, 4), "int8"),
    }
    name, axes = f"sme_multiply{streams}x{tokens}x{quads}", ("stream", "token", "group", "row", "quad", "input")
    return Instruction(name, operands, meaning, code, (quads, 4), axes=axes, llvm_flags=_STREAMING)


def _read(copy: Tensor, dot: Any) -> Iterator[Expr]:
    """Seen as one tile of bytes, ZA has the four tiles' rows in turn. So the tile need not be known beforehand."""
    vector = (dot.elem_offset // SIDE).astype("int32")
    place = vector % SIDE * TILES + vector // SIDE
    row = _za(_REGISTERS["int8"], "read.horiz", _anything("int8"), _lanes("int8"), 0, _slice(place, BYTES))
    yield tirx.reinterpret(f"int32x{SIDE}", _fixed(f"int8x{BYTES}", row))


READ = Instruction(
    "sme_read", {"copy": ((SIDE,), "int32"), "dot": ((SIDE,), "int32")}, lambda dot, row: dot[row], _read, axes=("row",)
)


def _clear(sums: Tensor) -> Iterator[Expr]:
    """In sight, the zeros would be stored as any memory is cleared: 16 bytes at a time."""
    yield settled(splat(0, "int32", SIDE))


CLEAR = Instruction(
    "sme_clear", {"sums": ((SIDE,), "int32")}, lambda row: tirx.const(0, "int32"), _clear, axes=("row",)
)


def _look_up_codebook(values: Tensor, indices: Tensor, codebook: Tensor) -> Iterator[Expr]:
    table, index = load(codebook, 0, 16), load(indices, 0, BYTES) & splat(15, "uint8", BYTES)
    found = _pure(_REGISTERS["uint8"], "aarch64.sve.tbl", _register(table), _register(index))
    yield load(values, 0, BYTES) + _fixed(f"uint8x{BYTES}", found)


_CODEBOOK = meanings.look_up_codebook("sme_look_up_codebook", SIDE, _look_up_codebook)
_OUTER = Outer(transpose, multiply, READ, CLEAR, side=SIDE, tiles=TILES)
_DOT = replace(DOTPROD.dot, look_up_codebook=_CODEBOOK, long_lookup=None)
SME = replace(DOTPROD, vector_bytes=BYTES, lookup=None, dot=_DOT, outer=_OUTER)

# SME2 moves four neighbouring registers at once. LLVM gives those as a struct, and TVM has no type for one, so each
# instruction is wrapped in a function that TVM inlines. They name their registers: with its intrinsics, LLVM loads
# sums into one set and stores them from another, which costs a copy of every vector.
_WRAPPERS = """
%one = type <vscale x 4 x i32>
%four = type { %one, %one, %one, %one }
%lanes = type target("aarch64.svcount")

define void @sme2_read(ptr %to, i32 %tile, i32 %slice) {
  %sums = call %four asm sideeffect "mov {z24.s-z27.s}, za$4h.s[${5:w}, 0:3]",
    "={z24},={z25},={z26},={z27},n,@3Ucj,~{za}"(i32 %tile, i32 %slice) willreturn memory(inaccessiblemem: readwrite)
  call void @sme2_unpack(ptr %to, %four %sums)
  ret void
}
define void @sme2_load(ptr %to, ptr %from) {
  %all = call %lanes @llvm.aarch64.sve.ptrue.c32()
  %sums = call %four asm "ld1w {z28.s-z31.s}, $4/z, $5", "={z28},={z29},={z30},={z31},@3Uph,*Q"
    (%lanes %all, ptr elementtype([64 x i32]) %from) willreturn memory(argmem: read)
  call void @sme2_unpack(ptr %to, %four %sums)
  ret void
}
define void @sme2_store(ptr %to, %one %a, %one %b, %one %c, %one %d) {
  %all = call %lanes @llvm.aarch64.sve.ptrue.c32()
  call void asm "st1w {z28.s-z31.s}, $1, $0", "=*Q,@3Uph,{z28},{z29},{z30},{z31}"
    (ptr elementtype([64 x i32]) %to, %lanes %all, %one %a, %one %b, %one %c, %one %d) willreturn memory(argmem: write)
  ret void
}
define void @sme2_unpack(ptr %to, %four %sums) {
"""
_WRAPPERS += "".join(
    f"""
  %register{n} = extractvalue %four %sums, {n}
  %vector{n} = call <16 x i32> @llvm.vector.extract(%one %register{n}, i64 0)
  %place{n} = getelementptr <16 x i32>, ptr %to, i64 {n}
  store <16 x i32> %vector{n}, ptr %place{n}"""
    for n in range(4)
)
_WRAPPERS += "\n  ret void\n}"


def _with_wrappers(kernel: Statement) -> Statement:
    return tirx.AttrStmt(0, "pragma_import_llvm", _WRAPPERS, kernel)


def _four_tokens(name: str, dtype: str, arguments: Callable[[Any], Iterable[Expr]], **extents: int) -> Instruction:
    """A copy of four tokens' sums, which lie side by side. `arguments` tells its wrapper where they come from."""
    extents = {"token": 4, **extents, "row": SIDE}

    def code(copy: Tensor, sums: Tensor) -> Iterator[Statement]:
        to = tirx.address_of(load(copy, 0, 1))
        yield tirx.Evaluate(tirx.call_extern("void", f"sme2_{name}", to, *arguments(sums)))

    def meaning(sums: Tensor, *indices: Expr) -> Expr:
        return sums[*indices]

    operands = dict.fromkeys(("copy", "sums"), (tuple(extents.values()), dtype))
    return Instruction(f"sme2_{name}_{dtype}", operands, meaning, code, around=_with_wrappers, axes=tuple(extents))


def _tile_and_slice(dot: Any) -> tuple[Expr, Expr]:
    """The tile is part of the instruction, so loops over tiles must be unrolled."""
    vector = (dot.elem_offset // SIDE).astype("int32")
    return vector // SIDE, _slice(vector % SIDE)


@functools.cache
def load_and_store(dtype: str) -> tuple[Instruction, Instruction]:
    def vectors(sums: Tensor) -> Iterator[Expr]:
        return (_register(tirx.reinterpret(f"int32x{SIDE}", load(sums, token * SIDE, SIDE))) for token in range(4))

    loading = _four_tokens("load", dtype, lambda sums: [tirx.address_of(sums[0, 0])])
    return loading, _four_tokens("store", dtype, vectors)


READ_FOUR = _four_tokens("read", "int32", _tile_and_slice, group=1)
SME2 = replace(SME, outer=replace(_OUTER, read_several=READ_FOUR, move_several=load_and_store))
