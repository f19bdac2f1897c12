"""Runs a bundle's kernels and packed weights against the reference."""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..knobs import Knobs, Problem
from ..runtime import store
from ..runtime.errors import TmacError
from ..runtime.files import PathLike
from ..runtime.formats import Format
from ..runtime.library import Library
from ..runtime.manifest import NAME, WEIGHTS_NAME, check_files, read_binary, read_manifest, shared_name
from ..workloads import Workload
from ..workloads.reference import Sample
from .addresses import open_device
from .device import Files, Loaded
from .stored_weights import run_layers
from .worker import Crashed, Worker

# Enough blocks for every stream twice over, with some left over and a short one; and a short last group.
_QUICK = 19 * 32 + 5, 1100
_FULL = 8192 + 5, 1 << 16
_PATIENCE = 60  # seconds


@dataclass(frozen=True)
class Result:
    problem: Problem
    nmse: float
    passed: bool
    weights: str = ""  # which of the bundle's packed layers were run, if it was not a sample

    @property
    def subject(self) -> str:
        return f"{self.problem.workload.label}, {self.weights}" if self.weights else str(self.problem)


def check(folder: PathLike, device: str = "local") -> Iterator[Result]:
    """Checks the bundle's files, then runs every kernel that the device would use, and the packed weights."""
    folder = Path(folder)
    content = read_manifest(folder)
    check_files(folder, content)
    # The manifest doesn't list weights that an earlier export left, nor any in release 0.1. They have checksums too.
    path = folder / WEIGHTS_NAME
    layers = store.Stored(path) if path.is_file() and store.is_ours(path) else {}
    shared = shared_name(content)
    files = {NAME: json.dumps(content).encode(), shared: read_binary(folder, content, shared)}
    if device != "local" and "linux" not in content["system"]:
        raise TmacError(f"{folder} was exported for {content['system']}, and a device runs Linux or Android")
    arch = content["system"].partition("-")[0]
    with open_device(device, arch) as machine, machine.load(files, str(folder)) as library:
        yield from (_run(library, format, kernel, quick=False) for format, kernel in _kernels(library))
        for workload, verdicts in run_layers(library, layers).items():
            worst = max(verdicts, key=verdicts.__getitem__)
            which = f"{len(verdicts)} in {WEIGHTS_NAME}, worst {worst!r}"
            yield Result(Problem(workload.with_both_names()), *verdicts[worst].allowing(library.manifest), which)


def verify(files: Files, apart: bool = False) -> None:
    """Runs every kernel at a small shape, before anything is stored. `apart`, a crash costs only another process."""
    library = Library.in_memory(files)
    with Worker() as worker:
        for format, kernel in _kernels(library):
            try:
                result = (
                    worker.call(_PATIENCE, _run_in, files, format, kernel)
                    if apart
                    else _run(library, format, kernel, True)
                )
                fault = "" if result.passed else f"is wrong (NMSE {result.nmse:.1e})"
            except (Crashed, TimeoutError) as error:
                fault = f"died ({error})"
            if fault:
                case = f"{_problem(format, kernel)}, by {kernel['schedule']} with {Knobs(**kernel['knobs'])}"
                raise TmacError(f"the kernel for {case}, {fault}, so it was not kept")


def _kernels(library: Loaded) -> list[tuple[Format, dict[str, Any]]]:
    """Each plan's kernels, at the least batch that each serves. One kernel may serve several ranges of batches."""
    found: dict[object, tuple[Format, dict[str, Any]]] = {}
    for format, entry in library.entries.items():
        for kernel in entry["kernels"]:
            found.setdefault((format, json.dumps(kernel | {"from_batch": 0})), (format, kernel))
    return list(found.values())


def _problem(format: Format, kernel: dict[str, Any]) -> Problem:
    workload = Workload(format.with_both_names(), kernel["outputs"], kernel["inputs"])
    return Problem(workload, kernel["from_batch"], kernel["threads"])


def _run_in(files: Files, format: Format, kernel: dict[str, Any]) -> Result:
    return _run(Library.in_memory(files), format, kernel, quick=True)


def _run(library: Loaded, format: Format, kernel: dict[str, Any], quick: bool) -> Result:
    problem, shape = _problem(format, kernel), (kernel["outputs"], kernel["inputs"])
    sample, packed = _packed(library, Workload(format, *(_QUICK if quick else map(min, shape, _FULL))))
    layer, batch = library.layer(packed, tuned_as=shape), problem.batch
    # Whole tiles of tokens, and the least and the most that can be left over. An elastic kernel has only one tile.
    most = kernel["knobs"]["tokens"] - 1 + (0 if kernel.get("elastic") else batch)
    sizes = {1} if batch == 1 else {batch, batch + 1, most}
    worst = max(sample.judge(x)(layer(x, problem.threads)) for x in map(sample.activations, sorted(sizes)))
    return Result(problem, *worst.allowing(library.manifest))


@functools.lru_cache(1)
def _packed(library: Loaded, workload: Workload) -> tuple[Sample, Any]:
    sample = Sample(workload, top_code=library.layouts[workload.format].top_code)
    return sample, library.packed(sample.weights)
