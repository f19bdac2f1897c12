"""Verifies libraries and times them in turn. It works alike in any process, and for every kind of kernel."""

import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from ..knobs import AnyProblem
from ..workloads.reference import Wrong
from .kinds import Operands, kind_of
from .pinning import Pin, while_pinned
from .process import Call, Files, Process
from .programs import PEAK
from .remote_library import Loaded
from .ring import Pass
from .rounds import in_order_of_runs, turns

# A phone slows as it warms. Ratios cancel that, but the best knobs for a hot phone aren't those for a cool one.
_TOO_HOT, _COOLING_SECONDS = 1.25, (2, 8, 20)


class Rig:
    """It keeps one problem's operands from trial to trial."""

    def __init__(
        self, process: Process, load: Callable[[Files], Loaded], pin: Pin | None, cores: Sequence[int]
    ) -> None:
        self._process, self._load, self._pin, self._cores = process, load, pin, cores
        self._made_for: tuple[AnyProblem, Files] | None = None
        self._operands: Operands | None = None
        self._passes: list[tuple[Loaded, Pass]] = []
        self._threads, self._pass_seconds = 1, 0.0

    def prepare(self, problem: AnyProblem, libraries: Sequence[Files], copies: int) -> float:
        """Loads the libraries, but runs only the first, which is trusted. Returns the seconds of a pass of it."""
        self._passes, loaded = [], [self._load(files) for files in libraries]
        if not self._operands or self._made_for != (problem, libraries[0]):
            self._operands, self._pass_seconds = None, 0.0  # frees the old ones first
            self._operands = kind_of(problem).operands(self._process, problem, loaded[0], copies)
            self._made_for, self._threads = (problem, libraries[0]), problem.threads
        self._passes = [(library, self._operands.pass_of(library)) for library in loaded]
        self._pass_seconds = self._pass_seconds or self._first_seconds(1)
        return self._pass_seconds

    def time(self, rounds: int, cool: bool) -> NDArray[np.float64]:
        """Verifies the prepared libraries, and returns (libraries, rounds) seconds for one call of each."""
        assert self._operands
        for library, run in self._passes:
            if not (verdict := self._operands.judge(run()).allowing(library.manifest)).passed:
                raise Wrong(f"NMSE {verdict.nmse:.1e}")
        if cool:
            self._cool()
        order = np.array(turns(len(self._passes), rounds))
        seconds = self._pinned([self._passes[index][1].call for index in order.flat])[:, 1].reshape(order.shape) / 1e9
        return in_order_of_runs(seconds, order) / self._operands.ring.copies

    def read_limit(self) -> float:
        assert self._operands
        ring = self._operands.ring
        nbytes, nanoseconds = self._pinned(ring.readers(self._threads) * 3).T
        return float(np.median((nbytes * ring.copies / nanoseconds).reshape(3, -1), axis=0).max())

    def peak(self, code: bytes) -> float:
        operations, nanoseconds = self._pinned([peak_call(self._process, code, self._threads)] * 9).T
        return float(np.median(operations / nanoseconds))

    def _cool(self) -> None:
        """Waits while the trusted library is much slower than it was. If waiting doesn't help, that is its speed."""
        for pause in (*_COOLING_SECONDS, 0):
            seconds = self._first_seconds(3)
            if seconds <= _TOO_HOT * self._pass_seconds:
                break
            time.sleep(pause)
        self._pass_seconds = min(self._pass_seconds, seconds) if pause else seconds

    def _first_seconds(self, passes: int) -> float:
        """The least of so many passes of the trusted library."""
        return float(self._pinned([self._passes[0][1].call] * passes)[:, 1].min() / 1e9)

    def _pinned(self, calls: Sequence[Call]) -> NDArray[np.int64]:
        if not self._pin:
            return self._process.calls(calls)
        return while_pinned(self._pin, self._cores[: self._threads], lambda: self._process.calls(calls))


def peak_call(process: Process, code: bytes, threads: int) -> Call:
    """Of `programs.peak`'s code. The call returns the operations that it did."""
    return process.function(code, PEAK), threads, process.pool_for(threads)
