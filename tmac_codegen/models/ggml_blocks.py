"""ggml's block types, taken apart into codes and scales.

Each splitter takes (blocks, bytes) and returns arguments of QuantizedWeights, with a row for each block. Its docstring
lists the block's fields in order, with their sizes in bytes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import quants
from numpy.typing import NDArray

from ..runtime import Format, QuantizedWeights, TmacError
from .bit_fields import Bytes, unpack_runs

Parts = dict[str, NDArray[Any]]


def _half(blocks: Bytes, at: int) -> NDArray[np.float32]:
    return blocks[:, at : at + 2].copy().view("<f2").astype(np.float32)


def _trits(raw: Bytes, digits: int) -> Bytes:
    """A byte is a fraction of 256, and its trits are that fraction's digits in base 3."""
    rests = np.hstack([raw * np.uint8(3**digit) for digit in range(digits)])
    return (rests > 85).view(np.uint8) + (rests > 170).view(np.uint8)


def _signed_six(low: Bytes, top: Bytes) -> NDArray[np.int8]:
    return (low | top << 4).astype(np.int8) - np.int8(32)


def _six_bit_levels(blocks: Bytes) -> Parts:
    """d 2, dmin 2, sub-scales 4, sub-offsets 4, shared 4.

    Groups 0-3 have the low six bits of the sub-scale and sub-offset bytes. Groups 4-7 have a nibble of a shared byte,
    under the two bits left over.
    """
    scales, offsets, shared = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    return {
        "scales": _half(blocks, 0),
        "offsets": -_half(blocks, 2),
        "sub_scales": np.hstack([scales & 63, scales >> 6 << 4 | shared & 15]),
        "sub_offsets": np.hstack([offsets & 63, offsets >> 6 << 4 | shared >> 4]),
    }


def _q1_0(blocks: Bytes) -> Parts:
    """d 2, signs 16. ±d is 2d * (bit - 0.5)."""
    return {"codes": np.unpackbits(blocks[:, 2:], axis=1, bitorder="little"), "scales": 2 * _half(blocks, 0)}


def _q2_0(blocks: Bytes) -> Parts:
    """d 2, codes 16"""
    return {"codes": unpack_runs(blocks[:, 2:], 2, 1), "scales": _half(blocks, 0)}


def _tq1_0(blocks: Bytes) -> Parts:
    """five trits a byte 32 and 16, four trits a byte 4, d 2"""
    codes = np.hstack([_trits(blocks[:, :32], 5), _trits(blocks[:, 32:48], 5), _trits(blocks[:, 48:52], 4)])
    return {"codes": codes, "scales": _half(blocks, 52)}


def _tq2_0(blocks: Bytes) -> Parts:
    """codes 64, d 2"""
    return {"codes": unpack_runs(blocks[:, :64], 2, 32), "scales": _half(blocks, 64)}


def _q2_k(blocks: Bytes) -> Parts:
    """sub-scale and sub-offset nibbles 16, codes 64, d 2, dmin 2"""
    return {
        "codes": unpack_runs(blocks[:, 16:80], 2, 32),
        "scales": _half(blocks, 80),
        "offsets": -_half(blocks, 82),
        "sub_scales": blocks[:, :16] & 15,
        "sub_offsets": blocks[:, :16] >> 4,
    }


def _q3_k(blocks: Bytes) -> Parts:
    """codes' top bits 32, their low bits 64, sub-scales' low nibbles 8, their top bits 4, d 2"""
    return {
        "codes": unpack_runs(blocks[:, 32:96], 2, 32) | unpack_runs(blocks[:, :32], 1, 32) << 2,
        "scales": _half(blocks, 108),
        "sub_scales": _signed_six(unpack_runs(blocks[:, 96:104], 4, 8), unpack_runs(blocks[:, 104:108], 2, 4)),
    }


def _q4_0(blocks: Bytes) -> Parts:
    """d 2, codes 16"""
    return {"codes": unpack_runs(blocks[:, 2:], 4, 16), "scales": _half(blocks, 0)}


def _q4_1(blocks: Bytes) -> Parts:
    """d 2, offset 2, codes 16"""
    return {"codes": unpack_runs(blocks[:, 4:], 4, 16), "scales": _half(blocks, 0), "offsets": _half(blocks, 2)}


def _q4_k(blocks: Bytes) -> Parts:
    """levels 16, codes 128"""
    return {"codes": unpack_runs(blocks[:, 16:], 4, 32), **_six_bit_levels(blocks)}


def _q5_0(blocks: Bytes) -> Parts:
    """d 2, codes' top bits 4, their low nibbles 16"""
    codes = unpack_runs(blocks[:, 6:], 4, 16) | np.unpackbits(blocks[:, 2:6], axis=1, bitorder="little") << 4
    return {"codes": codes, "scales": _half(blocks, 0)}


def _q5_1(blocks: Bytes) -> Parts:
    """d 2, offset 2, codes' top bits 4, their low nibbles 16"""
    codes = unpack_runs(blocks[:, 8:], 4, 16) | np.unpackbits(blocks[:, 4:8], axis=1, bitorder="little") << 4
    return {"codes": codes, "scales": _half(blocks, 0), "offsets": _half(blocks, 2)}


