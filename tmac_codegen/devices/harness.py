"""This process, with the C code that times kernels in it."""

import ctypes
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..runtime.abi import Code, address_of, aligned_bytes, load_library
from ..runtime.pool import shared_pool
from ..targets import Target
from . import programs
from .process import Call, Process


def harness(target: Target) -> "ThisProcess":
    return ThisProcess(programs.ring(target))


class ThisProcess(Process):
    def __init__(self, ring: bytes) -> None:
        self.run_calls, self.read_ring = self.function(ring, "run_calls"), self.function(ring, "read_ring")
        self.memcpy, self._code = address_of(ctypes.memmove), Code(ring, "tmac")

    @property
    def pool(self) -> int:  # type: ignore[override]
        return shared_pool(self._code)

    def allocate(self, size: int) -> "_Array":
        return _Array(size)

    def calls(self, calls: Sequence[Call]) -> NDArray[np.int64]:
        results = []
        for address, *arguments in (map(int, call) for call in calls):
            function = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(arguments))(address)
            start = time.perf_counter_ns()
            results.append((function(*arguments), time.perf_counter_ns() - start))
        return np.array(results, np.int64)

    def function(self, binary: bytes, name: str) -> int:
        return address_of(load_library(binary)[name])


class _Array:
    def __init__(self, size: int) -> None:
        self.size, self._bytes = size, aligned_bytes(size)

    def __index__(self) -> int:
        return self._bytes.ctypes.data

    def write(self, data: bytes) -> "_Array":
        self._bytes.data[: len(data)] = data
        return self

    def read(self) -> memoryview:
        return self._bytes.data
