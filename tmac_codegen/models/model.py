"""What every reader produces: a list of layers that are decoded on demand, and a list of what was left."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..runtime import Format, QuantizedWeights, TmacError
from .tensors import blame

ROW_STEP = 32  # Some formats pack along the outputs. This many fields of any width end on a 32-bit word.


@dataclass(frozen=True)
class LayerInfo:
    format: Format
    outputs: int
    inputs: int
    nbytes: int  # in the source


@dataclass(frozen=True)
class Uncovered:
    reason: str
    nbytes: int


@dataclass(frozen=True)
class Layer:
    info: LayerInfo
    file: Path
    decode: Callable[[int, int], QuantizedWeights]  # the outputs from start to stop
    bias: Callable[[], NDArray[np.float32]] | None = None
    stored: "Layer | None" = None  # the matrix as the file has it, where a factor has been folded into this one
    narrowed: "Callable[[], Layer] | None" = None  # the same in its true format, which takes reading it to find


@dataclass(frozen=True)
class Rotated:
    """A matrix that is right only for an input that has been rotated first."""

    stored: Layer


class Vector:
    """A tensor of at most one axis that is no part of a layer, such as a norm's weights."""


Entry = tuple[str, Layer | Rotated | Uncovered | Vector]

_ROTATED = "stored rotated, so it is right only in a runtime that rotates its input"


def rotated(entry: Entry) -> Entry:
    name, layer = entry
    return (name, Rotated(layer.stored or layer)) if isinstance(layer, Layer) else entry


class Model(Mapping[str, QuantizedWeights]):
    """Tensor name -> weights. Each access decodes from the file again, so memory holds only what the caller keeps."""

    def __init__(self, file: Path, entries: Iterable[Entry]) -> None:
        self.file = file
        self.uncovered: dict[str, Uncovered] = {}
        self.vectors: list[str] = []
        self._layers: dict[str, Layer] = {}
        self._stored: dict[str, Layer] = {}
        for name, entry in entries:
            if name in self._layers or name in self.uncovered:
                raise TmacError(f"{file}: two matrices are named {name!r}")
            if isinstance(entry, Layer):
                self._layers[name], self._stored[name] = entry, entry.stored or entry
            elif isinstance(entry, Rotated):
                self.uncovered[name] = Uncovered(_ROTATED, entry.stored.info.nbytes)
                self._stored[name] = entry.stored
            elif isinstance(entry, Vector):
                self.vectors.append(name)
            else:
                self.uncovered[name] = entry
        self.layers = {name: layer.info for name, layer in self._layers.items()}

    def __getitem__(self, name: str) -> QuantizedWeights:
        return self.rows(name, 0, self._layers[name].info.outputs)

    def __contains__(self, name: object) -> bool:  # Mapping's would decode the layer
        return name in self._layers

    def __iter__(self) -> Iterator[str]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)

    def __repr__(self) -> str:
        return f"<Model {self.file}: {len(self)} layers, {len(self.uncovered)} uncovered>"

    def rows(self, name: str, start: int, stop: int) -> QuantizedWeights:
        """Outputs `start` to `stop`, in the whole layer's format. As in a slice, `stop` may lie past the end."""
        layer = self._layers[name]
        format, outputs = layer.info.format, layer.info.outputs
        with blame(layer.file, name):
            if start % ROW_STEP or not 0 <= start < min(stop, outputs):
                raise TmacError(
                    f"rows {start} to {stop} must start at a multiple of {ROW_STEP} and hold some of the {outputs}"
                )
            weights = layer.decode(start, min(stop, outputs))
            if weights.format != format and not weights.fits(format):
                raise TmacError(f"its values need {weights.format}, but it was listed as {format}")
        weights.format = format
        return weights

    def as_stored(self) -> "Model":
        """The matrices as the file has them, for a runtime that applies their factors and rotations itself."""
        left = {name: entry for name, entry in self.uncovered.items() if name not in self._stored}
        return Model(self.file, [*self._stored.items(), *left.items(), *((name, Vector()) for name in self.vectors)])

    def in_true_formats(self) -> "Model":
        """The same values, without the bits and the repeated scales that a GGUF tensor's type has and doesn't need."""

        def narrowed(layer: Layer) -> Layer:
            return layer.narrowed() if layer.narrowed else layer

        if all(narrowed(layer).info == layer.info for layer in self._stored.values()):
            return self
        entries: list[Entry] = [(name, narrowed(layer)) for name, layer in self._layers.items()]
        for name, left in self.uncovered.items():
            entries.append((name, Rotated(narrowed(self._stored[name])) if name in self._stored else left))
        return Model(self.file, [*entries, *((name, Vector()) for name in self.vectors)])

    def is_as_stored(self, name: str) -> bool:
        """Whether no factor has been folded into a layer."""
        return self._layers[name].stored is None

    def bias(self, name: str) -> NDArray[np.float32] | None:
        read = self._layers[name].bias
        return None if read is None else read()
