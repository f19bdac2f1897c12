"""An instruction: a few machine operations, and the scalar loop that they stand for."""

import operator
import struct
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import tvm
from tvm import s_tir, tirx

from ..definitions.types import Expr, PrimFunc, Statement, Tensor

Code: TypeAlias = Callable[..., Iterable[Expr | Statement]]


@dataclass(frozen=True)
class Instruction:
    """`operands` maps each name to its shape and type: the output first, and then the inputs.

    For each i below the output's shape, and each j below `sums`, the meaning is
    `output[i] += meaning(*inputs, *i, *j)`; `combine` stands in for the addition.
    With neither `sums` nor `combine`, it is `output[i] = meaning(*inputs, *i)`.
    `code(output, *inputs)` yields the whole new output as vectors, in order, among any statements.
    With `scratch`, it is also given a buffer like the output. `around` encloses any kernel that uses the instruction.
    `axes` names the loop that each i and j stands for, so that `Scheduler.tile` can cut a stage to fit.
    """

    name: str
    operands: Mapping[str, tuple[tuple[int, ...], str]]
    meaning: Callable[..., Expr]
    code: Code
    sums: tuple[int, ...] = ()
    combine: Callable[[Expr, Expr], Expr] | None = None
    scratch: bool = False
    around: Callable[[Statement], Statement] | None = None
    axes: tuple[str, ...] = ()
    llvm_flags: tuple[str, ...] = ()  # for any kernel that uses it

    @property
    def extents(self) -> dict[str, int]:
        """The turns that it takes of each named loop."""
        (shape, _), *_ = self.operands.values()
        return dict(zip(self.axes, (*shape, *self.sums), strict=True))

    @property
    def accumulates(self) -> bool:
        return bool(self.sums or self.combine)

    def scalar(self) -> PrimFunc:
        buffers = self._buffers()
        return self._function(buffers, self._loops(buffers)[0])

    def _loops(self, buffers: list[Tensor]) -> tuple[Statement, list[Tensor]]:
        """The meaning as a loop nest, and the operands in the order in which it reads them."""
        output, *inputs = buffers
        kinds = [(int(extent), tirx.IterVar.DataPar) for extent in output.shape]
        kinds += [(extent, tirx.IterVar.CommReduce) for extent in self.sums]
        indices = [tirx.Var("v", "int64") if extent > 1 else _index(0) for extent, _ in kinds]  # as TVM matches them
        axes = [
            tirx.IterVar(_range(extent), v, kind)
            for v, (extent, kind) in zip(indices, kinds, strict=True)
            if extent > 1
        ]
        loops = [tirx.Var("i", "int64") for _ in axes]
        index, value = indices[: len(output.shape)], self.meaning(*inputs, *indices)
        store = tirx.BufferStore(
            output, (self.combine or operator.add)(output[*index], value) if self.accumulates else value, index
        )
        block = s_tir.SBlock(axes, [], [], "update", store)
        reads, writes = s_tir.analysis.get_sblock_read_write_region(block, {buffer: buffer for buffer in buffers})
        body = s_tir.SBlockRealize(loops, True, s_tir.SBlock(axes, reads, writes, "update", store))
        for loop, axis in reversed(list(zip(loops, axes, strict=True))):
            body = tirx.For(loop, _index(0), axis.dom.extent, tirx.ForKind.SERIAL, body)
        return body, [region.source for region in reads]

    def vector(self) -> PrimFunc:
        output, *_ = buffers = self._buffers()
        scratch = [tirx.decl_buffer(output.shape, output.dtype, "scratch")] * self.scratch
        statements, start = [], 0
        yielded: Iterable[Any] = self.code(*buffers, *scratch)
        for value in yielded:
            if isinstance(value, tirx.Stmt):
                statements.append(value)
            else:
                statements.append(store(output, start, value))
                start += value.ty.dtype.lanes
        body = tirx.stmt_seq(*statements)
        if scratch:
            body = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "scratch", body, alloc_buffers=scratch))
        return self._function(buffers, body)

    @cached_property
    def registered(self) -> str:
        """The name by which TVM knows it."""
        s_tir.TensorIntrin.register(self.name, self.scalar(), self.vector(), override=True)
        return self.name

    @cached_property
    def emulation(self) -> str:
        """Likewise, with its meaning in place of its code."""
        s_tir.TensorIntrin.register(f"{self.name}_meaning", self.scalar(), self.scalar(), override=True)
        return f"{self.name}_meaning"

    def __getstate__(self) -> dict[str, Any]:
        """Another process has yet to register it."""
        return {name: value for name, value in vars(self).items() if name not in ("registered", "emulation")}

    def _buffers(self) -> list[Tensor]:
        return [
            tirx.decl_buffer([_index(extent) for extent in shape], dtype, name, offset_factor=1, data_alignment=1)
            for name, (shape, dtype) in self.operands.items()
        ]

    def _function(self, buffers: list[Tensor], body: Statement) -> PrimFunc:
        root = s_tir.SBlock([], list(map(_whole, self._loops(buffers)[1])), [_whole(buffers[0])], "root", body)
        return tirx.PrimFunc(buffers, s_tir.SBlockRealize([], True, root)).with_attr("s_tir", True)


