"""Gives each of a checkpoint's tensors its place in llama.cpp's graph, and checks that they fill it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from ..models.settings import setting
from ..models.tensors import REALS
from ..models.whole import WholeCheckpoint
from ..runtime import QuantizedWeights, TmacError
from .architectures import Architecture
from .dimensions import Dimensions

Rows = QuantizedWeights | NDArray[Any]

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
_COMPUTED = re.compile(r"rotary_emb\.inv_freq$")  # older releases of transformers saved it
_EXPERT = re.compile(r"(?<=\.experts)\.([0-9]+)(?=\.)|(?<=\.weight)\.([0-9]+)$")  # a module's number, or MLX's stack
# To the spellings that the gguf package knows.
_RESPELLINGS = {
    ".block_sparse_moe.": ".mlp.",
    ".switch_mlp.": ".experts.",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
    ".attn_sub_norm.": ".inner_attn_ln.",
    ".ffn_sub_norm.": ".ffn_layernorm.",
}
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Source:
    """A matrix or a vector of the checkpoint."""

    name: str
    shape: tuple[int, ...]
    dtype: str | None  # None if it is quantised
    rows: Callable[[int, int], Rows]


@dataclass(frozen=True)
class Place:
    """A tensor of the GGUF file."""

    name: str
    shape: tuple[int, ...]
    sources: list[Source]  # one for each expert

    @property
    def kind(self) -> str:
        return self.name.split(".")[-2]


def vector(name: str, values: NDArray[np.float32]) -> Source:
    return Source(name, values.shape, "F32", lambda start, stop: values[start:stop])


def place_tensors(checkpoint: WholeCheckpoint, architecture: Architecture, dimensions: Dimensions) -> list[Place]:
    shapes, optional = _graph(architecture, dimensions)
    names = gguf.get_tensor_name_map(architecture.gguf, dimensions.blocks)
    found: dict[str, dict[int, Source]] = defaultdict(dict)
    for source in _sources(checkpoint):
        plain, expert = _without_expert(source.name)
        name = names.get_name(plain, (".weight", ".bias"))
        if name in shapes and expert not in found[name]:
            found[name][expert] = source
        elif not _is_zero_bias(source):  # AutoGPTQ gives one to every layer
            raise TmacError(f"llama.cpp's graph has no place for {source.name!r}, so it would run another model")
    _settle_head(found, architecture, setting(checkpoint.config, "tie_word_embeddings", bool, False))
    if missing := [name for name in shapes if name not in found and name not in optional]:
        raise TmacError(f"it has no tensor for {missing[0]}, which llama.cpp's graph needs")
    return [_filled(name, shape, found[name]) for name, shape in shapes.items() if name in found]


def _graph(architecture: Architecture, dimensions: Dimensions) -> tuple[dict[str, tuple[int, ...]], set[str]]:
    """The shape of each tensor that the graph can take, and the names of those that it can do without."""
    shapes = {f"{kind}.weight": dimensions.shape(kind) for kind in ("token_embd", "output_norm", "output")}
    for block in range(dimensions.blocks):
        shapes |= {f"blk.{block}.{kind}.weight": dimensions.shape(kind) for kind in architecture.block}
        shapes |= {f"blk.{block}.{kind}.bias": dimensions.shape(kind)[:1] for kind in architecture.biases}
    return shapes, {_HEAD, *(name for name in shapes if name.endswith(".bias"))}


def _sources(checkpoint: WholeCheckpoint) -> Iterator[Source]:
    model = checkpoint.quantised
    for name, layer in model.layers.items():
        yield Source(name, (layer.outputs, layer.inputs), None, partial(model.rows, name))
        if (bias := model.bias(name)) is not None and bias.any():
            yield vector(name.replace(".weight", ".bias"), bias)
    for name, tensor in checkpoint.others.items():
        if not _COMPUTED.search(name):
            yield Source(name, tensor.shape, tensor.dtype, partial(_read, tensor.read))


def _read(read: Callable[[slice], NDArray[Any]], start: int, stop: int) -> NDArray[Any]:
    return read(slice(start, stop))


def _without_expert(name: str) -> tuple[str, int]:
    for theirs, ours in _RESPELLINGS.items():
        name = name.replace(theirs, ours)
    found = _EXPERT.search(name)
    return _EXPERT.sub("", name), int(found[1] or found[2]) if found else 0


def _is_zero_bias(source: Source) -> bool:
    return source.name.endswith(".bias") and len(source.shape) == 1 and not np.any(_dense(source, 0, source.shape[0]))


def _dense(source: Source, start: int, stop: int) -> NDArray[Any]:
    rows = source.rows(start, stop)
    return rows.dequantize() if isinstance(rows, QuantizedWeights) else rows


def _are_equal(one: Source, other: Source) -> bool:
    spans = ((start, start + _ROWS_AT_ONCE) for start in range(0, one.shape[0], _ROWS_AT_ONCE))
    return one.shape == other.shape and all(np.array_equal(_dense(one, *span), _dense(other, *span)) for span in spans)


def _settle_head(found: dict[str, dict[int, Source]], architecture: Architecture, tied: bool) -> None:
    """With no head in the file, most graphs multiply by the embedding."""
    if _EMBEDDING not in found:
        return
    if _HEAD in found and _are_equal(found[_HEAD][0], found[_EMBEDDING][0]):
        del found[_HEAD]
    elif _HEAD not in found and not (tied or architecture.tied_head):
        raise TmacError("it has no lm_head.weight, and its config doesn't set tie_word_embeddings")
    if _HEAD in found and architecture.tied_head:
        raise TmacError("llama.cpp's graph has no place for 'lm_head.weight', and would use the embedding instead")
    if _HEAD not in found and architecture.tied_head is False:
        found[_HEAD] = found[_EMBEDDING]


def _filled(name: str, shape: tuple[int, ...], by_expert: dict[int, Source]) -> Place:
    count = shape[0] if len(shape) == 3 else 1
    if sorted(by_expert) != list(range(count)):
        raise TmacError(f"the config gives {name} {count} matrices, but it has those numbered {sorted(by_expert)}")
    sources = [by_expert[expert] for expert in range(count)]
    for source in sources:
        if source.shape != shape[-2:]:
            raise TmacError(f"{source.name!r} has shape {source.shape}, but the config needs {shape[-2:]}")
        if source.dtype not in (None, *REALS):
            raise TmacError(f"{source.name!r} holds {source.dtype}, not {' or '.join(REALS)}")
        if source.dtype != sources[0].dtype:
            raise TmacError(f"{source.name!r} and {sources[0].name!r} differ in type, but must share one GGUF tensor")
    if len(shape) == 1 or "ffn_gate_inp" in name:  # llama.cpp takes norms, biases and routers as float32
        sources = [replace(sources[0], dtype="F32", rows=partial(_floats, sources[0]))]
    return Place(name, shape, sources)


def _floats(source: Source, start: int, stop: int) -> NDArray[np.float32]:
    return _dense(source, start, stop).astype(np.float32)
