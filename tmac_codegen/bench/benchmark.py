"""`bench`: one interleaved run for each layer, in a process of its own."""

import functools
import importlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..devices import programs
from ..devices.harness import harness
from ..devices.pinning import confine
from ..devices.process import Files
from ..devices.rig import peak_call
from ..devices.ring import Ring, copies_for
from ..devices.rounds import time_in_turn
from ..devices.worker import Crashed, Worker
from ..exporting.jit import files_for
from ..knobs import Problem
from ..planning.registry import DEFAULTS, Wanted, lineup
from ..runtime import cpu
from ..runtime.errors import TmacError
from ..runtime.library import Library
from ..targets import find_target
from ..workloads import Workload
from ..workloads.reference import Sample
from . import llama_cpp
from .contender import Contender

OURS = "tmac"
PEERS = {"llama.cpp": ".llama_cpp", "ik_llama.cpp": ".ik_llama_cpp", "onnxruntime": ".onnx_runtime"}

# numpy puts our weights in huge pages. This has malloc do the same for the peers'.
_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_PEER_SPIN_SECONDS = 0.03  # GNU OpenMP's idle threads spin for about 13 ms


@dataclass(frozen=True)
class Timing:
    name: str
    seconds: float  # for one product, tables or activation quantisation included
    ratio: float  # its time over ours
    bytes: int  # of the weights as it stores them
    gb_per_second: float
    share_of_limit: float
    nmse: float
    gop_per_second: float
    share_of_peak: float | None


@dataclass(frozen=True)
class Comparison:
    problem: Problem
    read_limit: float  # GB/s
    ours: Timing
    variants: list[Timing]  # of the schedules and settings after the first
    peers: dict[str, Timing | None]  # each at its fastest; None where it can't run these weights
    peak: float | None  # Gop/s of the byte dot product, for a batch


@dataclass(frozen=True)
class Field:
    """Who is timed: by default, the kernels that `linear` would use."""

    target: str = "host"
    variants: Sequence[Wanted] = (DEFAULTS,)
    bundle: str | None = None
    peers: Sequence[str] = ()

    def built(self, workload: Workload) -> dict[str, Files]:
        if self.bundle is not None:
            return {}
        return {f"{OURS} {each}".strip(): files_for(workload, self.target, each) for each in self.variants}


def bench(problems: Sequence[tuple[Problem, str | None]], field: Field, rounds: int = 15) -> Iterator[Comparison]:
    """Each problem comes with the GGUF type to quantise its sample to, if one was named."""
    if unknown := [name for name in field.peers if name not in PEERS]:
        raise TmacError(f"{unknown[0]!r} is not a peer: choose from {', '.join(PEERS)}")
    if field.bundle is not None and ([*field.variants] != [DEFAULTS] or field.target != "host"):
        raise TmacError("a bundle has its own target, layouts, schedules and knobs: name either it or them")
    if not find_target(field.target).runs_here:
        raise TmacError(f"this CPU can't run {field.target} kernels, so it can't time them")
    if "llama.cpp" in field.peers:
        llama_cpp.require_baseline(find_target(field.target))
    for problem, _ in problems:
        if problem.threads > cpu.usable_cores():
            raise TmacError(f"this process has {cpu.usable_cores()} cores, so it can't time {problem.threads} threads")
        copies_for(problem.workload, problem.batch)
        for each in (each for each in field.variants if each.pins):
            lineup(find_target(field.target), problem.workload.format, each).require_pins_to_fit(problem)
    for problem, type_name in problems:
        built = field.built(problem.workload)  # here, so that the timed process holds no compiler
        with Worker(_ENVIRONMENT) as worker:
            try:
                yield worker.call(None, _compare, problem, type_name, field, built, rounds)
            except Crashed as error:
                advice = llama_cpp.crash_advice(problem.batch) if "llama.cpp" in field.peers else ""
                raise TmacError(f"the benchmark of {problem} died ({error}){advice}") from None


def versions(against: Sequence[str]) -> dict[str, str]:
    return {name: importlib.import_module(PEERS[name], __package__).version() for name in against}


def _compare(problem: Problem, type_name: str | None, field: Field, built: dict[str, Files], rounds: int) -> Comparison:
    workload, threads, target = problem.workload, problem.threads, find_target(field.target)
    confine(cpu.cores().order[:threads])  # every contender's threads inherit these cores
    libraries = {name: Library.in_memory(files) for name, files in built.items()}
    if field.bundle is not None:
        libraries = {OURS: Library(field.bundle)}
    layouts = [layout for library in libraries.values() for layout in library.layouts.values() if layout.symbols]
    sample = Sample(workload, format_name=type_name, top_code=min((each.top_code for each in layouts), default=255))
    x, copies = sample.activations(problem.batch), copies_for(workload, problem.batch)
    process, entrants = harness(target), []
    for name, library in libraries.items():
        ring = Ring(process, library.packed(sample.weights), copies)
        run = ring.multiplier(library, x, threads)
        entrants.append((OURS, Contender(name, run, copies, ring.nbytes, run)))
    for peer in field.peers:
        module = importlib.import_module(PEERS[peer], __package__)
        entrants += [(peer, contender) for contender in module.contenders(sample.weights, x, threads, copies)]
    # A long batch's ring fits in a cache, so it has readers of its own.
    long_ring = ring if problem.batch < 8 else Ring(process, ring.packed, copies_for(workload, 1))
    readers = [functools.partial(process.call, *call) for call in long_ring.readers(threads)]
    used = find_target(library.entries[ring.packed.layout.format]["target"])
    code = programs.peak(used) if problem.batch > 1 else None
    at_peak = [functools.partial(process.call, *peak_call(process, code, threads))] if code else []

    judge, errors = sample.judge(x), []
    for owner, contender in entrants:
        contender.run()
        errors.append(verdict := judge(contender.output()))
        if owner == OURS and not verdict.allowing(libraries[contender.name].manifest).passed:
            raise TmacError(
                f"the kernel of {contender.name} for {problem} is wrong (NMSE {verdict.nmse:.1e}), so it was not timed"
            )

    def settle(index: int) -> None:
        """Lets the last contender's threads go idle, with this core kept awake."""
        until = time.perf_counter() + (_PEER_SPIN_SECONDS if field.peers and threads > 1 else 0)
        while time.perf_counter() < until:
            pass

    passes = time_in_turn([*(contender.run for _, contender in entrants), *readers, *at_peak], rounds, settle)
    seconds = np.median(passes, axis=1).tolist()
    rates = [contender.nbytes * copies / s / 1e9 for (_, contender), s in zip(entrants, seconds, strict=False)]
    reading = (read() * long_ring.copies / s / 1e9 for read, s in zip(readers, seconds[len(entrants) :], strict=False))
    limit = max(*reading, *rates[: len(libraries)])
    peak = at_peak[0]() / seconds[-1] / 1e9 if at_peak else None

    timings: dict[str, list[Timing]] = {name: [] for name in (OURS, *field.peers)}
    for index, (owner, contender) in enumerate(entrants):
        ratio, rate = float(np.median(passes[index] / passes[0])), rates[index]
        figures = seconds[index] / copies, ratio, contender.nbytes, rate, rate / limit, errors[index].nmse
        speed = problem.operations * copies / seconds[index] / 1e9
        timings[owner].append(Timing(contender.name, *figures, speed, speed / peak if peak else None))
    peers = {name: min(timings[name], key=lambda timing: timing.seconds, default=None) for name in field.peers}
    return Comparison(problem, limit, timings[OURS][0], timings[OURS][1:], peers, peak)