def _q5_k(blocks: Bytes) -> Parts:
    """levels 16, codes' top bits 32, their low nibbles 128"""
    codes = unpack_runs(blocks[:, 48:], 4, 32) | unpack_runs(blocks[:, 16:48], 1, 32) << 4
    return {"codes": codes, **_six_bit_levels(blocks)}


def _q6_k(blocks: Bytes) -> Parts:
    """codes' low nibbles 128, their top bits 64, sub-scales 16, d 2"""
    return {
        "codes": unpack_runs(blocks[:, :128], 4, 64) | unpack_runs(blocks[:, 128:192], 2, 32) << 4,
        "scales": _half(blocks, 208),
        "sub_scales": blocks[:, 192:208].astype(np.int8),
    }


def _q8_0(blocks: Bytes) -> Parts:
    """d 2, signed codes 32"""
    return {"codes": blocks[:, 2:] ^ 128, "scales": _half(blocks, 0)}


def _iq4_xs(blocks: Bytes) -> Parts:
    """d 2, sub-scales' top bits 2, their low nibbles 4, codes 128"""
    return {
        "codes": unpack_runs(blocks[:, 8:], 4, 16),
        "scales": _half(blocks, 0),
        "sub_scales": _signed_six(unpack_runs(blocks[:, 4:8], 4, 1), unpack_runs(blocks[:, 2:4], 2, 1)),
    }


def mxfp4_scales(exponents: NDArray[Any]) -> NDArray[np.float32]:
    """The bias is 128, not 127, because the codebook is doubled to make it whole numbers."""
    scales: NDArray[np.float32] = np.ldexp(np.float32(1), exponents.astype(np.int32) - 128)
    return scales


def _mxfp4(blocks: Bytes) -> Parts:
    """exponent 1, codes 16"""
    return {"codes": unpack_runs(blocks[:, 1:], 4, 16), "scales": mxfp4_scales(blocks[:, :1])}


@dataclass(frozen=True)
class BlockType:
    id: int
    inputs: int
    bytes: int
    zero: float
    split: Callable[[Bytes], Parts]
    codebook: tuple[int, ...] | None = None


TYPES = {
    "Q1_0": BlockType(41, 128, 18, 0.5, _q1_0),
    "Q2_0": BlockType(42, 64, 18, 1, _q2_0),
    "TQ1_0": BlockType(34, 256, 54, 1, _tq1_0),
    "TQ2_0": BlockType(35, 256, 66, 1, _tq2_0),
    "Q2_K": BlockType(10, 256, 84, 0, _q2_k),
    "Q3_K": BlockType(11, 256, 110, 4, _q3_k),
    "Q4_0": BlockType(2, 32, 18, 8, _q4_0),
    "Q4_1": BlockType(3, 32, 20, 0, _q4_1),
    "Q4_K": BlockType(12, 256, 144, 0, _q4_k),
    "Q5_0": BlockType(6, 32, 22, 16, _q5_0),
    "Q5_1": BlockType(7, 32, 24, 0, _q5_1),
    "Q5_K": BlockType(13, 256, 176, 0, _q5_k),
    "Q6_K": BlockType(14, 256, 210, 32, _q6_k),
    "Q8_0": BlockType(8, 32, 34, 128, _q8_0),
    "IQ4_NL": BlockType(20, 32, 18, 0, _q4_0, quants.IQ4_NL.kvalues),
    "IQ4_XS": BlockType(23, 256, 136, 0, _iq4_xs, quants.IQ4_NL.kvalues),
    "MXFP4": BlockType(39, 32, 17, 0, _mxfp4, quants.MXFP4.kvalues),
}


def decode(type_name: str, blocks: Bytes) -> QuantizedWeights:
    """The weights in (outputs, bytes of a row) raw blocks."""
    if type_name not in TYPES:
        raise TmacError(f"{type_name!r} is not one of the block types {', '.join(TYPES)}")
    kind, format = TYPES[type_name], Format.parse(type_name)
    if blocks.dtype != np.uint8 or blocks.ndim != 2 or not blocks.size or blocks.shape[1] % kind.bytes:
        raise TmacError(
            f"{type_name} blocks must be uint8, (outputs, a multiple of {kind.bytes}), "
            f"not {blocks.dtype}, {blocks.shape}"
        )
    with np.errstate(invalid="ignore"):  # QuantizedWeights reports a NaN
        split = kind.split(blocks.reshape(-1, kind.bytes))
    parts = {name: part.reshape(len(blocks), -1) for name, part in split.items()}
    weights = QuantizedWeights(
        **parts,
        bits=format.bits,
        group_size=format.group,
        zeros=kind.zero,
        codebook=kind.codebook,
        sub_bits=format.sub_bits,
        super_group=format.super_group,
    )
    if weights.format != format and not weights.fits(format):  # only Q1_0's doubling can do this
        raise TmacError(f"a {type_name} block's scale is {np.abs(weights.scales).max():g}, too large for {format.real}")
    weights.format = format
    return weights
