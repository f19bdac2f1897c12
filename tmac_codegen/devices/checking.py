"""Runs a bundle's kernels and packed weights against the reference."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..knobs import AnyProblem, Problem
from ..runtime import store
from ..runtime.errors import TmacError
from ..runtime.files import PathLike
from ..runtime.library import Library
from ..runtime.manifest import WEIGHTS_NAME, check_files, loadable_files, read_manifest
from .addresses import open_device
from .kinds import KINDS, Check
from .process import Files
from .remote_library import Loaded
from .stored_weights import run_layers
from .worker import Crashed, Worker

_PATIENCE = 60  # seconds


@dataclass(frozen=True)
class Result:
    problem: AnyProblem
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
    files = loadable_files(folder)
    if device != "local" and "linux" not in content["system"]:
        raise TmacError(f"{folder} was exported for {content['system']}, and a device runs Linux or Android")
    arch = content["system"].partition("-")[0]
    with open_device(device, arch) as machine, machine.load(files, str(folder)) as library:
        yield from (_run(library, kernel, quick=False) for kernel in _kernels(library))
        for workload, verdicts in run_layers(library, layers).items():
            worst = max(verdicts, key=verdicts.__getitem__)
            which = f"{len(verdicts)} in {WEIGHTS_NAME}, worst {worst!r}"
            yield Result(Problem(workload.with_both_names()), *verdicts[worst].allowing(library.manifest), which)


def verify(files: Files, apart: bool = False) -> None:
    """Runs every kernel at a small shape, before anything is stored. With `apart`, in a process that may crash."""
    library = Library.in_memory(files)
    with Worker() as worker:
        for kernel in _kernels(library):
            try:
                result = worker.call(_PATIENCE, _run_in, files, kernel) if apart else _run(library, kernel, quick=True)
                fault = "" if result.passed else f"is wrong (NMSE {result.nmse:.1e})"
            except (Crashed, TimeoutError) as error:
                fault = f"died ({error})"
            if fault:
                raise TmacError(f"the kernel for {kernel}, {fault}, so it was not kept")


def _kernels(library: Loaded) -> list[Check]:
    return [check for kind in KINDS.values() for check in kind.checks(library)]


def _run_in(files: Files, kernel: Check) -> Result:
    return _run(Library.in_memory(files), kernel, quick=True)


def _run(library: Loaded, kernel: Check, quick: bool) -> Result:
    return Result(kernel.problem, *kernel.run(library, quick).allowing(library.manifest))
