"""Lists a GGUF model's matrices in a file of packed weights, so that the plug-in can map them and skip packing."""

import math
from dataclasses import dataclass
from pathlib import Path

from ..models import Model
from ..models.folders import parts
from ..models.gguf_header import open_gguf
from ..runtime.formats import GGUF_TYPES
from ..runtime.store import Stored
from .fingerprint import fingerprint


@dataclass(frozen=True)
class StoredMatrix:
    type: str
    outputs: int
    inputs: int
    source: int  # the fingerprint of its bytes in the model
    packed: int  # and of those in the file
    layer: int  # its place among the file's


def stored_matrices(model: Model, weights: Path) -> list[StoredMatrix]:
    """None for another kind of model, which llama.cpp can't load."""
    with model.file.open("rb") as file:
        if file.read(4) != b"GGUF":
            return []
    stored, found = Stored(weights), []
    places = {name: place for place, name in enumerate(stored)}
    for part in parts(model.file.name):
        for tensor in open_gguf(model.file.with_name(part)).tensors:
            if tensor.dtype not in GGUF_TYPES or len(tensor.shape) < 2 or not tensor.nbytes:
                continue
            *experts, outputs, inputs = tensor.shape
            for expert, blocks in enumerate(tensor.read().reshape(math.prod(experts), -1)):
                name = f"{tensor.name}.{expert}" if experts else tensor.name
                if name in stored and model.is_as_stored(name):
                    prints = fingerprint(blocks), fingerprint(stored[name].data)
                    found.append(StoredMatrix(tensor.dtype, outputs, inputs, *prints, places[name]))
    return found
