"""`linear` and `attention`: kernels for this CPU, built on demand. When the cache has them, TVM is never imported."""

import functools
import time
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..planning.registry import DEFAULTS, Wanted
from ..planning.state import schedule_files, state
from ..runtime import manifest
from ..runtime.attention import Call
from ..runtime.layer import Layer
from ..runtime.library import Library, require_quantized
from ..runtime.weights import QuantizedWeights
from ..storage.cache import cached, edited_while_running, generator_files
from ..targets import Target, find_target
from ..workloads import Workload
from ..workloads.attention import Attention


def linear(weights: QuantizedWeights, bias: ArrayLike | None = None, *, memory: float | None = None) -> Layer:
    """A callable layer, with the best known kernels for these weights on this CPU. `memory` is as in `export`."""
    require_quantized(weights)
    workload = Workload(weights.format, weights.outputs, weights.inputs)
    return library_for(workload, wanted=Wanted(memory=memory)).pack(weights, bias)


def attention(*operands: Any, threads: int | None = None, **options: Any) -> NDArray[np.float32]:
    """`attention(q, k, v, mask=None, ...)`, with the best known kernels for this CPU. See `Call.of`."""
    call = Call.of(*operands, **options)
    workload = Attention(call.cache, call.q.shape[2], call.k.shape[2])
    return _recent_library(workload, second=int(time.monotonic())).attend(call, threads)


@functools.lru_cache(16)
def _recent_library(workload: Attention, second: int) -> Library:
    """Looking for new tuning results takes longer than a short call, so it is done once a second."""
    return library_for(workload)


def library_for(workload: Workload | Attention, target: str = "host", wanted: Wanted = DEFAULTS) -> Library:
    if wanted.is_experiment:
        return Library.in_memory(files_for(workload, target, wanted))
    return _library(workload, find_target(target), wanted.memory, state())


def files_for(workload: Workload | Attention, target: str = "host", wanted: Wanted = DEFAULTS) -> dict[str, bytes]:
    """A library's files. A schedule that is asked for is always run, since it may depend on anything."""
    if wanted.is_experiment:
        return _build(workload, find_target(target), wanted)
    return _default_files(workload, find_target(target), wanted.memory, state())


@functools.lru_cache(256)
def _library(workload: Workload | Attention, target: Target, memory: float | None, state: object) -> Library:
    return Library.in_memory(_default_files(workload, target, memory, state))


def _default_files(
    workload: Workload | Attention, target: Target, memory: float | None, state: object
) -> dict[str, bytes]:
    """Scheduling needs TVM, so the whole library is cached under the code of all that could change its kernels."""
    shared, paths = manifest.library_names("tmac", target.triple)[1], [*schedule_files(), *generator_files()]

    def build() -> bytes:
        files = _build(workload, target, Wanted(memory=memory))
        return files[manifest.NAME] + b"\0" + files[shared]

    key = workload, target.name, memory, state
    text, _, binary = cached(build, *key, keep=lambda: not edited_while_running(paths)).partition(b"\0")
    return {manifest.NAME: text, shared: binary}


def unverified_files(
    workload: Workload | Attention, target: Target, wanted: Wanted, cpu: str | None = None
) -> dict[str, bytes]:
    """With the best known knobs for this CPU, or for the one of that name."""
    from ..library import linking
    from ..planning import choosing
    from ..planning.attention import attention_entries

    (known,) = choosing.winners([target], here=cpu)
    if isinstance(workload, Attention):
        return linking.link(attention_entries([workload], target, known, wanted.pins), "tmac", static=False)
    return linking.link(choosing.entries([workload], target, known, wanted), "tmac", static=False)


def _build(workload: Workload | Attention, target: Target, wanted: Wanted) -> dict[str, bytes]:
    from ..devices import checking

    files = unverified_files(workload, target, wanted)
    checking.verify(files, apart=wanted.is_experiment)
    return files
