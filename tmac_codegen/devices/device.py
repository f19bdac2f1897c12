"""What tuning and checking ask of a machine, whether it is this one or another."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..knobs import AnyProblem
from ..runtime import cpu
from ..runtime.cpu import Processor
from ..runtime.errors import TmacError
from ..targets import Target, best_target, find_target
from . import programs
from .kinds import kind_of
from .process import Files
from .remote_library import Loaded
from .rig import Rig

Result = TypeVar("Result")
SET_UP_SECONDS, _LEAST_TIMEOUT = 600, 5


class Device(ABC):
    name: str  # as a message would put it
    system: str  # that the code which it is given must be built for
    bundle_system: str = cpu.SYSTEM  # that a bundle for its own programs is exported for
    processor: Processor
    features: frozenset[str]  # those of the processor's that code may use
    cores: int
    default_threads: int
    cache_bytes: int | None = None  # of its last caches
    may_overheat = False
    spare = 0  # how many more devices its address could have reached

    def time(self, problem: AnyProblem, libraries: Sequence[Files], rounds: int) -> NDArray[np.float64]:
        """Verifies each library, then times them in turn. Returns (libraries, rounds) seconds for one call.

        The first library must be known to work. After Wrong, Crashed or TimeoutError, the device can still be used.
        """
        one_pass = self._ask_rig(SET_UP_SECONDS, Rig.prepare, problem, libraries, self.copies(problem))
        timeout = _LEAST_TIMEOUT + 20 * one_pass * len(libraries) * (rounds + 1)
        return self._ask_rig(timeout, Rig.time, rounds, self.may_overheat)

    def copies(self, problem: AnyProblem) -> int:
        """Of its operands, in the ring that it is timed on. It refuses a problem that is too large."""
        return kind_of(problem).copies(problem, self.cache_bytes)

    def read_limit(self) -> float:
        """GB/s, over the weights that were last timed."""
        return self._ask_rig(SET_UP_SECONDS, Rig.read_limit)

    def peak(self, target: Target) -> float | None:
        """Gop/s of the target's byte dot product, on as many threads as were last timed."""
        code = programs.peak(target)
        return self._ask_rig(SET_UP_SECONDS, Rig.peak, code) if code else None

    @abstractmethod
    def _ask_rig(self, timeout: float, method: Callable[..., Result], *arguments: Any) -> Result:
        """Calls a method of the device's `Rig`. After a kernel has failed, the rig must be a new one."""

    @abstractmethod
    def load(self, files: Files, label: str) -> AbstractContextManager[Loaded]:
        """A bundle, ready to multiply on the device. Errors call it `label`."""

    @abstractmethod
    def close(self) -> None: ...

    def target(self, name: str) -> Target:
        """The target of this name, for this device's system. `host` is the best that the device runs."""
        found = best_target(self.features, self.processor) if name == "host" else find_target(name)
        if missing := found.features - self.features:
            raise TmacError(
                f"{self.name} lacks {', '.join(sorted(missing))}, so it can't run {found.name} kernels: "
                "name a device that can, with --device"
            )
        return replace(found, system=self.system)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
