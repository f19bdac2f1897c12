"""Quantised weights as ggml's blocks, with no value changed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf.quants import IQ4_NL
from numpy.typing import NDArray

from ..runtime import reals
from ..runtime.formats import Format
from ..runtime.weights import QuantizedWeights

Bytes = NDArray[np.uint8]


def encode(weights: QuantizedWeights) -> tuple[str, Bytes] | None:
    """The ggml type that holds these weights exactly, and their blocks as (outputs, bytes in a row), or None."""
    if weights.order is not None:
        return None
    for name, kind in _TYPES.items():
        if (fields := _fields(weights, Format.parse(name), kind)) is not None:
            return name, np.concatenate(kind.arrange(fields), axis=1).reshape(weights.outputs, -1)
    return None


def interleave(values: NDArray[np.integer[Any]], bits: int, stride: int) -> Bytes:
    """Pack rows of `bits`-bit values so that those in one byte lie `stride` apart, the first in the lowest bits.

    With 4 bits and a stride of 2:   a b c d e f g h  ->  ca db ge hf
    """
    runs = values.astype(np.uint8, copy=False).reshape(len(values), -1, 8 // bits, stride)
    packed = runs[:, :, 0].copy()
    for place in range(1, 8 // bits):
        packed |= runs[:, :, place] << (place * bits)
    return packed.reshape(len(values), -1)


@dataclass(frozen=True)
class _Fields:
    """What the blocks hold, one row for each block. A field that the type lacks has no columns."""

    codes: Bytes
    scale: Bytes  # the two bytes of a float16
    offset: Bytes
    sub_scales: Bytes  # counted from the least that the type allows
    sub_offsets: Bytes


@dataclass(frozen=True)
class _Type:
    zero: float
    arrange: Callable[[_Fields], list[Bytes]]  # a block's parts, in order
    scale_factor: float = 1  # ggml's d, as a multiple of our scale
    offset_factor: float = 1  # the K-quants subtract their dmin
    codebook: tuple[int, ...] = ()


def _fields(weights: QuantizedWeights, format: Format, kind: _Type) -> _Fields | None:
    size = format.super_group or format.group
    # Where the format has offsets, so must the weights: without them, they belong to a faster type or to none.
    if kind.codebook and not np.array_equal(np.asarray(weights.codebook), kind.codebook):
        return None
    if weights.inputs % size or weights.format.offsets != format.offsets or not weights.fits(format):
        return None
    codes, scales = weights.codes, weights.scales * np.float32(kind.scale_factor)
    zero, top = float(np.max(weights.zeros)), (1 << format.bits) - 1
    if zero == top - kind.zero != kind.zero and not kind.codebook:
        codes, scales = top - codes, -scales  # s * (c - z) = -s * ((top - c) - (top - z))
    elif zero != kind.zero:
        return None
    if not reals.is_exact(scales, "float16"):  # halving a subnormal can lose its last bit
        return None

    blocks = codes.size // size
    absent = np.empty((blocks, 0), np.uint8)

    def halves(values: NDArray[Any]) -> Bytes:
        return values.astype("<f2").reshape(blocks, 1).view(np.uint8)

    def levels(values: NDArray[Any] | None) -> Bytes:
        if values is None:
            return absent
        return (values.astype(np.int16) - format.sub_range[0]).astype(np.uint8).reshape(blocks, -1)

    return _Fields(
        codes.reshape(blocks, size),
        halves(scales),
        absent if weights.offsets is None else halves(weights.offsets * kind.offset_factor),
        levels(weights.sub_scales),
        levels(weights.sub_offsets),
    )


def _q2_k(block: _Fields) -> list[Bytes]:
    levels = interleave(np.hstack([block.sub_scales, block.sub_offsets]), 4, 16)
    return [levels, interleave(block.codes, 2, 32), block.scale, block.offset]


def _q3_k(block: _Fields) -> list[Bytes]:
    return [
        interleave(block.codes >> 2, 1, 32),
        interleave(block.codes & 3, 2, 32),
        interleave(block.sub_scales & 15, 4, 8),
        interleave(block.sub_scales >> 4, 2, 4),
        block.scale,
    ]


def _six_bit_levels(block: _Fields) -> list[Bytes]:
    """Groups 0 to 3 have a byte for each 6-bit level. Groups 4 to 7 use the two spare bits of those, and a nibble."""
    early = np.hstack([block.sub_scales[:, :4], block.sub_offsets[:, :4]])
    late = np.hstack([block.sub_scales[:, 4:], block.sub_offsets[:, 4:]])
    topped = (early | (late >> 4 << 6)).astype(np.uint8)
    return [block.scale, block.offset, topped, interleave(late & 15, 4, 4)]


def _q5_k(block: _Fields) -> list[Bytes]:
    return [*_six_bit_levels(block), interleave(block.codes >> 4, 1, 32), interleave(block.codes & 15, 4, 32)]


def _q5(block: _Fields) -> list[Bytes]:
    return [block.scale, block.offset, interleave(block.codes >> 4, 1, 1), interleave(block.codes & 15, 4, 16)]


def _q6_k(block: _Fields) -> list[Bytes]:
    return [
        interleave(block.codes & 15, 4, 64),
        interleave(block.codes >> 4, 2, 32),
        block.sub_scales ^ np.uint8(128),
        block.scale,
    ]


def _iq4_xs(block: _Fields) -> list[Bytes]:
    levels = interleave(block.sub_scales >> 4, 2, 1), interleave(block.sub_scales & 15, 4, 1)
    return [block.scale, *levels, interleave(block.codes, 4, 16)]


_TYPES = {
    "Q1_0": _Type(0.5, lambda block: [block.scale, interleave(block.codes, 1, 1)], scale_factor=0.5),
    "Q2_0": _Type(1, lambda block: [block.scale, interleave(block.codes, 2, 1)]),
    "TQ2_0": _Type(1, lambda block: [interleave(block.codes, 2, 32), block.scale]),
    "Q4_0": _Type(8, lambda block: [block.scale, interleave(block.codes, 4, 16)]),
    "Q4_1": _Type(0, lambda block: [block.scale, block.offset, interleave(block.codes, 4, 16)]),
    "Q2_K": _Type(0, _q2_k, offset_factor=-1),
    "Q3_K": _Type(4, _q3_k),
    "Q4_K": _Type(0, lambda block: [*_six_bit_levels(block), interleave(block.codes, 4, 32)], offset_factor=-1),
    "Q5_0": _Type(16, _q5),
    "Q5_1": _Type(0, _q5),
    "Q5_K": _Type(0, _q5_k, offset_factor=-1),
    "Q6_K": _Type(32, _q6_k),
    "Q8_0": _Type(128, lambda block: [block.scale, block.codes ^ np.uint8(128)]),
    "IQ4_NL": _Type(0, lambda block: [block.scale, interleave(block.codes, 4, 16)], codebook=IQ4_NL.kvalues),
    "IQ4_XS": _Type(0, _iq4_xs, codebook=IQ4_NL.kvalues),
}
