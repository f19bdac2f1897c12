"""`export`: workloads in, a checked bundle out."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..devices.checking import verify
from ..knobs import Problem, pins_of
from ..library.linking import link
from ..llama_cpp.exported import Plugin
from ..models.ggml_types import TYPES, WIDENED
from ..planning import choosing
from ..planning.attention import AttentionEntry, attention_entries
from ..planning.contents import Entry
from ..planning.leftovers import LARGEST_TILE
from ..planning.registry import Wanted, find_schedule, lineup
from ..planning.selection import Named, Selection, select
from ..runtime import cpu
from ..runtime.caches import CACHE_TYPES
from ..runtime.errors import TmacError
from ..runtime.files import PathLike
from ..runtime.formats import GGUF_TYPES
from ..runtime.manifest import WEIGHTS_NAME
from ..schedule import Schedule
from ..targets import Target, bundle_targets
from ..workloads.attention import Attention
from . import folder, model_weights


@dataclass(frozen=True)
class Bundle:
    """It can be used as its folder's path."""

    path: Path
    entries: Sequence[Entry]
    selection: Selection
    unchecked: Sequence[str]  # targets whose kernels could not be run here
    rounding: model_weights.Rounding | None = None  # if dense weights were rounded and packed
    attention: Sequence[AttentionEntry] = ()

    @property
    def gguf_types(self) -> list[str]:
        """Those that it has kernels for, in their own format or a wider one."""
        formats = {entry.layout.format for entry in self.entries}
        held = {name for name, kind in (*TYPES.items(), *WIDENED) if kind.format in formats}
        return [name for name in GGUF_TYPES if name in held]

    def __fspath__(self) -> str:
        return str(self.path)


def export(
    workloads: Named | Iterable[Named],
    output: PathLike,
    target: str | Sequence[str] | Target = "host",
    *,
    system: str = cpu.SYSTEM,
    name: str = "tmac",
    tuned_for: str | None = None,
    schedule: Schedule | PathLike | None = None,
    knobs: Mapping[str, int | Sequence[int]] | None = None,
    memory: float | None = None,
    weights: bool = False,
    ggml: PathLike | bool | None = None,
    progress: Callable[[int, int], object] = lambda more, total: None,
) -> Bundle:
    """Writes a bundle with kernels for the workloads' formats, and the best known knobs for their shapes.

    `knobs` pins some knobs of the best target. `ggml` adds a plug-in for llama.cpp: it is True, or the program,
    prefix or source of a llama.cpp to try the plug-in with.
    `memory` lets formats with a grid take a faster layout, of up to that multiple of their file's size.
    With `weights`, it also packs the one model among the workloads, and reports `progress` in bytes.
    """
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise TmacError(f"{name!r} can't start a C name: use up to 64 letters, digits and _, a letter first")
    targets = bundle_targets(target, system)
    plugin = Plugin.plan(ggml, targets[0], name) if ggml else None
    selection = select(workloads, targets)
    if weights and len(selection.models) != 1:
        raise TmacError(f"weights are packed from one model, and {len(selection.models)} were given")
    if schedule:  # a fallback that it doesn't serve is left out
        served = [each for each in targets if each.name in find_schedule(schedule).targets]
        targets = served or targets
    attention = _in_every_type(selection.attention) if plugin else selection.attention
    entries, attention_kernels, unchecked, wanted = [], [], [], Wanted(schedule, pins_of(knobs), memory)
    for workload in selection.layers:  # a pin needs to fit only the longest batches
        lineup(targets[0], workload.format, wanted).require_pins_to_fit(Problem(workload, LARGEST_TILE))
    for each, known in zip(targets, choosing.winners(targets, tuned_for, target != "host"), strict=True):
        own = choosing.entries(
            selection.layers + selection.wider, each, known, wanted if each is targets[0] else replace(wanted, pins=())
        )
        # Pins are for the layers, if there are any.
        attending = attention_entries(attention, each, known, () if own or each is not targets[0] else wanted.pins)
        if (twin := replace(each, system=cpu.SYSTEM)).runs_here:  # the same kernels, linked for this system
            twins = [replace(entry, target=twin) for entry in own], [replace(entry, target=twin) for entry in attending]
            verify(link([*twins[0], *twins[1]], name, static=False), wanted.is_experiment)
        else:
            unchecked.append(each.name)
        entries += own
        attention_kernels += attending
    files = link([*entries, *attention_kernels], name)
    files |= folder.companions(name, targets[0])
    written_later = [WEIGHTS_NAME] * weights + ([plugin.name] if plugin else [])
    rounding = None
    with folder.staging(Path(output), name, [*files, *written_later]) as draft:
        folder.write(draft, files)
        if weights:
            ((model, names),) = selection.models
            total = sum(model.layers[name].nbytes for name in names)
            packer = model_weights.packer(targets[0], (entry.layout for entry in entries if entry.target == targets[0]))
            rounding = model_weights.write(draft / WEIGHTS_NAME, packer, model, names, lambda n: progress(n, total))
        if plugin:
            plugin.write(draft, selection.models[0][0] if weights else None)
    return Bundle(Path(output), entries, selection, unchecked, rounding, attention_kernels)


def _in_every_type(workloads: Iterable[Attention]) -> Iterable[Attention]:
    """llama.cpp's user chooses the cache's type at run time, and a bundle can't build kernels then."""
    found = set(workloads)
    for workload, type in itertools.product(list(found), CACHE_TYPES):
        with contextlib.suppress(TmacError):  # the head is no whole number of blocks
            found.add(workload.in_type(type))
    return found
