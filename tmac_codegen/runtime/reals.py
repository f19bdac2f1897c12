"""The floating-point types of scales. numpy has no bfloat16, and the runtime has only numpy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .formats import Real


def to_bits(values: NDArray[Any], real: Real) -> NDArray[Any]:
    """The bit patterns of the values, rounded to nearest."""
    if real == "float16":
        with np.errstate(over="ignore"):
            return values.astype(np.float16).view(np.uint16)
    word = values.astype(np.float32).view(np.uint32)
    return word if real == "float32" else ((word + 0x7FFF + (word >> 16 & 1)) >> 16).astype(np.uint16)


def from_bits(bits: NDArray[Any], real: Real) -> NDArray[np.float32]:
    if real == "float16":
        return bits.astype(np.uint16).view(np.float16).astype(np.float32)
    return (bits.astype(np.uint32) << (16 if real == "bfloat16" else 0)).view(np.float32)


def rounded(values: NDArray[Any], real: Real) -> NDArray[np.float32]:
    return from_bits(to_bits(values, real), real)


def is_exact(values: NDArray[Any], real: Real) -> bool:
    return real == "float32" or np.array_equal(rounded(values, real), values)
