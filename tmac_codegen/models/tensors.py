"""A stored array, whatever its container, and errors that say where they arose."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..runtime import TmacError
from ..runtime.formats import Real

REALS: dict[str, Real] = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}
NUMPY_TYPES: dict[str, Any] = {"BOOL": bool, "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn}
NUMPY_TYPES |= {f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)}
NUMPY_TYPES |= {f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)}

Index = tuple[slice, ...]


@contextmanager
def blame(file: Path, tensor: str | None = None) -> Iterator[None]:
    """Put the file and the tensor in front of any error."""
    try:
        yield
    except (TmacError, OSError) as error:
        place = f"{file}" if tensor is None else f"{file}: tensor {tensor!r}"
        raise TmacError(f"{place}: {getattr(error, 'strerror', None) or error}") from None


@dataclass(frozen=True)
class Tensor:
    name: str
    file: Path
    dtype: str  # as safetensors and GGUF spell it: F16, I32, Q4_0
    shape: tuple[int, ...]
    nbytes: int
    load: Callable[[Index], NDArray[Any]]

    def read(self, *index: slice) -> NDArray[Any]:
        """Only the part named by a slice of each leading axis."""
        return self.load(index)

    def floats(self, *index: slice) -> NDArray[np.float32]:
        with np.errstate(invalid="ignore"):  # a signalling NaN
            return np.array(self.load(index), np.float32)

    def columns(self, start: int, stop: int) -> NDArray[np.float32]:
        """As rows of floats."""
        return self.floats(slice(None), slice(start, stop)).T

    def expect(self, *dtypes: str, shape: tuple[int, ...] | None = None, axes: int | None = None) -> "Tensor":
        if self.dtype not in dtypes:
            raise TmacError(f"{self.name!r} holds {self.dtype}, not {' or '.join(dtypes)}")
        if shape is not None and self.shape != shape:
            raise TmacError(f"{self.name!r} has shape {self.shape}, but the config and the other tensors need {shape}")
        if 0 in self.shape or axes not in (None, len(self.shape)):
            raise TmacError(f"{self.name!r} has shape {self.shape}, which is empty or has the wrong number of axes")
        return self


def take_bias(
    tensors: dict[str, Tensor], weight: str, shape: tuple[int, ...]
) -> Callable[[int], Callable[[], NDArray[np.float32]] | None]:
    """Remove a weight's bias from `tensors`. `result(expert)` is a function that reads it, or None with no bias."""
    name = weight.removesuffix("weight") + "bias"
    if not weight.endswith("weight") or name not in tensors:
        return lambda expert: None
    bias = tensors.pop(name).expect(*REALS, shape=shape)
    return lambda expert: lambda: bias.floats().reshape(-1, shape[-1])[expert]
