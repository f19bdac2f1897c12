"""Runs a bundle's kernels against the reference."""

import itertools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..devices.device import RemoteDevice
from ..devices.links import connector
from ..devices.remote import RemoteLibrary
from ..knobs import Problem
from ..reference import Sample
from ..runtime.errors import TmacError
from ..runtime.files import PathLike
from ..runtime.library import Library
from ..runtime.manifest import NAME, read_binary, read_manifest
from ..timing.worker import Crashed
from ..workloads import Workload

# Enough blocks for every stream twice over, with some left over and a short one; and a short last group.
_QUICK = 19 * 32 + 5, 1100
_FULL = 8192 + 5, 1 << 16


@dataclass(frozen=True)
class Result:
    problem: Problem
    nmse: float
    passed: bool


def check(folder: PathLike, device: str = "local") -> Iterator[Result]:
    """Checks the bundle's files, then runs every kernel that the device would use, at its own shape."""
    content = read_manifest(Path(folder))
    files = {name: read_binary(Path(folder), content, name) for name in content["files"]}
    if device == "local":
        yield from _run_all(Library(folder), quick=False)
        return
    with RemoteDevice(device, connector(device)) as remote:
        if not content["system"].startswith(f"{remote.arch}-linux"):
            raise TmacError(f"{folder} was exported for {content['system']}, and {device} is {remote.arch}-linux")
        try:
            with remote.session() as runner:
                yield from _run_all(RemoteLibrary(runner, files | {NAME: json.dumps(content).encode()}), quick=False)
        except (Crashed, TimeoutError) as error:
            raise TmacError(f"a kernel of {folder} died on {device} ({error})") from None


def verify(files: Mapping[str, bytes]) -> None:
    """Runs every kernel at a small shape, before anything is stored."""
    for result in _run_all(Library.in_memory(files), quick=True):
        if not result.passed:
            raise TmacError(f"the kernel for {result.problem} is wrong (NMSE {result.nmse:.1e}), so it was not kept")


def _run_all(library: Any, quick: bool) -> Iterator[Result]:
    for format, entry in library.entries.items():
        for shape, kernels in itertools.groupby(entry["kernels"], lambda kernel: (kernel["outputs"], kernel["inputs"])):
            outputs, inputs = _QUICK if quick else map(min, shape, _FULL)
            sample = Sample(Workload(format, outputs, inputs))
            layer = library.layer(library.packed(sample.weights), tuned_as=shape)
            for kernel in kernels:
                batch, threads = kernel["from_batch"], kernel["threads"]
                # Whole tiles of tokens, and the least and the most that can be left over.
                sizes = {1} if batch == 1 else {batch, batch + 1, batch + kernel["knobs"]["tokens"] - 1}
                worst = max(sample.judge(x)(layer(x, threads)) for x in map(sample.activations, sorted(sizes)))
                yield Result(Problem(Workload(format, *shape), batch, threads), *worst)
