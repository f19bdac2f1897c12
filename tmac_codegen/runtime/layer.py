"""A layer: packed weights, ready to multiply."""

import ctypes
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import store
from .abi import CLayer, Code, address, aligned_bytes
from .errors import TmacError
from .files import PathLike
from .formats import Format
from .packed import Packed
from .pool import shared_pool, thread_count
from .weights import as_floats

_FLOAT32 = np.dtype(np.float32)
_LARGEST_KEPT_WORKSPACE = 64 << 20


class _Workspace(threading.local):
    """One for each calling thread, shared by all layers, so that it stays in cache."""

    kept: tuple[NDArray[np.uint8] | None, int, int] = None, 0, 0  # the memory, its address and its size


_workspace = _Workspace()


def workspace_of(needed: int) -> tuple[NDArray[np.uint8] | None, int, int]:
    """At least that many bytes for this thread: the memory, to hold while it is in use, its address and its size."""
    if needed <= _workspace.kept[2]:
        return _workspace.kept
    memory = aligned_bytes(needed)
    found = memory, memory.ctypes.data, needed
    if needed <= _LARGEST_KEPT_WORKSPACE:
        _workspace.kept = found
    return found


class Bound(NamedTuple):
    """A C layer with its weights, for some number of threads."""

    layer: CLayer
    address: int
    one_token: int  # bytes of workspace
    parallel: bool


def _start(array: NDArray[np.float32]) -> int:
    """Its address. `array.ctypes` takes a microsecond, and the quick way needs memory that can be written."""
    quick = array.size and array.flags.writeable
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data)) if quick else array.ctypes.data


class Layer:
    """Call it as `layer(x)`, from any number of threads. `Library.pack` and `Library.load` make one."""

    def __init__(self, code: Code, find: Callable[[int], CLayer], packed: Packed) -> None:
        self.packed, self.outputs, self.inputs = packed, packed.outputs, packed.inputs
        self.code, self._find = code, find
        self._bound: dict[int | None, Bound] = {}
        self.bound(1)

    @property
    def format(self) -> Format:
        return self.packed.layout.format

    def __repr__(self) -> str:
        return f"<Layer {self.format}:{self.outputs}x{self.inputs}>"

    def __call__(self, x: ArrayLike, threads: int | None = None) -> NDArray[np.float32]:
        """(..., inputs) numbers to (..., outputs) float32. By default it uses the process's fast cores."""
        if not (type(x) is np.ndarray and x.dtype is _FLOAT32 and x.flags.carray):
            x = as_floats("x", x)
        shape = x.shape
        if not shape or shape[-1] != self.inputs:
            raise TmacError(f"x has shape {shape}, but this layer takes (..., {self.inputs})")
        _, layer, one_token, parallel = self._bound.get(threads) or self.bound(threads)
        code, batch = self.code, x.size // self.inputs
        needed = one_token if batch == 1 else code.workspace_size(layer, batch)
        _memory, workspace, size = _workspace.kept
        if needed > size:
            _memory, workspace, size = workspace_of(needed)
        y = np.empty((*shape[:-1], self.outputs), _FLOAT32)
        pool = shared_pool(code) if parallel else None
        if error := code.matmul(layer, _start(x), batch, _start(y), workspace, size, pool):
            code.check(error, self)
        return y

    def with_weights(self, packed: Packed) -> "Layer":
        """The same kernels, on other weights of the same layout and shape."""
        return Layer(self.code, self._find, packed)

    def save(self, path: PathLike) -> None:
        """Writes the packed weights, for `Library.load`."""
        with store.writing(path, ["layer"], [self.packed.layout]) as writer:
            writer.add("layer", self.packed)

    def bound(self, threads: int | None) -> Bound:
        if threads in self._bound:
            return self._bound[threads]
        count = thread_count(threads)
        layer, packed, code = self._find(count), self.packed, self.code
        pointer = ctypes.addressof(layer)
        arrays = address(packed.data), packed.data.size, address(packed.bias), address(packed.order)
        code.check(code.bind(pointer, *arrays), self)
        # Of two threads that get here at once, both must go on with the entry that is kept.
        return self._bound.setdefault(threads, Bound(layer, pointer, code.workspace_size(pointer, 1), count > 1))
