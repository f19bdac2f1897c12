"""Where a benchmark runs: in a process on this machine, or in a runner on a device."""

import contextlib
import functools
import importlib
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..devices import programs
from ..devices.harness import harness
from ..devices.links import Pipe
from ..devices.pinning import confine
from ..devices.process import Call, Files, Process
from ..devices.remote import RemoteDevice
from ..devices.remote_library import Loaded, RemoteLibrary
from ..devices.rounds import in_order_of_runs, time_in_turn, turns
from ..devices.runner import Runner
from ..devices.shells import said
from ..llama_cpp.places import BENCH, OnDevice
from ..runtime import cpu
from ..runtime.errors import TmacError
from ..runtime.library import Library
from ..targets import Target
from . import llama_cpp
from .ggml import Ggml

LLAMA_CPP = "llama.cpp"
_MODULES = {"ik_llama.cpp": ".ik_llama_cpp", "onnxruntime": ".onnx_runtime"}
PEERS = LLAMA_CPP, *_MODULES
_PEER_SPIN_SECONDS = 0.03  # GNU OpenMP's idle threads spin for about 13 ms
VARIABLES = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # our weights are in huge pages, and so then are the peers'
    "KMP_BLOCKTIME": "13",  # or LLVM's OpenMP spins for 200 ms
    "OPENBLAS_NUM_THREADS": "1",
}

Runs = Sequence[tuple[Callable[[], object], Call | None]]  # each as Python runs it, and as one C call if it is one


@dataclass(frozen=True)
class Venue:
    process: Process
    load: Callable[[Files], Loaded]
    peers: dict[str, Any]  # each has `contenders`, and some have `attending`
    cache_bytes: int | None
    time: Callable[[Runs, int], NDArray[np.float64]]  # in so many rounds, as `time_in_turn` does


def here(target: Target, threads: int, peers: Sequence[str], named: str | None) -> Venue:
    """This process, for good. `named` is llama.cpp's folder."""
    confine(cpu.cores().order[:threads])  # every contender's threads inherit these cores

    def settle(index: int) -> None:
        until = time.perf_counter() + _pause(peers, threads)
        while time.perf_counter() < until:
            pass

    def timed(runs: Runs, rounds: int) -> NDArray[np.float64]:
        return time_in_turn([run for run, _ in runs], rounds, settle)

    found = {
        name: llama_cpp.installed(named) if name == LLAMA_CPP else importlib.import_module(_MODULES[name], __package__)
        for name in peers
    }
    return Venue(harness(target), Library.in_memory, found, None, timed)


class Visits:
    """Each is a fresh runner on a device. With llama.cpp as a peer, that is a guest in the device's llama-bench."""

    def __init__(self, device: RemoteDevice, peers: Sequence[str], named: str | None) -> None:
        if others := [name for name in peers if name != LLAMA_CPP]:
            raise TmacError(f"{others[0]} can be timed only on this computer: on a device, the peer is {LLAMA_CPP}")
        self._device, self._peers, self._connect = device, peers, None
        if peers:
            place = OnDevice(device.name, device.bundle_system)
            self._folder, arch = place.programs(named), place.shell.arch
            with tempfile.TemporaryDirectory() as scratch:
                (guest := Path(scratch, "librunner.so")).write_bytes(programs.guest_runner(arch, device.bundle_system))
                path = place.shell.send("runner", {guest.name: guest}) / guest.name
            host = self._folder / BENCH
            # A static program ignores the guest, and --help then ends it.
            script = place.command(host, [host, "--help"], VARIABLES | {"LD_PRELOAD": str(path)})
            started = place.shell.run(script)  # with no input, the guest ends at once
            if started.returncode or started.stdout:
                cause = said(started.stderr)
                raise TmacError(f"{host} can't lend its ggml: {cause or 'it must be built with BUILD_SHARED_LIBS=ON'}")
            self._connect = functools.partial(Pipe, [*place.shell.command, script], arch)

    @contextlib.contextmanager
    def visit(self, threads: int) -> Iterator[Venue]:
        with self._device.confined(threads, self._connect) as runner:
            peers = {
                name: llama_cpp.LlamaCpp(Ggml(runner, self._device.target("host"), runner.symbol), str(self._folder))
                for name in self._peers
            }
            timed = functools.partial(_time_there, runner, _pause(self._peers, threads))
            yield Venue(runner, functools.partial(RemoteLibrary, runner), peers, self._device.cache_bytes, timed)


def _time_there(runner: Runner, pause: float, runs: Runs, rounds: int) -> NDArray[np.float64]:
    """By the device's own clock. A round is one request, so its cores don't fall idle between runs."""
    settle, order, seconds = (runner.spin, int(pause * 1e9)), np.array(turns(len(runs), rounds)), []
    calls = [call for _, call in runs if call]
    for turn in order:
        seconds.append(runner.calls([call for index in turn for call in (settle, calls[index])])[1::2, 1] / 1e9)
    return in_order_of_runs(np.array(seconds), order)


def _pause(peers: Sequence[str], threads: int) -> float:
    """Before each run, for the last contender's threads to go idle. The core is kept awake."""
    return _PEER_SPIN_SECONDS if peers and threads > 1 else 0
