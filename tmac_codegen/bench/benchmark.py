"""`bench`: one interleaved run for each layer, in a process of its own."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..devices import attention, programs
from ..devices.device import Device
from ..devices.local import LocalDevice
from ..devices.process import Files
from ..devices.remote import RemoteDevice
from ..devices.remote_library import Loaded
from ..devices.rig import peak_call
from ..devices.ring import Copies, Ring, copies_for
from ..devices.worker import Crashed, Worker
from ..exporting.jit import files_for, unverified_files
from ..knobs import AnyProblem, AttentionProblem, Problem
from ..llama_cpp.baseline import Baseline
from ..planning.registry import DEFAULTS, Wanted, lineup
from ..planning.selection import Selection
from ..runtime import manifest
from ..runtime.errors import TmacError
from ..targets import Target, find_target
from ..workloads import Workload
from ..workloads.attention import Attention
from ..workloads.reference import Sample, Verdict
from . import llama_cpp, venues
from .contender import Contender
from .venues import LLAMA_CPP, PEERS, Venue

OURS = "tmac"
Result = TypeVar("Result")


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

    def to_json(self) -> dict[str, Any]:
        problem, rest = self.problem, {key: value for key, value in asdict(self).items() if key != "problem"}
        named = {"workload": str(problem.workload), "name": problem.workload.format.label}
        context = {"context": problem.context} if isinstance(problem, AttentionProblem) else {}
        return named | {"batch": problem.batch, "threads": problem.threads} | context | rest


@dataclass(frozen=True)
class Field:
    """Who is timed: by default, the kernels that `linear` would use."""

    target: str = "host"
    variants: Sequence[Wanted] = (DEFAULTS,)
    bundle: str | None = None
    peers: Sequence[str] = ()
    llama_cpp: str | None = None  # its folder


class Bench:
    """A field on a device. Making one raises what is wrong with either."""

    def __init__(self, field: Field, device: Device) -> None:
        if unknown := [name for name in field.peers if name not in PEERS]:
            raise TmacError(f"{unknown[0]!r} is not a peer: choose from {', '.join(PEERS)}")
        if field.bundle is not None and ([*field.variants] != [DEFAULTS] or field.target != "host"):
            raise TmacError("a bundle has its own target, layouts, schedules and knobs: name either it or them")
        if field.llama_cpp is not None and LLAMA_CPP not in field.peers:
            raise TmacError(f"--llama-cpp names a peer's folder: add --against {LLAMA_CPP}")
        self._field, self._device, self.target = field, device, device.target(field.target)
        self._visits = venues.Visits(device, field.peers, field.llama_cpp) if isinstance(device, RemoteDevice) else None
        self.versions: dict[str, str] = {}
        self.baseline: Baseline | None = None  # llama.cpp's
        if field.peers:
            try:
                self.versions, self.baseline = self._in_venue(1, _introduce, self.target)
            except Crashed as error:
                raise TmacError(f"a peer died as it was loaded ({error}): is it built for this CPU?") from None

    def results(self, problems: Sequence[tuple[AnyProblem, str | None]], rounds: int) -> Iterator[Comparison]:
        """Each problem comes with the GGUF type to quantise its sample to, if one was named."""
        device = self._device
        for problem, _ in problems:
            if problem.threads > device.cores:
                raise TmacError(
                    f"{device.name} has {device.cores} cores at hand, so it can't time {problem.threads} threads"
                )
            device.copies(problem)  # which refuses one that is too large
            for each in self._field.variants:
                if each.pins and isinstance(problem, Problem):
                    lineup(self.target, problem.workload.format, each).require_pins_to_fit(problem)
        for problem, type_name in problems:
            built = self._built(problem.workload)  # here, so that the timed process holds no compiler
            try:
                yield self._in_venue(problem.threads, _compare, problem, type_name, built, rounds, device.system)
            except (Crashed, TimeoutError) as error:
                advice = llama_cpp.crash_advice(self.baseline, problem.batch)
                raise TmacError(f"the benchmark of {problem} died ({error}){advice}") from None

    def _built(self, workload: Workload | Attention) -> dict[str, Files]:
        """A device's are verified there, as every contender is before it is timed."""
        field, device = self._field, self._device
        if field.bundle is not None:
            files = manifest.loadable_files(Path(field.bundle))
            with device.load(files, field.bundle):  # for an error that names it
                return {OURS: files}
        return {
            f"{OURS} {each}".strip(): unverified_files(workload, self.target, each, device.processor.name)
            if self._visits
            else files_for(workload, field.target, each)
            for each in field.variants
        }

    def _in_venue(self, threads: int, function: Callable[..., Result], *arguments: Any) -> Result:
        """Its first argument is a fresh venue."""
        if self._visits:
            with self._visits.visit(threads) as venue:
                return function(venue, *arguments)
        here = functools.partial(venues.here, self.target, threads, self._field.peers, self._field.llama_cpp)
        with Worker(venues.VARIABLES) as worker:
            return worker.call(None, lambda: function(here(), *arguments))


def problems_of(
    selection: Selection, batches: Sequence[int], threads: Sequence[int], context: int
) -> list[tuple[AnyProblem, str | None]]:
    calls = list(itertools.product(batches, threads))
    products = [(Problem(each, *call), selection.gguf_types.get(each)) for each in selection.layers for call in calls]
    attending = [AttentionProblem(heads, *call, context) for heads in selection.named_attention for call in calls]
    return [*products, *((problem, None) for problem in attending)]


