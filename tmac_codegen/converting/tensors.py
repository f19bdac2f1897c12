"""The type and the bytes of each GGUF tensor, a few rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import gguf
import numpy as np
from numpy.typing import NDArray

from ..models.bit_fields import Bytes
from ..models.model import ROW_STEP
from ..models.tensors import NUMPY_TYPES
from ..runtime import QuantizedWeights, TmacError
from . import blocks
from .architectures import Architecture
from .placing import Place, Source, vector

_WEIGHTS_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class FileTensor:
    place: Place
    type: str
    factor: float = 1  # by which its blocks' scales are divided, and which a tensor NAME.scale holds
    paired_rows: int = 0  # the size of a head, if its two halves are to be interleaved

    @property
    def nbytes(self) -> int:
        block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[self.type]]
        return math.prod(self.place.shape) // block * block_bytes

    def write(self, put: Callable[[Bytes], None]) -> float:
        """Hands over its bytes in order. Returns the NMSE that float16 scales bring, which is usually 0."""
        errors = 0.0
        for source, start, stop in self.spans():
            rows = source.rows(start, stop)
            if isinstance(rows, QuantizedWeights):
                try:
                    raw, squares = blocks.encode(rows, self.type, self.factor)
                except TmacError as error:
                    raise TmacError(f"tensor {source.name!r}: {error}") from None
                errors += squares
            else:
                raw = rows.astype(NUMPY_TYPES[self.type]).reshape(len(rows), -1).view(np.uint8)
            if self.paired_rows:
                raw = raw.reshape(-1, 2, self.paired_rows // 2, raw.shape[1]).swapaxes(1, 2)
            put(raw.ravel())
        return errors and errors / self._sum_of_squares()

    def spans(self) -> Iterator[tuple[Source, int, int]]:
        whole = math.lcm(ROW_STEP, self.paired_rows or 1)
        for source in self.place.sources:
            step = whole * max(1, _WEIGHTS_AT_ONCE // (whole * math.prod(source.shape[1:])))
            yield from ((source, start, start + step) for start in range(0, source.shape[0], step))

    def _sum_of_squares(self) -> float:
        parts = (_quantised(*span).dequantize() for span in self.spans())
        return sum(float(np.square(part, dtype=np.float64).sum()) for part in parts)


def file_tensors(place: Place, architecture: Architecture, head_size: int, is_bitnet: bool) -> list[FileTensor]:
    """The tensor for a place, and then any that holds its factor."""
    paired_rows = head_size if architecture.pairs_neighbours and place.kind in ("attn_q", "attn_k") else 0
    if dtype := place.sources[0].dtype:
        return [_narrowest(FileTensor(place, dtype, paired_rows=paired_rows))]
    samples = [_quantised(source, 0, ROW_STEP) for source in place.sources]
    takes_factor = place.kind in architecture.factors
    try:
        type_name = blocks.exact_type(samples)
        factors = [blocks.common_factor(sample, is_bitnet and takes_factor) for sample in samples]
        if set(factors) != {1} and not takes_factor:
            raise TmacError("it has a global scale, and llama.cpp's graph has no place for that")
    except TmacError as error:
        raise TmacError(f"tensor {place.sources[0].name!r}: {error}") from None
    tensors = [FileTensor(place, type_name, factors[0], paired_rows)]
    if factors[0] != 1:
        tensors.append(constant(place.name.replace(".weight", ".scale"), np.array(factors, np.float32)))
    return tensors


def _narrowest(tensor: FileTensor) -> FileTensor:
    """Quantisers that work in float32 save the embedding so, which doubles the time of a tied head for nothing."""
    if tensor.type == "F32" and tensor.place.kind in ("token_embd", "output"):
        for name in ("F16", "BF16"):
            parts = (np.asarray(source.rows(start, stop)) for source, start, stop in tensor.spans())
            with np.errstate(over="ignore"):
                if all(np.array_equal(part.astype(NUMPY_TYPES[name]).astype(np.float32), part) for part in parts):
                    return replace(tensor, type=name)
    return tensor


def constant(name: str, values: NDArray[np.float32]) -> FileTensor:
    return FileTensor(Place(name, values.shape, [vector(name, values)]), "F32")


def _quantised(source: Source, start: int, stop: int) -> QuantizedWeights:
    rows = source.rows(start, stop)
    assert isinstance(rows, QuantizedWeights)
    return rows
