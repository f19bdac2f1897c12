"""A bundle that is loaded into a runner."""

import contextlib
import json
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..runtime import store
from ..runtime.abi import CFile, CLayer, CSource, CStored
from ..runtime.attention import Call, CAttention
from ..runtime.caches import Cache
from ..runtime.errors import TmacError
from ..runtime.formats import Format
from ..runtime.layout import Layout
from ..runtime.library import Library
from ..runtime.manifest import NAME, shared_name
from ..runtime.packed import Packed
from ..runtime.weights import QuantizedWeights, as_floats
from .process import Block, Files, words
from .runner import RemoteBlock, Runner

LAYER_BYTES = len(bytes(CLayer()))


@dataclass(frozen=True)
class RemotePacked:
    layout: Layout
    outputs: int
    inputs: int
    data: Block
    bias: Block | int
    order: Block | int


class RemoteLibrary:
    """As much of the runtime's `Library` as checking and tuning need."""

    def __init__(self, runner: Runner, files: Files) -> None:
        self.runner, self.manifest = runner, json.loads(files[NAME])
        self._code, self._symbols = runner.load(files[shared_name(self.manifest)])
        self.entries: dict[Format, dict[str, Any]] = {}
        layer = runner.allocate(LAYER_BYTES)
        for entry in self.manifest["entries"]:
            error = self.call("find", runner.holding(f"{entry['format']}\0".encode()), 1, 1, 1, layer) & 0xFF
            if not error and self.runner.text(self.call("target", layer)) == entry["target"]:
                self.entries[Layout.from_json(entry["layout"]).format] = entry
        self.caches: dict[Cache, dict[str, Any]] = {}
        for entry in self.manifest.get("attention", []):
            with contextlib.suppress(TmacError):
                (target,) = struct.unpack_from("<q", self.find_attention(cache := Cache.from_json(entry["cache"])))
                if runner.text(target) == entry["target"]:
                    self.caches[cache] = entry
        if not (self.entries or self.caches):
            raise TmacError(f"the device lacks the instructions of {' and '.join(self.manifest['targets'])}")
        self.layouts = {format: Layout.from_json(entry["layout"]) for format, entry in self.entries.items()}

    def function(self, name: str) -> int:
        return self._symbols[f"{self.manifest['name']}_{name}"]

    def call(self, name: str, *arguments: Block | int) -> int:
        return self.runner.call(self.function(name), *arguments)

    def check(self, name: str, *arguments: Block | int) -> None:
        if error := self.call(name, *arguments) & 0xFF:
            raise TmacError(self.runner.text(self.call("error_text", error)))

    def find(self, format: Format, shape: tuple[int, int], tuned_as: tuple[int, int], threads: int) -> RemoteBlock:
        layer = self.runner.allocate(LAYER_BYTES)
        self.check("find", self.runner.holding(f"{format}\0".encode()), *tuned_as, threads, layer)
        return layer.write(words(*shape))

    def packed(self, weights: QuantizedWeights, bias: ArrayLike | None = None) -> RemotePacked:
        arrays = {name: self._sent(getattr(weights, name)) for name, *_ in CSource._fields_ if name != "zero"}
        source = CSource(zero=0 if arrays["zeros"] else weights.zeros, **{name: int(a) for name, a in arrays.items()})
        layer = self.find(weights.format, weights.shape, weights.shape, 1)
        data = self.runner.allocate(self.call("packed_size", layer))
        self.check("pack", layer, self.runner.holding(bytes(source)), data, data.size)
        bias = None if bias is None else as_floats("bias", bias)
        return RemotePacked(self.layouts[weights.format], *weights.shape, data, *map(self._sent, (bias, weights.order)))

    def layer(
        self, weights: RemotePacked | Packed, tuned_as: tuple[int, int] | None = None, matrix_threads: int | None = None
    ) -> Callable[..., NDArray[np.float32]]:
        packed = self._uploaded(weights) if isinstance(weights, Packed) else weights
        runner, shape = self.runner, (packed.outputs, packed.inputs)

        def multiply(x: ArrayLike, threads: int = 1) -> NDArray[np.float32]:
            x = as_floats("x", x)
            batch, layer = x.size // packed.inputs, self.find(packed.layout.format, shape, tuned_as or shape, threads)
            self.check("bind", layer, packed.data, packed.data.size, packed.bias, packed.order)
            if matrix_threads is not None:
                self.check("set_matrix_threads", layer, matrix_threads)
            y = runner.allocate(4 * batch * packed.outputs)
            room = runner.allocate(self.call("workspace_size", layer, batch))
            self.check("matmul", layer, runner.holding(x), batch, y, room, room.size, runner.pool)
            return np.frombuffer(y.read(), np.float32).reshape(*x.shape[:-1], packed.outputs)

        return multiply

    def pack(self, weights: QuantizedWeights, bias: ArrayLike | None = None) -> Callable[..., NDArray[np.float32]]:
        return self.layer(self.packed(weights, bias))

    def find_attention(self, cache: Cache) -> bytes:
        found = self.runner.holding(bytes(CAttention()))
        keys, values = (
            (self.runner.holding(f"{rows.type}\0".encode()), rows.size) for rows in (cache.keys, cache.values)
        )
        self.check("find_attention", *keys, *values, found)
        return bytes(found.read())

    def attend(self, call: Call, threads: int = 1) -> NDArray[np.float32]:
        runner, call = self.runner, call.dense()
        places = {name: runner.holding(array) for name, array in call.arrays.items()}
        places["y"] = runner.allocate(4 * int(np.prod(call.shape)))
        operands = (
            runner.holding(self.find_attention(call.cache)),
            runner.holding(bytes(call.described(places))),
            threads,
        )
        room = runner.allocate(self.call("attention_workspace_size", *operands))
        self.check("attend", *operands, room, room.size, runner.pool)
        return np.frombuffer(places["y"].read(), np.float32).reshape(call.shape)

    def _uploaded(self, packed: Packed) -> RemotePacked:
        layout = self.layouts[packed.layout.format]
        data = self.runner.holding(packed.data) if packed.layout == layout else self._repacked(packed)
        return RemotePacked(layout, packed.outputs, packed.inputs, data, *map(self._sent, (packed.bias, packed.order)))

    def _repacked(self, packed: Packed) -> Block:
        """By the bundle's own code, from a file, as a program on the device would have to."""
        if f"{self.manifest['name']}_load" not in self._symbols:
            raise TmacError(
                "the weights are packed for another of the bundle's targets than the device's, "
                "and its C library is too old to repack them: export the bundle again"
            )
        format, shape = packed.layout.format, (packed.outputs, packed.inputs)
        data, layer = self.runner.holding(store.encode({"layer": packed})), self.find(format, shape, shape, 1)
        file, stored = (self.runner.holding(bytes(kind())) for kind in (CFile, CStored))
        self.check("file_open", data, data.size, file)
        self.check("file_next", file, 0, stored)
        room = self.runner.allocate(self.call("load_size", layer, stored))
        self.check("load", layer, stored, room, room.size, self.runner.pool)
        return room

    def _sent(self, values: object) -> Block | int:
        return self.runner.holding(values) if isinstance(values, np.ndarray) else 0


Loaded: TypeAlias = Library | RemoteLibrary
