"""This machine as a device: it verifies candidates and then times them, in a process of their own."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from ..machines.target import features_here
from ..runtime import cpu
from ..runtime.library import Library
from ..runtime.pool import default_threads
from ..workloads.reference import Wrong
from . import programs
from .device import Device, Result
from .harness import ThisProcess
from .pinning import own_pin
from .process import Files
from .rig import Rig
from .worker import Worker


class LocalDevice(Device):
    def __init__(self) -> None:
        self.name, self.system = "this CPU", cpu.SYSTEM
        self.processor, self.features = cpu.processor(), features_here()
        self.cores, self.default_threads = cpu.usable_cores(), default_threads()
        self.cache_bytes, self._worker = cpu.last_cache_bytes(), Worker()

    def _ask_rig(self, timeout: float, method: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return self._worker.call(timeout, lambda ring: method(_rig(ring), *arguments), self._ring)
        except Wrong:
            self._worker.close()  # it may have written over the ring, and the next candidate would be blamed
            raise

    @contextlib.contextmanager
    def load(self, files: Files, label: str) -> Iterator[Library]:
        yield Library.in_memory(files, label)

    def close(self) -> None:
        self._worker.close()

    @functools.cached_property
    def _ring(self) -> bytes:
        return programs.ring(self.target("host"))


@functools.cache
def _rig(ring: bytes) -> Rig:
    """It runs in the worker, which keeps the rig."""
    process, cores = ThisProcess(ring), cpu.cores().order
    if pin := own_pin(lambda: process.pool):
        pin(cores)  # before any operand is made, so that its memory is on their node
    return Rig(process, Library.in_memory, pin, cores)
