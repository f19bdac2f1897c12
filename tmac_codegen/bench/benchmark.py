"""`bench`: one interleaved run for each layer, in a process of its own."""

import functools
import importlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..devices import attention, programs
from ..devices.harness import harness
from ..devices.kinds import kind_of
from ..devices.pinning import confine
from ..devices.process import Files, Process
from ..devices.rig import peak_call
from ..devices.ring import Copies, Ring, copies_for
from ..devices.rounds import time_in_turn
from ..devices.worker import Crashed, Worker
from ..exporting.jit import files_for
from ..knobs import AnyProblem, AttentionProblem, Problem
from ..planning.registry import DEFAULTS, Wanted, lineup
from ..runtime import cpu
from ..runtime.errors import TmacError
from ..runtime.library import Library
from ..targets import find_target
from ..workloads import Workload
from ..workloads.attention import Attention
from ..workloads.reference import Sample, Verdict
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
    problem: AnyProblem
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

    def built(self, workload: Workload | Attention) -> dict[str, Files]:
        if self.bundle is not None:
            return {}
        return {f"{OURS} {each}".strip(): files_for(workload, self.target, each) for each in self.variants}


def bench(problems: Sequence[tuple[AnyProblem, str | None]], field: Field, rounds: int = 15) -> Iterator[Comparison]:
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
        kind_of(problem).copies(problem, None)  # which refuses one that is too large
        for each in field.variants:
            if each.pins and isinstance(problem, Problem):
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


class _Entrants(NamedTuple):
    contenders: list[tuple[str, Contender]]  # each with its owner
    judge: Callable[[NDArray[np.float32]], Verdict]
    ring: Copies  # beyond the last cache, for the read limit
    target: str  # of our last library's kernels


def _products(
    problem: Problem,
    type_name: str | None,
    libraries: dict[str, Library],
    peers: dict[str, ModuleType],
    process: Process,
) -> _Entrants:
    workload, threads, found = problem.workload, problem.threads, []
    layouts = [layout for library in libraries.values() for layout in library.layouts.values() if layout.symbols]
    sample = Sample(workload, format_name=type_name, top_code=min((each.top_code for each in layouts), default=255))
    x, copies = sample.activations(problem.batch), copies_for(workload, problem.batch)
    for name, library in libraries.items():
        ring = Ring(process, library.packed(sample.weights), copies)
        run = ring.multiplier(library, x, threads)
        found.append((OURS, Contender(name, run, copies, ring.nbytes, run)))
    for peer, module in peers.items():
        found += [(peer, contender) for contender in module.contenders(sample.weights, x, threads, copies)]
    # A long batch's ring fits in a cache, so it has readers of its own.
    long_ring = ring if problem.batch < 8 else Ring(process, ring.packed, copies_for(workload, 1))
    return _Entrants(found, sample.judge(x), long_ring, library.entries[ring.packed.layout.format]["target"])


def _attention(
    problem: AttentionProblem, libraries: dict[str, Library], peers: dict[str, ModuleType], process: Process
) -> _Entrants:
    copies, found = attention.copies(problem, None), []
    operands = attention.Operands(process, problem, next(iter(libraries.values())), copies)
    for name, library in libraries.items():
        run = operands.pass_of(library)
        found.append((OURS, Contender(name, run, copies, problem.nbytes, run)))
    for peer, module in peers.items():
        attending = module.attending(operands.call, problem.threads, copies) if hasattr(module, "attending") else []
        found += [(peer, contender) for contender in attending]
    long_ring = Copies(process, np.ones(problem.nbytes, np.uint8), attention.copies(replace(problem, batch=1), None))
    return _Entrants(found, operands.judge, long_ring, library.caches[problem.workload.cache]["target"])


def _compare(
    problem: AnyProblem, type_name: str | None, field: Field, built: dict[str, Files], rounds: int
) -> Comparison:
    threads = problem.threads
    confine(cpu.cores().order[:threads])  # every contender's threads inherit these cores
    process = harness(find_target(field.target))
    libraries = {name: Library.in_memory(files) for name, files in built.items()}
    if field.bundle is not None:
        libraries = {OURS: Library(field.bundle)}
    modules = {peer: importlib.import_module(PEERS[peer], __package__) for peer in field.peers}
    if isinstance(problem, Problem):
        entrants, judge, long_ring, used = _products(problem, type_name, libraries, modules, process)
    else:
        entrants, judge, long_ring, used = _attention(problem, libraries, modules, process)
    copies = entrants[0][1].copies
    readers = [functools.partial(process.call, *call) for call in long_ring.readers(threads)]
    code = programs.peak(find_target(used)) if problem.batch > 1 else None
    at_peak = [functools.partial(process.call, *peak_call(process, code, threads))] if code else []

    errors = []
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
