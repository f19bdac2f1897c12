"""Tells damaged or different bytes from the expected ones. c/fingerprint.h is the same, and runs as a model loads."""

import numpy as np
from numpy.typing import NDArray

_STEP, _FACTOR = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
_BYTES_AT_ONCE = 1 << 18


def fingerprint(data: bytes | NDArray[np.uint8]) -> int:
    view = memoryview(data).cast("B")  # type: ignore[arg-type]
    total = len(view)
    for start in range(0, len(view), _BYTES_AT_ONCE):
        chunk = bytes(view[start : start + _BYTES_AT_ONCE])
        words = np.frombuffer(chunk + bytes(-len(chunk) % 8), "<u8")
        places = np.arange(start // 8, start // 8 + len(words), dtype=np.uint64)
        words = (words + places * _STEP) * _FACTOR
        total += int(((words ^ words >> np.uint64(32)) * _FACTOR).sum())
    return total % 2**64
