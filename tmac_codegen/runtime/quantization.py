"""Round-to-nearest quantisation of dense weights."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import reals
from .errors import TmacError
from .formats import Format
from .weights import QuantizedWeights, as_floats

Floats = NDArray[np.float32]

_TERNARY = {"TQ1_0", "TQ2_0", "Q2_0"}  # GGUF types whose zero point is 1, not 2


def quantize(dense: ArrayLike, format: str | Format) -> QuantizedWeights:
    """Round (outputs, inputs) floats to the nearest value that `format` can hold, group by group."""
    ternary = str(format).upper() in _TERNARY
    format = Format.parse(format)
    if format.codebook:
        raise TmacError(f"{format} has a codebook, and `quantize` chooses none: pass yours to QuantizedWeights")
    values = as_floats("dense weights", dense)
    if values.ndim != 2 or not values.size:
        raise TmacError(f"dense weights have shape {values.shape}: they must be (outputs, inputs), and not empty")
    if not np.isfinite(values).all():
        raise TmacError("there is a NaN or an infinity in the dense weights")
    inputs = values.shape[1]
    size = min(format.group or inputs, inputs)
    starts, group = np.arange(0, inputs, size), np.arange(inputs) // size
    low, high = np.minimum.reduceat(values, starts, 1), np.maximum.reduceat(values, starts, 1)
    top = (1 << format.bits) - 1

    offsets = None
    if format.zeros != "constant" or (format.offsets and format.super_group):
        low, high = np.minimum(low, 0), np.maximum(high, 0)  # zero must be in range
    if format.zeros != "constant" or format.offsets:
        scales, zeros = (high - low) / top, np.zeros_like(low)
        if format.offsets:
            offsets = low if format.zeros == "constant" else np.zeros_like(low)
    else:
        zeros = np.full_like(low, 1 if ternary else format.middle)
        if format.bits == 1:
            scales = 2 * np.add.reduceat(np.abs(values), starts, 1) / np.bincount(group).astype(np.float32)
        elif ternary or (format.super_group and not format.sub_signed):
            scales = np.maximum(high, -low) / (1 if ternary else top - zeros)
        else:  # There is one more code below the zero point than above it: the scale's sign gives it to the extreme.
            scales = np.where(high > -low, high, low) / -zeros

    kept_scales, sub_scales, scales = _store(scales, format)
    kept_offsets, sub_offsets = None, None
    if offsets is not None:
        kept_offsets, sub_offsets, offsets = _store(offsets, format)
        values = values - offsets.take(group, 1)
    if format.zeros != "constant":
        zeros = np.clip(_ratio(-low, scales), 0, top)
        zeros = np.rint(zeros) if format.zeros == "integer" else reals.rounded(zeros, format.real)
    codes = np.rint(_ratio(values, scales.take(group, 1)) + zeros.take(group, 1))
    weights = QuantizedWeights(
        np.clip(codes, 0, 2 if ternary else top).astype(np.uint8),
        kept_scales,
        format.bits,
        format.group,
        zeros[0, 0] if format.zeros == "constant" else zeros,
        kept_offsets,
        sub_scales=sub_scales,
        sub_offsets=sub_offsets,
        sub_bits=format.sub_bits,
        super_group=format.super_group,
    )
    weights.format = format  # even where these values happen to fit a smaller one
    return weights


def _ratio(above: Floats, below: Floats) -> Floats:
    ratio = np.zeros_like(above)
    np.divide(above, below, out=ratio, where=below != 0)
    return ratio


def _store(wanted: Floats, format: Format) -> tuple[Floats, NDArray[Any] | None, Floats]:
    """Each group's scale or offset as the format keeps it: the real, the sub-scale, and their product."""
    if not format.super_group:
        real = _rounded(wanted, format)
        return real, None, real
    count, (lowest, highest) = format.super_group // format.group, format.sub_range
    starts = np.arange(0, wanted.shape[1], count)
    low, high = np.minimum.reduceat(wanted, starts, 1), np.maximum.reduceat(wanted, starts, 1)
    real = _rounded(np.where(high > -low, high, low) / np.float32(lowest or highest), format)
    spread = real.take(np.arange(wanted.shape[1]) // count, 1)
    sub = np.clip(np.rint(_ratio(wanted, spread)), lowest, highest)
    return real, sub.astype(np.int8 if format.sub_signed else np.uint8), spread * sub


def _rounded(values: NDArray[Any], format: Format) -> Floats:
    stored, largest = reals.rounded(values, format.real), float(np.abs(values).max())
    # Below 2**-20, float16 keeps fewer than four bits of a scale.
    if not np.isfinite(stored).all() or (format.real == "float16" and 0 < largest < 2**-20):
        raise TmacError(
            f"these weights need scales near {largest:.3g}, which {format.real} can't hold: "
            "end the format's name in -f32"
        )
    return stored
