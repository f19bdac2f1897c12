"""Rings: more copies of an operand than the last cache holds. A pass calls a kernel on each, reading from memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime import cpu
from ..runtime.abi import ALIGNMENT
from ..runtime.errors import TmacError
from ..runtime.packed import Packed
from ..workloads import Workload
from .process import Block, Call, Process, call_table
from .remote_library import LAYER_BYTES, Loaded, RemotePacked

_MOST_COPIES = 4096  # so operands under 64 KB are timed from a cache
# Ways to read memory: the streams, and the bytes ahead that each prefetches.
_READERS = (1, 0), (1, 8192), (2, 1024), (2, 4096), (4, 0), (4, 512), (4, 2048), (8, 0), (8, 1024)


def copies_beyond_cache(nbytes: int, batch: int, cache_bytes: int | None) -> int:
    """`cache_bytes` defaults to this machine's. A long batch is bound by arithmetic, so it gets fewer copies."""
    cache_bytes = cpu.last_cache_bytes() if cache_bytes is None else cache_bytes
    total = min(max(256 << 20, 3 * cache_bytes), 1 << 30) // max(1, batch // 4)
    return min(-(-total // nbytes), _MOST_COPIES)


def copies_for(workload: Workload, batch: int, cache_bytes: int | None = None) -> int:
    if workload.outputs * workload.inputs > 1 << 32 or batch * (workload.outputs + workload.inputs) > 1 << 28:
        raise TmacError(
            f"{workload.label} at batch {batch} is too large to time: the limits are 2**32 weights, 2**28 activations"
        )
    return copies_beyond_cache(workload.nbytes, batch, cache_bytes)


class Copies:
    def __init__(self, process: Process, data: Block | NDArray[Any], copies: int) -> None:
        data = process.holding(data) if isinstance(data, np.ndarray) else data
        self.process, self.copies, self.nbytes = process, copies, data.size
        stride = -(-data.size // ALIGNMENT) * ALIGNMENT
        self._memory = process.allocate(copies * stride)
        self.starts = range(int(self._memory), int(self._memory) + self._memory.size, stride)
        process.calls([(process.memcpy, start, data, data.size) for start in self.starts])

    def readers(self, threads: int) -> list[Call]:
        """Calls that only read every copy, and return the bytes that they read of each."""
        read = self.process.read_ring, self._memory, self.copies, self.starts.step
        return [(*read, streams, ahead, threads, self.process.pool_for(threads)) for streams, ahead in _READERS]


class Pass:
    """C calls that run with no Python between them. Each returns an error or 0, and writes floats to `output`."""

    def __init__(self, process: Process, calls: Sequence[Call], output: Block, width: int, *needed: object) -> None:
        """It keeps alive the blocks among the arguments, and whatever else is `needed`."""
        self._process, self._output, self._width, self._kept = process, output, width, (calls, needed)
        self.call: Call = process.run_calls, process.holding(call_table(calls)), len(calls)

    def __call__(self) -> NDArray[np.float32]:
        """The output, in rows of `width`."""
        if error := self._process.call(*self.call):
            raise TmacError(f"the library refused a call, with error {error} of tmac.h")
        return np.frombuffer(self._output.read(), np.float32).reshape(-1, self._width)


class Ring(Copies):
    """Of a layer's packed weights."""

    def __init__(self, process: Process, packed: Packed | RemotePacked, copies: int) -> None:
        super().__init__(process, packed.data, copies)
        self.packed = packed

    def multiplier(self, library: Loaded, x: NDArray[np.float32], threads: int) -> Pass:
        """One pass of the library's `tmac_matmul` over the ring."""
        process, shape = self.process, (self.packed.outputs, self.packed.inputs)
        layers = process.holding(bytes(library.find(self.packed.layout.format, shape, shape, threads)) * self.copies)
        each = range(int(layers), int(layers) + layers.size, LAYER_BYTES)
        bind, matmul = library.function("bind"), library.function("matmul")
        process.calls([(bind, *pair, self.nbytes, 0, 0) for pair in zip(each, self.starts, strict=True)])
        y = process.holding(np.full((len(x), shape[0]), np.nan, np.float32))
        workspace = process.allocate(process.call(library.function("workspace_size"), layers, len(x)))
        arguments = process.holding(x), len(x), y, workspace, workspace.size, process.pool_for(threads)
        return Pass(process, [(matmul, layer, *arguments) for layer in each], y, shape[0], self, library, layers)
