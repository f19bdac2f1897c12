"""The arguments of attention's kernels, as tensors. Each call takes one tile: some rows against some keys of one head.

A *row* is one query head of one token. `library/c/attention.h` declares the kernels, and describes their memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from ...runtime.caches import Cache, Rows
from ..definition import Definition, View
from ..types import Expr, Tensor

_ANY_LENGTH = 1 << 40

Matrix = Callable[[Expr, Expr], Expr]


@dataclass(frozen=True)
class Tile:
    cache: Cache
    rows: int
    keys: int
    rows_last: bool  # whether rows lie side by side in memory, as they do in the lanes of a prompt's vectors


class Operands:
    """Tensors behind a pointer lie one after another, in the order in which they are made."""

    def __init__(self, tile: Tile) -> None:
        self.tile, self._views, self._ends = tile, list[View](), dict[str, int]()

    def given(self, pointer: str, name: str, shape: Sequence[int], dtype: str = "float32") -> Tensor:
        tensor: Tensor = te.placeholder(shape, dtype, name)
        self.store(pointer, tensor)
        return tensor

    def store(self, pointer: str, tensor: Tensor) -> None:
        start = self._ends.get(pointer, 0)
        self._views.append(View(tensor, pointer, start))
        self._ends[pointer] = start + int(np.prod(list(map(int, tensor.shape)))) * np.dtype(str(tensor.dtype)).itemsize

    def overwrite(self, old: Tensor, new: Tensor) -> None:
        place = next(view for view in self._views if view.tensor is old)
        self._views.append(View(new, place.pointer, place.offset))

    def by_row(self, pointer: str, name: str, count: int) -> tuple[Tensor, Matrix]:
        """A given tensor with `count` floats for each row, and a function of (row, index) that reads it."""
        tensor = self.given(pointer, name, self._ordered(self.tile.rows, count))
        return tensor, lambda row, index: tensor[*self._ordered(row, index)]

    def stage(self, name: str, axis: str, count: int, value: Matrix) -> tuple[Tensor, Matrix]:
        """Likewise, but computed."""
        shape, names = self._ordered(self.tile.rows, count), list(self._ordered("row", axis))
        tensor = te.compute(shape, lambda *i: value(*self._ordered(*i)), name, varargs_names=names)
        return tensor, lambda row, index: tensor[*self._ordered(row, index)]

    def _ordered(self, row: Any, other: Any) -> tuple[Any, Any]:
        return (other, row) if self.tile.rows_last else (row, other)

    def cached(self, name: str, rows: Rows) -> Tensor:
        """The stage `keys[key, channel]` or `values[key, channel]`: the tile's rows of the cache, as floats."""
        starts = self.given(f"{name}_starts", f"{name}_starts", (self.tile.keys,), "int64")

        def whole(dtype: str) -> Tensor:
            tensor: Tensor = te.placeholder((tirx.const(_ANY_LENGTH, "int64"),), dtype, f"{name}_{dtype}")
            self._views.append(View(tensor, name))
            return tensor

        if rows.type in ("F16", "BF16"):
            halves = whole("float16" if rows.type == "F16" else "uint16")

            def value(key: Expr, channel: Expr) -> Expr:
                half = halves[starts[key] + channel]
                return (half if rows.type == "F16" else _as_float(half.astype("uint32") << 16)).astype("float32")

            return te.compute((self.tile.keys, rows.size), value, name)

        halves, codes, blocks = whole("float16"), whole("int8" if rows.type == "Q8_0" else "uint8"), rows.size // 32
        block_halves = rows.nbytes // blocks // 2

        def scale(key: Expr, block: Expr) -> Expr:
            return halves[starts[key] + block * block_halves].astype("float32")

        def scaled(key: Expr, channel: Expr) -> Expr:
            first = 2 * starts[key] + 2 * (channel // 32 * block_halves + 1)
            if rows.type == "Q8_0":
                code = codes[first + channel % 32].astype("int32")
            else:  # a byte's low nibble is in the block's first half
                code = (
                    codes[first + channel % 16].astype("int32") >> (channel % 32 // 16 * 4).astype("int32") & 15
                ) - 8
            return code.astype("float32") * scales[key, channel // 32]

        scales = te.compute((self.tile.keys, blocks), scale, f"{name}_scales")
        return te.compute((self.tile.keys, rows.size), scaled, name)

    def definition(self, pointers: Sequence[str], scalars: Sequence[Expr] = ()) -> Definition:
        return Definition(pointers, scalars, self._views)


def _as_float(bits: Expr) -> Expr:
    return tirx.reinterpret("float32", bits)
