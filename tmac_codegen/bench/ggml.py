"""A libggml in a process, here or on a device, and the few calls that make its tensors."""

import struct
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import SupportsIndex

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from ..devices import programs
from ..devices.harness import ThisProcess
from ..devices.process import Block, Process
from ..runtime.errors import TmacError
from ..targets import Target

TYPE_IDS = {kind.name: kind.value for kind in GGMLQuantizationType} | {"Q2_0": 42}

# A process calls with integers alone. These make the calls that take a structure or floats.
_ADAPTERS = b"""
#include <stdbool.h>
#include <stddef.h>
typedef void *any;
typedef struct { size_t size; any buffer; bool no_alloc; } params;
any init(any (*function)(params), size_t size, size_t no_alloc) { return function((params){size, NULL, no_alloc}); }
any attend(any (*function)(any, any, any, any, any, float, float, float), any context, any q, any k, any v, any mask,
           const float *scale) { return function(context, q, k, v, mask, *scale, 0, 0); }
void be_quiet(void) {}
"""


class Ggml:
    def __init__(self, process: Process, target: Target, find: Callable[[str], int]) -> None:
        """`find` gives a function's address, or 0. The process runs code that is built for `target`."""
        self.process, self.find, self._found = process, find, dict[str, int]()
        self._adapters = programs.shared_library({"adapters.c": _ADAPTERS}, target, "init", "attend", "be_quiet")

    def address(self, name: str) -> int:
        """Of a function, by its name after `ggml_`."""
        if not (address := self._found.get(name) or self.find(f"ggml_{name}")):
            raise TmacError(f"this ggml lacks ggml_{name}: it must be recent, and built with BUILD_SHARED_LIBS=ON")
        return self._found.setdefault(name, address)

    def __call__(self, name: str, *arguments: SupportsIndex | str) -> int:
        held = (self.process.holding(f"{each}\0".encode()) if isinstance(each, str) else each for each in arguments)
        return self.process.call(self.address(name), *held)

    def adapter(self, name: str) -> int:
        return self.process.function(self._adapters, name)

    def read(self, address: int, size: int) -> bytes:
        self.process.call(self.process.memcpy, copy := self.process.allocate(size), address, size)
        return bytes(copy.read())

    def pointers(self, address: int, stride: int = 1) -> list[int]:
        """Every so many, up to a null."""
        found: list[int] = []
        while pointer := struct.unpack("<q", self.read(address + 8 * stride * len(found), 8))[0]:
            found.append(pointer)
        return found

    def text(self, address: int) -> str:
        found = b""
        while (byte := self.read(address + len(found), 1)) != b"\0":  # its page may end with it
            found += byte
        return found.decode(errors="replace")


class Graph:
    """It owns its memory, and frees it when it is dropped. On a device, the process ends instead."""

    graph: int
    result: int  # the last node

    def __init__(self, ggml: Ggml, shape: tuple[int, int]) -> None:
        self.ggml, self._shape, self.owned = ggml, shape, ExitStack()
        if isinstance(ggml.process, ThisProcess):
            weakref.finalize(self, self.owned.close)

    def own(self, handle: int, free: int) -> int:
        if not handle:
            raise MemoryError("ggml ran out of memory")
        self.owned.callback(self.ggml.process.call, free, handle)
        return handle

    def context(self, size: int, with_data: bool) -> int:
        made = self.ggml.process.call(self.ggml.adapter("init"), self.ggml.address("init"), size, not with_data)
        return self.own(made, self.ggml.address("free"))

    def tensor(self, context: int, type_id: int, sizes: tuple[int, int, int], data: Block) -> int:
        """In a context that holds data."""
        made = self.ggml("new_tensor_3d", context, type_id, *sizes)
        self.ggml.process.call(self.ggml.process.memcpy, self.ggml("get_data", made), data, data.size)
        return made

    def output(self) -> NDArray[np.float32]:
        data = self.ggml.read(self.ggml("get_data", self.result), 4 * self._shape[0] * self._shape[1])
        return np.frombuffer(data, np.float32).reshape(self._shape)
