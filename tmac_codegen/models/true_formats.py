"""The true format of a GGUF tensor whose codes are narrower, or whose groups are longer, than its type's.

library/c/narrow.c finds the same format for the plug-in, and explains the rules.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime import Format, QuantizedWeights
from .bit_fields import Bytes
from .ggml_blocks import split
from .ggml_types import TYPES, BlockType

WIDE_TYPES = "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"
_STRETCH = 127  # llama-quantize gives ternary weights the Q8_0 codes -127, 0 and 127
_BLOCK = 32
_MOST_BLOCKS = 1 << 16  # at once


def true_format(type_name: str, rows: Bytes) -> Format | None:
    """`rows` is (outputs, bytes of a row). It gives None, after a row or so, for an ordinary tensor."""
    if type_name not in WIDE_TYPES:
        return None
    kind = TYPES[type_name]
    format = replace(kind.format, group=_longest_group(kind, rows), called="")
    if type_name == "Q8_0" and all(np.isin(values, (-_STRETCH, 0, _STRETCH)).all() for values in _values(kind, rows)):
        return replace(format, bits=2, real="float32")
    bits, bits_with_zeros = _least_bits(kind, rows, format.group)
    format = replace(format, bits=min(bits, bits_with_zeros), zeros="integer" if bits_with_zeros < bits else "constant")
    return None if format == kind.format else format


def narrowed(wide: QuantizedWeights, format: Format) -> QuantizedWeights:
    """The same values, in the format that `true_format` found for their tensor."""
    values = wide.codes.astype(np.int16) - np.asarray(wide.zeros, np.int16)
    firsts = slice(None), slice(None, None, format.group // _BLOCK)
    scales, offsets = wide.scales[firsts], None if wide.offsets is None else wide.offsets[firsts]
    if format.real == "float32":
        values, scales = values // _STRETCH, scales * np.float32(_STRETCH)
    if format.zeros == "integer":
        zeros = -_bounds(values, format.group)[0]
        codes = values + zeros.repeat(format.group, 1)[:, : wide.inputs]
        weights = QuantizedWeights(codes, scales, format.bits, format.group, zeros)
    else:
        zero = 0 if format.offsets else 1 << format.bits - 1
        weights = QuantizedWeights(values + zero, scales, format.bits, format.group, zero, offsets)
    weights.format = format
    return weights


def _fields(kind: BlockType, rows: Bytes) -> Iterator[dict[str, NDArray[Any]]]:
    """Of ever more rows at once."""
    start, count = 0, 1
    while start < len(rows):
        some = rows[start : start + count]
        yield {name: field.reshape(len(some), -1) for name, field in split(kind, some.reshape(-1, kind.bytes)).items()}
        start += count
        count = max(1, min(8 * count, _MOST_BLOCKS * kind.bytes // rows.shape[1]))


def _values(kind: BlockType, rows: Bytes) -> Iterator[NDArray[np.int16]]:
    return (fields["codes"].astype(np.int16) - np.int16(kind.zero) for fields in _fields(kind, rows))


def _longest_group(kind: BlockType, rows: Bytes) -> int:
    inputs = rows.shape[1] // kind.bytes * _BLOCK
    groups = [group for group in (256, 128, 64) if inputs % group == 0 or inputs >= 16 * group]
    for fields in _fields(kind, rows):
        reals = [field.view(np.uint32) for name, field in fields.items() if name != "codes"]
        changes = np.flatnonzero(np.any([each[:, 1:] != each[:, :-1] for each in reals], (0, 1))) + 1
        groups = [group for group in groups if not (changes * _BLOCK % group).any()]
        if not groups:
            return _BLOCK
    return groups[0]


def _bounds(values: NDArray[np.int16], group: int) -> tuple[NDArray[np.int16], NDArray[np.int16]]:
    """The least and the greatest of each group's values and 0."""
    starts = np.arange(0, values.shape[1], group)
    return np.minimum.reduceat(values, starts, 1).clip(max=0), np.maximum.reduceat(values, starts, 1).clip(min=0)


def _least_bits(kind: BlockType, rows: Bytes, group: int) -> tuple[int, int]:
    """With one zero point for all, and with one for each group."""
    bits = with_zeros = 2
    for values in _values(kind, rows):
        least, greatest = _bounds(values, group)
        with_zeros = max(with_zeros, int((greatest - least).max()).bit_length())
        signed = max(int(greatest.max()), -int(least.min()) - 1).bit_length() + 1
        bits = with_zeros if kind.format.offsets else max(bits, signed)
        if with_zeros == kind.format.bits:
            break
    return bits, with_zeros