def load(buffer: Tensor, start: int, lanes: int) -> Expr:
    """A vector from a dense operand, counting elements from its start."""
    return buffer[*_lanes(buffer, start, lanes)]


def store(buffer: Tensor, start: int, vector: Expr) -> Statement:
    return tirx.BufferStore(buffer, vector, _lanes(buffer, start, vector.ty.dtype.lanes))


def bytes_apart(first: Expr, second: Expr) -> Expr:
    """Of two elements. An operand is part of a larger array, so its own shape doesn't say."""
    start, end = (tirx.reinterpret("uint64", tirx.address_of(element)) for element in (first, second))
    return (end - start).astype("int64")


def repeated(vector: Expr, lanes: int) -> Expr:
    """Copies of a short vector, one after another."""
    return tirx.Shuffle([vector] * (lanes // vector.ty.dtype.lanes), list(range(lanes)))


def named(value: Expr) -> Generator[Statement, None, Expr]:
    """`name = yield from named(value)`, in an instruction's code, computes a value once for several uses."""
    name = tirx.Var("value", value.ty)
    yield tirx.Bind(name, value)
    return name


def splat(value: int, dtype: str, lanes: int) -> Expr:
    return tirx.Broadcast(tirx.const(value, dtype), lanes)


def constant_bytes(values: Sequence[int], start: int, lanes: int) -> Expr:
    """A vector of some of a table's bytes. Past its end they are 0."""
    part = bytes(values[start : start + lanes]).ljust(lanes, b"\0")
    words = [tirx.const(word, "uint32") for word in struct.unpack(f"<{lanes // 4}I", part)]
    return tirx.reinterpret(f"uint8x{lanes}", tirx.Shuffle(words, list(range(len(words)))))


def as_words(vector: Expr, lanes: int) -> Expr:
    """Four bytes, repeated in each of `lanes` 32-bit lanes."""
    return tirx.Broadcast(tirx.reinterpret("int32", vector), lanes)


def settled(vector: Expr) -> Expr:
    """Emits nothing, but stops LLVM from rearranging across it. It would regroup a long chain of adds, and spill."""
    floats = f"float32x{vector.ty.dtype.bits * vector.ty.dtype.lanes // 32}"
    fenced = tirx.call_llvm_pure_intrin(floats, "llvm.arithmetic.fence", tirx.reinterpret(floats, vector))
    return tirx.reinterpret(str(vector.ty), fenced)


def _lanes(buffer: Tensor, start: int, lanes: int) -> list[Expr]:
    index: list[Expr] = []
    for extent in reversed(buffer.shape):
        start, within = divmod(start, int(extent))
        index.insert(0, _index(within))
    return index if lanes == 1 else [*index[:-1], tirx.Ramp(index[-1], _index(1), lanes)]


def _index(value: int) -> Expr:
    return tirx.const(value, "int64")


def _whole(buffer: Tensor) -> object:
    return tirx.BufferRegion(buffer, [_range(int(extent)) for extent in buffer.shape])


def _range(extent: int) -> object:
    return tvm.ir.Range(_index(0), _index(extent))