def bench(problems: Sequence[tuple[AnyProblem, str | None]], field: Field, rounds: int = 15) -> Iterator[Comparison]:
    """On this machine."""
    with LocalDevice() as device:
        yield from Bench(field, device).results(problems, rounds)


def _introduce(venue: Venue, target: Target) -> tuple[dict[str, str], Baseline | None]:
    baseline = venue.peers[LLAMA_CPP].baseline(target) if LLAMA_CPP in venue.peers else None
    versions = {
        name: baseline.version if baseline and name == LLAMA_CPP else peer.version()
        for name, peer in venue.peers.items()
    }
    return versions, baseline


class _Entrants(NamedTuple):
    contenders: list[tuple[str, Contender]]  # each with its owner
    judge: Callable[[NDArray[np.float32]], Verdict]
    ring: Copies  # beyond the last cache, for the read limit
    target: str  # of our last library's kernels


def _products(problem: Problem, type_name: str | None, libraries: dict[str, Loaded], venue: Venue) -> _Entrants:
    workload, threads, process, found = problem.workload, problem.threads, venue.process, []
    layouts = [layout for library in libraries.values() for layout in library.layouts.values() if layout.symbols]
    sample = Sample(workload, format_name=type_name, top_code=min((each.top_code for each in layouts), default=255))
    x, copies = sample.activations(problem.batch), copies_for(workload, problem.batch, venue.cache_bytes)
    for name, library in libraries.items():
        ring = Ring(process, library.packed(sample.weights), copies)
        run = ring.multiplier(library, x, threads)
        found.append((OURS, Contender(name, run, copies, ring.nbytes, run, run.call)))
    for peer, module in venue.peers.items():
        found += [(peer, contender) for contender in module.contenders(sample.weights, x, threads, copies)]
    # A long batch's ring fits in a cache, so it has readers of its own.
    long_ring = ring if problem.batch < 8 else Ring(process, ring.packed, copies_for(workload, 1, venue.cache_bytes))
    return _Entrants(found, sample.judge(x), long_ring, library.entries[ring.packed.layout.format]["target"])


def _attention(problem: AttentionProblem, libraries: dict[str, Loaded], venue: Venue) -> _Entrants:
    copies, process, found = attention.copies(problem, venue.cache_bytes), venue.process, []
    operands = attention.Operands(process, problem, next(iter(libraries.values())), copies)
    for name, library in libraries.items():
        run = operands.pass_of(library)
        found.append((OURS, Contender(name, run, copies, problem.nbytes, run, run.call)))
    for peer, module in venue.peers.items():
        attending = module.attending(operands.call, problem.threads, copies) if hasattr(module, "attending") else []
        found += [(peer, contender) for contender in attending]
    long_copies = attention.copies(replace(problem, batch=1), venue.cache_bytes)
    long_ring = Copies(process, np.ones(problem.nbytes, np.uint8), long_copies)
    return _Entrants(found, operands.judge, long_ring, library.caches[problem.workload.cache]["target"])


def _compare(
    venue: Venue, problem: AnyProblem, type_name: str | None, built: dict[str, Files], rounds: int, system: str
) -> Comparison:
    threads, process = problem.threads, venue.process
    libraries = {name: venue.load(files) for name, files in built.items()}
    if isinstance(problem, Problem):
        entrants, judge, long_ring, used = _products(problem, type_name, libraries, venue)
    else:
        entrants, judge, long_ring, used = _attention(problem, libraries, venue)
    copies, readers = entrants[0][1].copies, long_ring.readers(threads)
    code = programs.peak(replace(find_target(used), system=system)) if problem.batch > 1 else None
    at_peak = [peak_call(process, code, threads)] if code else []

    errors = []
    for owner, contender in entrants:
        contender.run()
        errors.append(verdict := judge(contender.output()))
        if owner == OURS and not verdict.allowing(libraries[contender.name].manifest).passed:
            raise TmacError(
                f"the kernel of {contender.name} for {problem} is wrong (NMSE {verdict.nmse:.1e}), so it was not timed"
            )

    gauges = [(functools.partial(process.call, *call), call) for call in (*readers, *at_peak)]
    passes = venue.time([*((contender.run, contender.call) for _, contender in entrants), *gauges], rounds)
    seconds = np.median(passes, axis=1).tolist()
    rates = [contender.nbytes * copies / s / 1e9 for (_, contender), s in zip(entrants, seconds, strict=False)]
    read = process.calls(readers)[:, 0].tolist()
    reading = (size * long_ring.copies / s / 1e9 for size, s in zip(read, seconds[len(entrants) :], strict=False))
    limit = max(*reading, *rates[: len(libraries)])
    peak = process.call(*at_peak[0]) / seconds[-1] / 1e9 if at_peak else None

    timings: dict[str, list[Timing]] = {name: [] for name in (OURS, *venue.peers)}
    for index, (owner, contender) in enumerate(entrants):
        ratio, rate = float(np.median(passes[index] / passes[0])), rates[index]
        figures = seconds[index] / copies, ratio, contender.nbytes, rate, rate / limit, errors[index].nmse
        speed = problem.operations * copies / seconds[index] / 1e9
        timings[owner].append(Timing(contender.name, *figures, speed, speed / peak if peak else None))
    peers = {name: min(timings[name], key=lambda timing: timing.seconds, default=None) for name in venue.peers}
    return Comparison(problem, limit, timings[OURS][0], timings[OURS][1:], peers, peak)
