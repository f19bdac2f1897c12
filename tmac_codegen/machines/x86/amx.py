"""AMX: eight tile registers of up to 16 rows of 64 bytes, and products of whole tiles.

TDPBSUD adds Σ k, j  a[m][4k + j] · b[k][4n + j] to the 32-bit c[m][n], with `a` signed and `b` unsigned.
So `a` is 16 tokens' activations, `b` is expanded codes just as they lie, and `c` is 16 tokens by 16 rows.
"""

import functools
import struct
from collections.abc import Iterator
from dataclasses import replace

from tvm import s_tir, tirx

from ...definitions.dot import times
from ...definitions.types import Expr, Index, Statement, Tensor
from ..instruction import Instruction, bytes_apart, load, splat
from ..machine import Matrix
from .avx512 import AVX512

ROWS, ROW_BYTES = 16, 64  # palette 1's limits
_SUMS, _ACTIVATIONS, _CODES = 0, 4, 6  # the first of the registers for each


def configuration(quads: int) -> bytes:
    """What LDTILECFG reads: the palette, then each register's bytes in a row, then its rows."""
    widths, heights = zip(*[(ROW_BYTES, ROWS)] * 4, *[(4 * quads, ROWS)] * 2, *[(ROW_BYTES, quads)] * 2, strict=True)
    return struct.pack("<B15x8H16x8B8x", 1, *widths, *heights)


def _call(name: str, *arguments: Index) -> Statement:
    """Integers name registers."""
    values = (tirx.const(value, "int8") if isinstance(value, int) else value for value in arguments)
    return tirx.Evaluate(tirx.call_llvm_intrin("void", f"llvm.x86.{name}", *values))


def _configured(quads: int, kernel: Statement) -> Statement:
    """Each call configures its own thread's tiles and releases them, so that switching threads stays cheap.

    It then restores the caller's configuration, if there was one: ggml, for one, loads its own only once a thread.
    """
    ours, callers = (tirx.decl_buffer([16], "uint32", name) for name in ("our_tiles", "callers_tiles"))
    words = [tirx.const(word, "uint32") for word in struct.unpack("<16I", configuration(quads))]
    body = tirx.stmt_seq(
        tirx.BufferStore(ours, tirx.Shuffle(words, list(range(16))), [tirx.Ramp(0, 1, 16)]),
        tirx.BufferStore(callers, splat(0, "uint32", 16), [tirx.Ramp(0, 1, 16)]),
        _call("sttilecfg", tirx.address_of(callers[0])),
        _call("ldtilecfg", tirx.address_of(ours[0])),
        kernel,
        _call("tilerelease"),
        _call("ldtilecfg", tirx.address_of(callers[0])),
    )
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "configured", body, alloc_buffers=[ours, callers]))


@functools.cache
def multiply_tiles(streams: int, tokens: int, quads: int) -> Instruction:
    """A whole group, of one or two blocks against 16 or 32 tokens."""
    depth = max(count for count in range(1, ROWS + 1) if quads % count == 0)  # quads in a tile
    starts, row_bytes = range(0, tokens, ROWS), tirx.const(ROW_BYTES, "int64")
    sums = {(stream, token): _SUMS + 2 * stream + token // ROWS for stream in range(streams) for token in starts}

    def code(dot: Tensor, codes: Tensor, q: Tensor, stored: Tensor) -> Iterator[Expr | Statement]:
        token_bytes, quad_bytes = bytes_apart(q[0, 0, 0], q[1, 0, 0]), bytes_apart(codes[0, 0, 0, 0], codes[0, 1, 0, 0])
        yield from (_call("tilezero", register) for register in sums.values())
        for quad in range(0, quads, depth):
            for stream in range(streams):
                yield _call("tileloadd64", _CODES + stream, tirx.address_of(codes[stream, quad, 0, 0]), quad_bytes)
            for token in starts:
                activations = _ACTIVATIONS + token // ROWS
                yield _call("tileloadd64", activations, tirx.address_of(q[token, quad, 0]), token_bytes)
                for stream in range(streams):
                    yield _call("tdpbsud", sums[stream, token], activations, _CODES + stream)
        for (stream, token), register in sums.items():
            yield _call("tilestored64", register, tirx.address_of(stored[stream, token, 0, 0]), row_bytes)
        yield from (load(dot, at, 16) + load(stored, at, 16) for at in range(0, streams * tokens * 16, 16))

    def meaning(codes: Tensor, q: Tensor, *indices: Expr) -> Expr:
        stream, token, _, row, quad, input = indices
        return times(codes[stream, quad, row, input], q[token, quad, input], signed=False)

    operands = {
        "dot": ((streams, tokens, 1, 16), "int32"),
        "codes": ((streams, quads, 16, 4), "uint8"),
        "q": ((tokens, quads, 4), "int8"),
    }
    name, around = f"amx_multiply_tiles{streams}x{tokens}x{quads}", functools.partial(_configured, depth)
    axes = "stream", "token", "group", "row", "quad", "input"
    return Instruction(name, operands, meaning, code, (quads, 4), scratch=True, around=around, axes=axes)


AMX = replace(AVX512, matrix=Matrix(multiply_tiles, fewest_tokens=ROWS, most_tokens=2 * ROWS))
