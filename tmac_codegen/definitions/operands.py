"""The arguments of every accumulate kernel, as tensors.

    void accumulate(const void *weights, const void *workspace, float *y, const void *constants,
                    int64_t blocks, int64_t records, int64_t tiles, int64_t token_lines, int64_t y_stride, float zero,
                    int64_t first, int64_t all_records)

The weights are `streams` streams of `blocks` blocks, one after another. The batch is `tiles` tiles of `tokens`,
whose workspaces lie `token_lines` cache lines apart. The last two arguments are for a kernel that takes only some of a
block's records in a call: see `resuming.py`.
"""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tvm import te, tirx

from ..runtime.layout import LEVELS, Field, Layout, Piece
from .definition import Definition, View, axis, size
from .types import Expr, Index, Tensor
from .workspace import Workspace


class At(NamedTuple):
    """One span of one block of weights, against one token. Every stage of a kernel starts with these axes."""

    tile: Index
    block: Index
    record: Index
    span: Index
    stream: Index
    token: Index

    @property
    def weights(self) -> tuple[Index, ...]:
        """The axes of a stage that depends on the weights alone."""
        return self.block, self.record, self.span, self.stream


def operand_name(layout: Layout, piece: Piece) -> str:
    """The name of the tensor through which a kernel reads a piece: `codes`, `codes1` and so on."""
    return f"{piece.field}{layout.pieces_of(piece.field).index(piece) or ''}"


