"""Lists a GGUF model's tensors in a file of packed weights, so that c/stored.c can map them and skip packing."""

import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..models import Model
from ..models.folders import parts
from ..models.gguf_header import open_gguf
from ..runtime.formats import GGUF_TYPES
from ..runtime.store import Stored


def stored_tensors(model: Model, weights: Path) -> Iterator[str]:
    """Rows of C. There are none for another kind of model, which llama.cpp can't load."""
    with model.file.open("rb") as file:
        if file.read(4) != b"GGUF":
            return
    stored, data = Stored(weights), np.memmap(weights, np.uint8, "r")
    index_end = 8 + int(data[:8].view("<u8")[0])
    index = json.loads(data[8:index_end].tobytes())
    for tensor in (each for part in parts(model.file.name) for each in open_gguf(model.file.with_name(part)).tensors):
        experts = tensor.shape[:-2]
        names = [f"{tensor.name}.{expert}" for expert in range(math.prod(experts))] if experts else [tensor.name]
        if tensor.dtype not in GGUF_TYPES or not tensor.nbytes:
            continue
        if not all(name in stored and model.is_as_stored(name) for name in names):
            continue
        # A stack's matrices are alike and were written in turn, so they are evenly spaced.
        first, last = (index_end + index[f"{name}/packed"]["data_offsets"][0] for name in (names[0], names[-1]))
        fields = {
            "name": '"' + "".join(f"\\{byte:03o}" for byte in tensor.name.encode()) + '"',
            "offset": first,
            "stride": (last - first) // max(len(names) - 1, 1),
            "source_crc": zlib.crc32(tensor.read().data),
            "packed_crc": zlib.crc32(data[first : last + len(stored[names[-1]].data)].data),
        }
        yield "{" + ", ".join(f".{field} = {value}" for field, value in fields.items()) + "},"
