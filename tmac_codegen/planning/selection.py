"""Turns what a user names (shapes, presets and models) into the layers to work on."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ..models import Model, Uncovered, read_model
from ..models.gguf_heads import heads_of
from ..runtime.caches import Cache, Rows
from ..runtime.errors import TmacError
from ..runtime.files import PathLike
from ..runtime.formats import GGUF_TYPES, Format
from ..targets import Target
from ..workloads import Workload
from ..workloads.attention import PREFIX, Attention
from ..workloads.presets import PRESETS
from .registry import lineup

Named: TypeAlias = PathLike | Workload | Attention | Model


@dataclass
class Selection:
    layers: Counter[Workload] = field(default_factory=Counter)  # how many there are of each
    wider: Counter[Workload] = field(default_factory=Counter)  # those in a true format, as their GGUF types
    attention: Counter[Attention] = field(default_factory=Counter)  # likewise. A model's has an F16 cache.
    named_attention: list[Attention] = field(default_factory=list)  # without the models'
    models: list[tuple[Model, list[str]]] = field(default_factory=list)  # each with its covered layers' names
    uncovered: list[tuple[str, Uncovered]] = field(default_factory=list)
    model_bytes: int = 0
    gguf_types: dict[Workload, str] = field(default_factory=dict)  # where the user named one
    has_model: bool = False  # whether a model or a preset was named, and not only shapes


def select(named: Named | Iterable[Named], targets: Sequence[Target]) -> Selection:
    """A model's layers that have no kernel are listed. Anything else with none is an error."""
    selection = Selection()
    for item in [named] if isinstance(named, str | os.PathLike | Workload | Attention | Model) else named:
        if isinstance(item, Attention) or (isinstance(item, str) and item.strip().startswith(PREFIX)):
            selection.named_attention.append(Attention.parse(str(item)))
            selection.attention[selection.named_attention[-1]] += 1
            continue
        format_name, source = _split(item)
        if isinstance(source, Workload):
            shapes = Counter([source])
        elif format_name and re.fullmatch(r"[-0-9]*([xX×][-0-9]*)*", str(source)):
            shapes = Counter([Workload.parse(str(item))])
        elif format_name and (preset := PRESETS.get(str(source).lower())):
            shapes = Counter({Workload(Format.parse(format_name), *shape): n for shape, n in preset.shapes().items()})
            selection.has_model = True
        else:
            _add_model(selection, source if isinstance(source, Model) else _read(source, format_name), targets)
            continue
        for workload in shapes:
            for target in targets:
                lineup(target, workload.format)
            if format_name and format_name.upper() in GGUF_TYPES:
                selection.gguf_types[workload] = format_name
        selection.layers += shapes
    if not (selection.layers or selection.attention):
        reasons = Counter(uncovered.reason for _, uncovered in selection.uncovered)
        raise TmacError(
            f"no layer has a kernel: {reasons.most_common(1)[0][0]}"
            if reasons
            else "there are no layers: give a workload, such as w2g128z:4096x4096"
        )
    return selection


def _split(item: PathLike | Workload | Model) -> tuple[str | None, PathLike | Workload | Model]:
    if not isinstance(item, str) or ":" not in item or _is_path(item):
        return None, item
    format_name, _, rest = item.strip().partition(":")
    try:
        Format.parse(format_name)
    except TmacError:
        if _is_place(format_name):  # as in owner/repo:Q4_K_M
            return None, item
        raise
    return format_name, rest


def _is_path(text: str) -> bool:
    """Whether it exists, or starts with one of Windows' drives."""
    return os.path.exists(text) or bool(os.path.splitdrive(text)[0])  # noqa: PTH110 (long names don't raise)


def _is_place(text: str) -> bool:
    """Whether it may be a model's path or id."""
    return "/" in text or os.sep in text or _is_path(text)


def _read(source: PathLike, format_name: str | None) -> Model:
    if isinstance(source, str) and not (_is_place(source) or _is_place(source.rpartition(":")[0])):
        if source.lower() in PRESETS:
            raise TmacError(f"the preset {source} needs a format, as in w2g128z:{source}")
        raise TmacError(
            f"{source!r} is no shape, preset, file or Hugging Face id: write FORMAT:OUTPUTSxINPUTS "
            f"(w2g128z:4096x4096), or FORMAT:PRESET with one of {', '.join(PRESETS)}"
        )
    return read_model(source, format_name)


def _add_model(selection: Selection, model: Model, targets: Sequence[Target]) -> None:
    typed, model = model.as_stored().layers, model.in_true_formats()
    covered = []
    for name, layer in model.layers.items():
        if refusal := _refusal(layer.format, targets):
            selection.uncovered.append((name, Uncovered(refusal, layer.nbytes)))
        else:
            covered.append(name)
            selection.layers[Workload(layer.format, layer.outputs, layer.inputs)] += 1
    # llama.cpp applies a layer's factor or rotation itself, so the plug-in needs kernels for the matrix as stored.
    for name, layer in model.as_stored().layers.items():
        if layer != model.layers.get(name) and not _refusal(layer.format, targets):
            selection.layers[Workload(layer.format, layer.outputs, layer.inputs)] += 1
        if layer != typed[name] and not _refusal(typed[name].format, targets):
            selection.wider[Workload(typed[name].format, layer.outputs, layer.inputs)] += 1
    for (heads, key_heads, *sizes), count in heads_of(model.file).items():
        with contextlib.suppress(TmacError):  # llama.cpp keeps the attention that has no kernel
            selection.attention[Attention(Cache(*(Rows("F16", size) for size in sizes)), heads, key_heads)] += count
    selection.has_model = True
    selection.models.append((model, covered))
    selection.uncovered += model.uncovered.items()
    selection.model_bytes += sum(layer.nbytes for layer in model.layers.values())
    selection.model_bytes += sum(uncovered.nbytes for uncovered in model.uncovered.values())


def _refusal(format: Format, targets: Sequence[Target]) -> str | None:
    """Why some target has no kernel for the format."""
    try:
        for target in targets:
            lineup(target, format)
    except TmacError as error:
        return str(error)
    return None