class Operands:
    def __init__(
        self, layout: Layout, workspace: Workspace, streams: int, tokens: int, short_exponents: bool = False
    ) -> None:
        self._short_exponents = short_exponents
        self.layout, self._workspace, self.streams, self.tokens = layout, workspace, streams, tokens
        self.blocks, self.records, self.tiles = map(size, ("blocks", "records", "tiles"))
        self.token_lines, self.y_stride = size("token_lines"), size("y_stride")
        self.zero = te.var("zero", "float32")
        self._views: dict[str, View] = {}
        self._constants = b""

    def stage(self, name: str, shape: tuple[int, ...], value: Callable[..., Expr]) -> Tensor:
        """A tensor with `shape` values, `value(at, ...)`, at each place."""
        places = self.tiles, self.blocks, self.records, self.layout.spans, self.streams, self.tokens
        names = [*At._fields, *value.__code__.co_varnames[1 : 1 + len(shape)]]
        return te.compute((*places, *shape), lambda *i: value(At(*i[:6]), *i[6:]), name, varargs_names=names)

    def weights_stage(self, name: str, shape: tuple[int, ...], value: Callable[..., Expr]) -> Tensor:
        """Like `stage`, but shared by all tokens."""
        places = self.blocks, self.records, self.layout.spans, self.streams
        names = [*At._fields[1:5], *value.__code__.co_varnames[1 : 1 + len(shape)]]
        return te.compute(
            (*places, *shape), lambda *i: value(At(0, i[0], i[1], i[2], i[3], 0), *i[4:]), name, varargs_names=names
        )

    def constant(self, name: str, values: NDArray[Any]) -> Tensor:
        """An array that comes with the kernel."""
        tensor = te.placeholder(values.shape, values.dtype.name, name)
        self._views[name] = View(tensor, "constants", len(self._constants))
        self._constants += values.tobytes().ljust(-(-values.nbytes // 16) * 16, b"\0")
        return tensor

    def items(self, part: str) -> int:
        """How many values of a part the precompute leaves for each span. It is 0 if there is no such part."""
        return math.prod(self._workspace.parts[part][0]) if part in self._workspace.parts else 0

    def workspace(self, part: str, at: At, *index: Index) -> Expr:
        """A value that the precompute left."""
        if part not in self._views:
            shape, dtype = self._workspace.parts[part]
            tensor = te.placeholder((self.tiles, self.records, self.layout.spans, self.tokens, *shape), dtype, part)
            view, line = self._workspace.view(tensor, self.layout.spans, 1), 64 // np.dtype(dtype).itemsize
            token = self.token_lines * line
            strides = [token * self.tokens, *view.strides, token]
            self._views[part] = replace(view, strides=strides, axes=("tile", "record", "span", "token"))
        return tirx.convert(self._views[part].tensor[at.tile, at.record, at.span, at.token, *index])

    def words(self, piece: Piece, dtype: str, at: At, word: Index, step: Index = 0) -> Expr:
        """A word of a piece of the weights."""
        layout, depth = self.layout, LEVELS.index(piece.per)
        name = operand_name(layout, piece)
        if name not in self._views:
            width = int(dtype.lstrip("uintfloa")) // 8
            counts = (self.streams, self.blocks, *(self.records, layout.spans, layout.steps)[:depth])
            tensor = te.placeholder((*counts, piece.nbytes // width), dtype, name)
            inner = [nbytes // width for nbytes in (layout.record_bytes, layout.span_bytes, layout.own_bytes("step"))]
            block = self.records * inner[0] + layout.own_bytes("block") // width
            strides: list[Index] = [self.blocks * block, block, *inner[:depth]]
            self._views[name] = View(tensor, "weights", layout.offset(piece), strides, ("stream", *LEVELS[: depth + 1]))
        return self._views[name].tensor[at.stream, at.block, *(at.record, at.span, step)[:depth], word]

    def integer(self, field: Field, dtype: str, at: At, row: Index, item: Index = 0, step: Index = 0) -> Expr:
        """A small unsigned integer, put together from its pieces, which are read in words of `dtype`."""
        parts = []
        for piece in self.layout.pieces_of(field):
            # Neighbouring bytes are widened as they are loaded, which is quicker than shifting them out of words.
            row_bits, read_as = piece.stride("row"), dtype
            if row_bits in (8, 16):
                read_as = f"uint{row_bits}" if dtype == "uint32" else "uint8"
            word, shift = piece.locate(int(read_as.removeprefix("uint")), row, item)
            mask, first = (tirx.const(value, dtype) for value in ((1 << piece.extent("bit")) - 1, piece.first_bit))
            value = self.words(piece, read_as, at, word, step).astype(dtype)
            parts.append((value >> tirx.convert(shift).astype(dtype) & mask) << first)
        return functools.reduce(operator.or_, parts).astype(dtype.removeprefix("u"))

    def real(self, field: Field, at: At, row: Index) -> Expr:
        """A scale, zero point or offset, as float32."""
        format = self.layout.format
        if field == "zeros" and format.zeros == "constant":
            return self.zero
        if field == "zeros" and format.zeros == "integer":
            return self.integer(field, "uint32", at, row).astype("float32")
        (piece,) = self.layout.pieces_of(field)
        word, _ = piece.locate(format.real_bits, row)
        if format.real == "e8m0":  # the first is right for normal numbers, and the second for the two subnormal ones
            dtype, low = ("int16", 16) if self._short_exponents else ("int32", 0)  # the bits that come later, as zeros
            byte = self.words(piece, "uint8", at, word).astype(dtype)
            normal, tiny = (byte << tirx.const(place - low, dtype) for place in (23, 21))
            bits = tirx.max(normal - tirx.const(1 << 23 - low, dtype), tiny + tirx.const(1 << 21 - low, dtype))
            return tirx.reinterpret("float32", bits.astype("uint16").astype("uint32") << low if low else bits)
        if format.real == "e4m3":  # as a float16, it is 256 times too small
            half = tirx.reinterpret(
                "float16", self.words(piece, "uint8", at, word).astype("uint16") << tirx.const(7, "uint16")
            )
            (factors,) = self.layout.pieces_of("factors")
            return half.astype("float32") * (self.words(factors, "float32", at, row) * 256)
        if format.real == "bfloat16":
            return tirx.reinterpret("float32", self.words(piece, "uint16", at, word).astype("uint32") << 16)
        return self.words(piece, format.real, at, word).astype("float32")

    def sum_over_spans(self, term: Callable[[At, Expr], Expr]) -> Definition:
        """The whole kernel: y = Σ span  unit · term(at, row)."""
        record, span = axis(self.records, "record"), axis(self.layout.spans, "span")

        def output(tile: Expr, token: Expr, stream: Expr, block: Expr, row: Expr) -> Expr:
            at = At(tile, block, record, span, stream, token)
            return te.sum(term(at, row) * self.workspace("unit", at), [record, span])

        y = te.compute((self.tiles, self.tokens, self.streams, self.blocks, self.layout.rows), output, "y")
        strides = [self.y_stride * self.tokens, self.y_stride]
        views = [*self._views.values(), View(y, "y", 0, strides, ("tile", "token", "stream", "block", "row"))]
        scalars = [self.blocks, self.records, self.tiles, self.token_lines, self.y_stride, self.zero]
        scalars += map(size, ("first", "all_records"))
        return Definition(("weights", "workspace", "y", "constants"), scalars, views, self._constants)
