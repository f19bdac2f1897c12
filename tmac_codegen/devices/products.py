"""How a product of low-bit weights and activations is checked and timed. See kinds.py."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..knobs import Knobs, Problem
from ..runtime.weights import QuantizedWeights
from ..workloads import Workload
from ..workloads.reference import Sample, Verdict
from .process import Process
from .remote_library import Loaded
from .ring import Pass, Ring, copies_for

# Enough blocks for every stream twice over, with some left over and a short one; and a short last group.
_QUICK = 19 * 32 + 5, 1100
_FULL = 8192 + 5, 1 << 16


def copies(problem: Problem, cache_bytes: int | None) -> int:
    return copies_for(problem.workload, problem.batch, cache_bytes)


class Operands:
    """The activations, and a ring of the weights in each layout that a library has asked for."""

    def __init__(self, process: Process, problem: Problem, trusted: Loaded, copies: int) -> None:
        self._problem, layout = problem, trusted.layouts[problem.workload.format]
        self._weights, self._x, self.judge = _sample(problem, layout.top_code)
        self.ring = Ring(process, trusted.packed(self._weights), copies)
        self._rings = {layout: self.ring}

    def pass_of(self, library: Loaded) -> Pass:
        if (layout := library.layouts[self._problem.workload.format]) not in self._rings:
            self._rings[layout] = Ring(self.ring.process, library.packed(self._weights), self.ring.copies)
        return self._rings[layout].multiplier(library, self._x, self._problem.threads)


@functools.lru_cache(1)
def _sample(problem: Problem, top_code: int) -> tuple[QuantizedWeights, NDArray[np.float32], Callable[..., Verdict]]:
    sample = Sample(problem.workload, top_code=top_code)
    x = sample.activations(problem.batch)
    return sample.weights, x, sample.judge(x)


class Check(NamedTuple):
    problem: Problem
    kernel: dict[str, Any]  # as the manifest has it

    def run(self, library: Loaded, quick: bool) -> Verdict:
        workload, batch = self.problem.workload, self.problem.batch
        shape = workload.outputs, workload.inputs
        sample, packed = _packed(library, Workload(workload.format, *(_QUICK if quick else map(min, shape, _FULL))))
        # A kernel for a matrix unit is checked even where no thread uses it yet. Any other threads check its partner.
        layer = library.layer(packed, shape, matrix_threads=1 if "matrix_threads" in self.kernel["knobs"] else None)
        # Whole tiles of tokens, and the least and the most that can be left over. An elastic kernel has only one tile.
        most = self.kernel["knobs"]["tokens"] - 1 + (0 if self.kernel.get("elastic") else batch)
        sizes = {1} if batch == 1 else {batch, batch + 1, most}
        return max(sample.judge(x)(layer(x, self.problem.threads)) for x in map(sample.activations, sorted(sizes)))

    def __str__(self) -> str:
        return f"{self.problem}, by {self.kernel['schedule']} with {Knobs(**self.kernel['knobs'])}"


def checks(library: Loaded) -> list[Check]:
    """Each plan's kernels, at the least batch that each serves. One kernel may serve several ranges of batches."""
    found: dict[object, Check] = {}
    for format, entry in library.entries.items():
        for kernel in entry["kernels"]:
            workload = Workload(format.with_both_names(), kernel["outputs"], kernel["inputs"])
            check = Check(Problem(workload, kernel["from_batch"], kernel["threads"]), kernel)
            found.setdefault((format, json.dumps(kernel | {"from_batch": 0})), check)
    return list(found.values())


@functools.lru_cache(1)
def _packed(library: Loaded, workload: Workload) -> tuple[Sample, Any]:
    sample = Sample(workload, top_code=library.layouts[workload.format].top_code)
    return sample, library.packed(sample.weights)
