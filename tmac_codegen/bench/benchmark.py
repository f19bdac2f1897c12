"""`bench`: one interleaved run for each layer, in a process of its own."""

import importlib
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..jit import library_for
from ..knobs import Problem
from ..reference import Sample
from ..runtime import cpu
from ..runtime.errors import TmacError
from ..runtime.library import Library
from ..targets import find_target
from ..timing.harness import harness
from ..timing.ring import Ring, copies_for
from ..timing.rounds import cores_in_order, time_in_turn
from ..timing.worker import Crashed, Worker
from .contender import Contender

OURS = "tmac"
PEERS = {"llama.cpp": ".llama_cpp", "onnxruntime": ".onnx_runtime"}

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


@dataclass(frozen=True)
class Comparison:
    problem: Problem
    read_limit: float  # GB/s
    ours: Timing
    peers: dict[str, Timing | None]  # each at its fastest; None where it can't run these weights


def bench(
    problems: Sequence[tuple[Problem, str | None]],
    against: Sequence[str] = (),
    rounds: int = 15,
    bundle: str | None = None,
) -> Iterator[Comparison]:
    """Each problem comes with the GGUF type to quantise its sample to, if one was named.

    It times the kernels that `linear` would use, or those of `bundle`.
    """
    if unknown := [name for name in against if name not in PEERS]:
        raise TmacError(f"{unknown[0]!r} is not a peer: choose from {', '.join(PEERS)}")
    for problem, _ in problems:
        if problem.threads > cpu.usable_cores():
            raise TmacError(f"this process has {cpu.usable_cores()} cores, so it can't time {problem.threads} threads")
        copies_for(problem.workload, problem.batch)
    for problem, type_name in problems:
        if bundle is None:
            library_for(problem.workload)  # builds it here, so that the timed process holds no compiler
        with Worker(_ENVIRONMENT) as worker:
            try:
                yield worker.call(None, _compare, problem, type_name, against, rounds, bundle)
            except Crashed as error:
                raise TmacError(f"the benchmark of {problem} died ({error})") from None


def versions(against: Sequence[str]) -> dict[str, str]:
    return {name: importlib.import_module(PEERS[name], __package__).version() for name in against}


def _compare(
    problem: Problem, type_name: str | None, against: Sequence[str], rounds: int, bundle: str | None
) -> Comparison:
    workload, threads = problem.workload, problem.threads
    os.sched_setaffinity(0, cores_in_order()[:threads])  # every contender's threads inherit these cores
    library = Library(bundle) if bundle else library_for(workload)
    sample = Sample(workload, format_name=type_name)
    x, copies = sample.activations(problem.batch), copies_for(workload, problem.batch)
    ring = Ring(harness(find_target("host")), library.packed(sample.weights), copies)
    run = ring.multiplier(library, x, threads)
    field = [(OURS, Contender(OURS, run, copies, ring.nbytes, run))]
    for peer in against:
        module = importlib.import_module(PEERS[peer], __package__)
        field += [(peer, contender) for contender in module.contenders(sample.weights, x, threads, copies)]
    # A long batch's ring fits in a cache, so it has readers of its own.
    long_ring = ring if problem.batch < 8 else Ring(harness(find_target("host")), ring.packed, copies_for(workload, 1))
    readers = long_ring.readers(library, threads)

    judge, errors = sample.judge(x), []
    for _, contender in field:
        contender.run()
        errors.append(judge(contender.output()))
    if not errors[0].passed:
        raise TmacError(f"the kernel for {problem} is wrong (NMSE {errors[0].nmse:.1e}), so it was not timed")

    def settle(index: int) -> None:
        """Lets the last contender's threads go idle, with this core kept awake."""
        until = time.perf_counter() + (_PEER_SPIN_SECONDS if against and threads > 1 else 0)
        while time.perf_counter() < until:
            pass

    passes = time_in_turn([*(contender.run for _, contender in field), *readers], rounds, settle)
    seconds = np.median(passes, axis=1)
    rates = [read() * long_ring.copies / s for read, s in zip(readers, seconds[len(field) :], strict=True)]
    limit = max(*rates, ring.nbytes * copies / seconds[0])

    timings: dict[str, list[Timing]] = {name: [] for name in (OURS, *against)}
    for index, (owner, contender) in enumerate(field):
        each, ratio = seconds[index] / contender.copies, np.median(passes[index] / passes[0])
        rate = contender.nbytes / each
        figures = (
            float(each),
            float(ratio),
            contender.nbytes,
            float(rate / 1e9),
            float(rate / limit),
            errors[index].nmse,
        )
        timings[owner].append(Timing(contender.name, *figures))
    peers = {name: min(timings[name], key=lambda timing: timing.seconds, default=None) for name in against}
    return Comparison(problem, float(limit / 1e9), timings[OURS][0], peers)
