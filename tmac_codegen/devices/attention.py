"""How attention is checked and timed. See kinds.py."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..knobs import AttentionProblem, Knobs
from ..runtime.attention import Call
from ..runtime.errors import TmacError
from ..workloads.attention import Attention
from ..workloads.attention_reference import exact, judge, sample
from ..workloads.reference import Verdict
from .process import Process
from .remote_library import Loaded
from .ring import Copies, Pass, copies_beyond_cache

_JUDGED = 8  # tokens of a timed batch, which are spread over it


def copies(problem: AttentionProblem, cache_bytes: int | None) -> int:
    if problem.context < problem.batch:
        raise TmacError(f"a context of {problem.context} keys can't hold a batch of {problem.batch}")
    if problem.nbytes > 1 << 31 or problem.batch * max(problem.context, problem.workload.heads << 10) > 1 << 29:
        raise TmacError(f"{problem} is too large to time: the limits are 2 GB of cache, and 1 GB of mask or queries")
    return copies_beyond_cache(problem.nbytes, problem.batch, cache_bytes)


class Operands:
    """A ring of caches, each of which is its keys and then its values."""

    def __init__(self, process: Process, problem: AttentionProblem, trusted: Loaded, copies: int) -> None:
        self._threads, (self.call, self._tokens, self._right) = problem.threads, _sample(problem)
        both = np.concatenate([each.view(np.uint8).ravel() for each in (self.call.k, self.call.v)])
        self.ring = Copies(process, both, copies)

    def pass_of(self, library: Loaded) -> Pass:
        process, call = self.ring.process, self.call
        attention, y = (
            process.holding(bytes(library.find_attention(call.cache))),
            np.full(call.shape, np.nan, np.float32),
        )
        places = {
            name: process.holding(array) for name, array in (call.arrays | {"y": y}).items() if name not in ("k", "v")
        }
        caches = ({"k": start, "v": start + call.k.nbytes} for start in self.ring.starts)
        heads = [process.holding(bytes(call.described({**places, **each}))) for each in caches]
        size = process.call(library.function("attention_workspace_size"), attention, heads[0], self._threads)
        rest = self._threads, process.allocate(size), size, process.pool_for(self._threads)
        calls = [(library.function("attend"), attention, each, *rest) for each in heads]
        return Pass(process, calls, places["y"], int(np.prod(call.shape[1:])), self, library, places)

    def judge(self, output: NDArray[np.float32]) -> Verdict:
        return judge(output[self._tokens], self._right) if np.isfinite(output).all() else Verdict(np.inf, False)


@functools.lru_cache(1)
def _sample(problem: AttentionProblem) -> tuple[Call, NDArray[np.int64], NDArray[np.float64]]:
    call = sample(problem.workload, problem.batch, problem.context).dense()
    tokens = np.unique(np.linspace(0, problem.batch - 1, _JUDGED).astype(np.int64))
    assert call.mask is not None
    some = call._replace(q=call.q[:, tokens], mask=call.mask[:, tokens], shape=(len(tokens), *call.shape[1:]))
    return call, tokens, exact(some)


class Check(NamedTuple):
    problem: AttentionProblem
    kernel: dict[str, Any]  # as the manifest has it

    def run(self, library: Loaded, quick: bool) -> Verdict:
        """Loud scores take a prompt from its products in integers to those in floats."""
        workload, batch = self.problem.workload, self.problem.batch
        keys = batch + (150 if quick else 1500)
        calls = (
            sample(workload, batch, keys),
            sample(workload, batch, keys, loudness=60),
            sample(workload, batch, keys, soft_cap=3, max_bias=8, sinks=np.arange(workload.heads)),
        )
        return max(judge(library.attend(call, 2), exact(call)) for call in calls)

    def __str__(self) -> str:
        return f"{self.problem.workload.cache}, by {self.kernel['schedule']} with {Knobs(**self.kernel['knobs'])}"


def checks(library: Loaded) -> Iterable[Check]:
    """Each kernel at the fewest rows that it serves, as that many tokens of two heads."""
    for cache, entry in library.caches.items():
        for kernel in entry["kernels"]:
            yield Check(AttentionProblem(Attention(cache, 2, 2), kernel["from_rows"]), kernel)
