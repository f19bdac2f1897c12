"""Packs a model's weights into one file, a few rows at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..library.linking import link
from ..models import Model
from ..planning.contents import Entry
from ..runtime import store
from ..runtime.abi import HEADER_BYTES
from ..runtime.layout import Layout
from ..runtime.library import Library
from ..runtime.packed import Packed
from ..runtime.weights import rounding_error
from ..targets import Target

_WEIGHTS_AT_ONCE = 1 << 23

Sums = dict[str, NDArray[np.float64]]  # of each layer's `QuantizedWeights.rounding`


class Rounding(NamedTuple):
    """The NMSE of the weights that were rounded from dense ones."""

    overall: float
    by_layer: dict[str, float]


def packer(target: Target, layouts: Iterable[Layout]) -> Library:
    """A library with no kernels, which packs for a target whether or not this CPU can run it."""
    entries = [Entry(target.emulation(), layout, []) for layout in layouts]
    return Library.in_memory(link(entries, "tmac", static=False))


def write(
    path: Path, library: Library, model: Model, names: Sequence[str], progress: Callable[[int], object]
) -> Rounding | None:
    """`progress` is given the bytes of the model as they are done. Returns what rounding dense layers lost."""
    sums: Sums = {}
    with store.writing(path, names, library.layouts.values()) as writer:
        for name in names:
            layer, chunks = model.layers[name], _chunks(library, model, name, sums)
            first = next(chunks)
            blocks = (chunk.data[HEADER_BYTES:] for chunk in itertools.chain([first], chunks))
            whole = replace(first, outputs=layer.outputs, bias=model.bias(name))
            writer.add(name, whole, itertools.chain([first.header_for(layer.outputs)], blocks))
            progress(layer.nbytes)
    errors = {name: rounding_error(layer[None]) for name, layer in sums.items()}
    return Rounding(rounding_error(np.stack(list(sums.values()))), errors) if sums else None


def _chunks(library: Library, model: Model, name: str, sums: Sums) -> Iterator[Packed]:
    """Blocks don't depend on one another, so the chunks' blocks, end to end, are the layer's."""
    layer = model.layers[name]
    rows = max(1, _WEIGHTS_AT_ONCE // layer.inputs // 64) * 64
    for start in range(0, layer.outputs, rows):
        weights = model.rows(name, start, min(start + rows, layer.outputs))
        if weights.rounding is not None:
            sums[name] = sums.get(name, 0) + weights.rounding.sum(0)
        yield library.packed(weights, format=layer.format)
