"""Quantised weights in ggml's blocks, with the same values.

A group's scale is repeated in each of its blocks, and its zero point is folded into the codes, which may widen them:

    scale * (code - zero)  =  scale * ((code - zero + middle) - middle)
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..models.bit_fields import Bytes
from ..models.ggml_blocks import join
from ..models.ggml_types import TYPES
from ..quantizing import quantize
from ..runtime import QuantizedWeights, TmacError

_BLOCK = 32  # the inputs that share a scale in the plain types


def exact_type(samples: Sequence[QuantizedWeights]) -> str:
    """The smallest type that holds each of some matrices, given a few rows of each."""
    for sample in samples:
        _require_blocks(sample)
    for name in ("TQ2_0", "Q4_0", "Q5_0", "Q8_0", "Q4_1", "Q5_1", "MXFP4", "NVFP4"):
        if all(_holds(name, sample) for sample in samples):
            return name
    formats = " and ".join(sorted({str(sample.format) for sample in samples}))
    raise TmacError(f"no GGUF type holds {formats} exactly. {_cost_of_rounding(samples[0], 'Q8_0')}")


def common_factor(sample: QuantizedWeights, has_one_scale: bool) -> float:
    """What a matrix's blocks can't hold of its scales, and a tensor NAME.scale can."""
    if sample.factors is not None:
        return float(sample.factors[0]) / TYPES["NVFP4"].factor
    scale = sample.scales[0, 0]
    return float(scale) if has_one_scale and _as_float16(sample.scales)[0, 0] != scale else 1.0


def encode(weights: QuantizedWeights, type_name: str, factor: float) -> tuple[Bytes, float]:
    """The blocks of each row, and the sum of the squares of the errors that float16 scales bring to the weights."""
    kind = TYPES[type_name]
    if kind.codebook:
        if weights.factors is not None and (weights.factors != np.float32(factor * kind.factor)).any():
            raise TmacError("its outputs have different global scales, and GGUF has one for a matrix")
        codes, reals, error = weights.codes, {"scales": weights.scales}, 0.0
    else:
        group = np.arange(0, weights.inputs, kind.inputs) // weights.group_size  # of each block
        codes = _folded_codes(weights, type_name, group)
        exact = {"scales": weights.scales.take(group, 1) / np.float32(factor)}
        if weights.offsets is not None:
            exact["offsets"] = weights.offsets.take(group, 1)
        reals = {name: _as_float16(values) for name, values in exact.items()}
        error = _squared_error(codes, kind.zero, exact, reals) * factor**2
    count = weights.outputs * weights.inputs // kind.inputs
    arrays = {name: values.reshape(count, -1) for name, values in {"codes": codes, **reals}.items()}
    return join(kind, arrays).reshape(weights.outputs, -1), error


def _require_blocks(sample: QuantizedWeights) -> None:
    if sample.inputs % _BLOCK:
        raise TmacError(f"it has {sample.inputs} inputs, and GGUF's quantised types need a multiple of {_BLOCK}")
    if sample.order is not None:
        nearest = "Q4_0" if sample.bits <= 4 else "Q8_0"
        raise TmacError(
            "it was quantised with act-order, so the inputs that share a scale are scattered, which llama.cpp can't "
            f"follow. {_cost_of_rounding(sample, nearest)} Use a checkpoint without desc_act, or with static groups"
        )


def _cost_of_rounding(sample: QuantizedWeights, type_name: str) -> str:
    return (
        f"Rounding it again, to {type_name}, would add an NMSE of {quantize(sample.dequantize(), type_name).error:.1e}."
    )


def _holds(type_name: str, sample: QuantizedWeights) -> bool:
    kind, format = TYPES[type_name], sample.format
    if sample.inputs % kind.inputs:
        return False
    if kind.codebook or sample.codebook is not None:
        return format == kind.format and np.array_equal(np.asarray(sample.codebook), np.asarray(kind.codebook))
    if format.group % kind.inputs or format.offsets != kind.format.offsets or format.zeros == "real":
        return False
    top = (1 << format.bits) - 1
    zeros = (0, top) if isinstance(sample.zeros, np.ndarray) else (sample.zeros,)
    return all(zero % 1 == 0 and 0 <= kind.zero - zero < (1 << kind.format.bits) - top for zero in zeros)


def _folded_codes(weights: QuantizedWeights, type_name: str, group: NDArray[np.intp]) -> Bytes:
    kind = TYPES[type_name]
    zeros = np.broadcast_to(weights.zeros, weights.scales.shape).take(group, 1)
    shifts = (kind.zero - zeros).astype(np.uint8)
    return np.asarray(weights.codes.reshape(weights.outputs, -1, kind.inputs) + shifts[..., None], np.uint8)


def _as_float16(values: NDArray[np.float32]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        return values.astype(np.float16).astype(np.float32)


def _squared_error(
    codes: Bytes, zero: float, exact: dict[str, NDArray[np.float32]], rounded: dict[str, NDArray[np.float32]]
) -> float:
    if all(np.array_equal(exact[name], rounded[name]) for name in exact):
        return 0.0
    for name, values in rounded.items():
        if not np.isfinite(values).all():
            raise TmacError(f"its {name} reach {np.abs(exact[name]).max():g}, and GGUF's float16 ends at 65504")
    change = {name: (rounded[name] - exact[name]).astype(np.float64)[..., None] for name in exact}
    return float(np.square(change["scales"] * (codes - np.float64(zero)) + change.get("offsets", 0)).sum())
