"""A process, here or on a device, whose memory we can fill and whose C functions we can call and time."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

Files: TypeAlias = Mapping[str, bytes]  # a bundle's manifest and shared library, by name
Call: TypeAlias = Sequence[SupportsIndex]  # a function's address, then up to nine integers or pointers
_CALL_BYTES = 80


class Block(Protocol):
    """Aligned memory in a process, freed when this is dropped. As an integer, it is its address."""

    size: int

    def __index__(self) -> int: ...

    def write(self, data: bytes) -> "Block": ...

    def read(self) -> bytes | memoryview: ...


class Process(ABC):
    pool: int  # the address of its `tmac_pool`
    run_calls: int  # the addresses of ring.c's functions, and of libc's
    read_ring: int
    memcpy: int

    @abstractmethod
    def allocate(self, size: int) -> Block: ...

    @abstractmethod
    def calls(self, calls: Sequence[Call]) -> NDArray[np.int64]:
        """Makes them in order. Returns (calls, 2): each one's result, and its nanoseconds."""

    @abstractmethod
    def function(self, binary: bytes, name: str) -> int:
        """The address of a function in a shared library, which stays loaded."""

    def call(self, *call: SupportsIndex) -> int:
        return int(self.calls([call])[0, 0])

    def holding(self, data: bytes | NDArray[Any]) -> Block:
        data = data if isinstance(data, bytes) else data.tobytes()
        return self.allocate(len(data)).write(data)

    def pool_for(self, threads: int) -> int:
        return self.pool if threads > 1 else 0


def words(*values: SupportsIndex) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


def call_table(calls: Sequence[Call]) -> bytes:
    """As ring.c and runner.c read it."""
    return b"".join(words(*call).ljust(_CALL_BYTES, b"\0") for call in calls)
