"""ggml's block types, as data. The reader, the encoder and the C packer all follow this one table.

A block holds five fields: a code for each input, a scale and an offset, and a sub-scale and sub-offset for each group.
Each field is an array of bytes, its *items*. A real is two items, low byte first, and an integer is counted from the
least that the format allows. A type lists the *parts* in which it keeps those items' bits.

Where a grid has values, there are no codes. Each run has a *place* in the grid, whose ninth and higher bits are a field
of their own. An item of `flags` holds eight where each code has its own, the first lowest, and otherwise one.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from gguf import quants

from ..runtime import Format

Field = Literal["codes", "sub_scales", "sub_offsets", "scale", "offset", "places", "high_places", "flags"]

# How a block's scale is stored: as it is, as half of ours, as the exponent of our bfloat16, or as an E4M3 whose sign
# is ignored and whose NaN means 0.
ScaleCoding = Literal["plain", "halved", "exponent", "ue4m3"]


@dataclass(frozen=True)
class Bits:
    """`size` bytes from byte `at`, which hold `width` bits of each of some items.

    Each `run` bytes hold the next `run` items in their lowest bits, then the next `run` items above those, and so on.
    With a width of 4 and a run of 2, the items a b c d e f g h make the bytes  ca db ge hf.
    """

    field: Field
    at: int
    size: int
    width: int = 8
    run: int = 1
    first_bit: int = 0  # of each item. The part with an item's lowest bits is listed before its others.
    first_item: int = 0
    shift: int | None = None  # where bytes are shared with other parts: the place of this part's one item in each
    flip: int = 0  # the bits that are stored inverted

    @property
    def shifts(self) -> range:
        """The places of the items in a byte."""
        return range(0, 8, self.width) if self.shift is None else range(self.shift, self.shift + 1)

    @property
    def items(self) -> slice:
        return slice(self.first_item, self.first_item + self.size * len(self.shifts))


@dataclass(frozen=True)
class Trits:
    """`size` bytes from byte `at`. Each is a fraction of 256, whose first `digits` digits in base 3 are codes.

    The first digits of all the bytes come first, then the second digits, and so on.
    """

    at: int
    size: int
    digits: int
    first_item: int
    field: Field = "codes"

    @property
    def items(self) -> slice:
        return slice(self.first_item, self.first_item + self.size * self.digits)


@dataclass(frozen=True)
class Scattered:
    """Items of `width` bits, which start at these bits of the block. One may straddle two bytes."""

    field: Field
    width: int
    starts: tuple[int, ...]

    @property
    def at(self) -> int:
        return 0

    @property
    def size(self) -> int:
        return (max(self.starts) + self.width + 7) // 8

    @property
    def items(self) -> slice:
        return slice(0, len(self.starts))


Part = Bits | Trits | Scattered


@dataclass(frozen=True)
class BlockType:
    id: int  # ggml's number for it
    format: Format
    zero: float
    parts: tuple[Part, ...]
    scale_coding: ScaleCoding = "plain"
    codebook: tuple[int, ...] | None = None
    even_flags: bool = False  # whether the last of each eight flags is left out, and makes their number even
    scales: int = 1  # in a block
    factor: float = 1  # of every output, where the format has factors

    @property
    def inputs(self) -> int:
        return self.scales * (self.format.super_group or self.format.group)

    @property
    def bytes(self) -> int:
        return max(part.at + part.size for part in self.parts)

    def items(self, field: Field) -> int:
        """How many the field has in a block."""
        return max((part.items.stop for part in self.parts if part.field == field), default=0)


def _scale(at: int) -> Bits:
    return Bits("scale", at, 2)


def _offset(at: int) -> Bits:
    return Bits("offset", at, 2)


def _minimum(at: int) -> tuple[Bits, Bits]:
    """The K-quants subtract theirs, so it is an offset with the sign flipped."""
    return Bits("offset", at, 1), Bits("offset", at + 1, 1, first_item=1, flip=0x80)


def _nibbles(at: int, size: int = 16, run: int = 16) -> Bits:
    return Bits("codes", at, size, width=4, run=run)


def _in_words(field: Field, width: int, words: range, shifts: Iterable[int]) -> Scattered:
    """Items at the same `shifts` of each little-endian word. `words` are their first bytes."""
    return Scattered(field, width, tuple(8 * word + shift for word in words for shift in shifts))


def _seven_flags_and_sub_scale(words: range) -> tuple[Scattered, Scattered]:
    return _in_words("flags", 7, words, range(0, 28, 7)), _in_words("sub_scales", 4, words, [28])


def _six_bit_levels(field: Field, at: int, nibble: int) -> tuple[Bits, ...]:
    """Groups 0 to 3 have six bits of a byte. Groups 4 to 7 have the two bits left over, above a nibble further on."""
    return (
        Bits(field, at, 4, width=6, shift=0),
        Bits(field, 12, 4, width=4, shift=nibble, first_item=4),
        Bits(field, at, 4, width=2, shift=6, first_item=4, first_bit=4),
    )


_K_HEAD = _scale(0), *_minimum(2), *_six_bit_levels("sub_scales", 4, 0), *_six_bit_levels("sub_offsets", 8, 4)

_Q2_K = (
    Bits("sub_scales", 0, 16, width=4, shift=0),
    Bits("sub_offsets", 0, 16, width=4, shift=4),
    Bits("codes", 16, 64, width=2, run=32),
    _scale(80),
    *_minimum(82),
)
_Q3_K = (
    Bits("codes", 32, 64, width=2, run=32),
    Bits("codes", 0, 32, width=1, run=32, first_bit=2),
    Bits("sub_scales", 96, 8, width=4, run=8),
    Bits("sub_scales", 104, 4, width=2, run=4, first_bit=4),
    _scale(108),
)
_Q4_K = *_K_HEAD, _nibbles(16, 128, run=32)
_Q5_K = *_K_HEAD, _nibbles(48, 128, run=32), Bits("codes", 16, 32, width=1, run=32, first_bit=4)
_Q6_K = (
    _nibbles(0, 128, run=64),
    Bits("codes", 128, 64, width=2, run=32, first_bit=4),
    Bits("sub_scales", 192, 16, flip=0x80),
    _scale(208),
)
_IQ4_XS = (
    _scale(0),
    Bits("sub_scales", 4, 4, width=4),
    Bits("sub_scales", 2, 2, width=2, first_bit=4),
    _nibbles(8, 128),
)
_TQ1_0 = Trits(0, 32, 5, first_item=0), Trits(32, 16, 5, first_item=160), Trits(48, 4, 4, first_item=240), _scale(52)
_PTQ1_0 = Trits(0, 16, 5, first_item=0), Trits(16, 8, 5, first_item=80), Trits(24, 2, 4, first_item=120), _scale(26)
_Q5_0 = _scale(0), _nibbles(6), Bits("codes", 2, 4, width=1, first_bit=4)
_Q5_1 = _scale(0), _offset(2), _nibbles(8), Bits("codes", 4, 4, width=1, first_bit=4)
_NVFP4 = Bits("scale", 0, 4), _nibbles(4, 32, run=8)

_IQ1_S = (
    _scale(0),
    Bits("places", 2, 32),
    _in_words("high_places", 3, range(34, 50, 2), (0, 3, 6, 9)),
    _in_words("sub_scales", 3, range(34, 50, 2), [12]),
    _in_words("flags", 1, range(34, 50, 2), [15]),
)
_IQ1_M: tuple[Part, ...] = (
    Bits("places", 0, 32),
    _in_words("high_places", 3, range(32, 48), (0, 4)),
    _in_words("flags", 1, range(32, 48), (3, 7)),
    _in_words("sub_scales", 3, range(48, 56, 2), (0, 3, 6, 9)),
    # The scale is the top nibbles of those four words.
    *(Bits("scale", 49 + 2 * word, 1, 4, shift=4, first_item=word // 2, first_bit=word % 2 * 4) for word in range(4)),
)
_IQ2_XXS = (
    _scale(0),
    _in_words("places", 8, range(2, 66, 8), (0, 8, 16, 24)),
    *_seven_flags_and_sub_scale(range(6, 66, 8)),
)
_IQ2_XS = (
    _scale(0),
    _in_words("places", 8, range(2, 66, 2), [0]),
    _in_words("high_places", 1, range(2, 66, 2), [8]),
    _in_words("flags", 7, range(2, 66, 2), [9]),
    Bits("sub_scales", 66, 8, width=4),
)
_IQ2_S = (
    _scale(0),
    Bits("places", 2, 32),
    Bits("flags", 34, 32),
    Bits("high_places", 66, 8, width=2),
    Bits("sub_scales", 74, 8, width=4),
)
_IQ3_XXS = _scale(0), Bits("places", 2, 64), *_seven_flags_and_sub_scale(range(66, 98, 4))
_IQ3_S = (
    _scale(0),
    Bits("places", 2, 64),
    Bits("high_places", 66, 8, width=1),
    Bits("flags", 74, 32),
    Bits("sub_scales", 106, 4, width=4),
)

_named = Format.parse
_IQ4, _DOUBLED_FP4 = quants.IQ4_NL.kvalues, quants.MXFP4.kvalues

TYPES = {
    # Q1_0's weights are ±d, which is 2d * (bit - 0.5).
    "Q1_0": BlockType(41, _named("Q1_0"), 0.5, (_scale(0), Bits("codes", 2, 16, width=1)), "halved"),
    "Q2_0": BlockType(42, _named("Q2_0"), 1, (_scale(0), Bits("codes", 2, 16, width=2))),
    "TQ1_0": BlockType(34, _named("TQ1_0"), 1, _TQ1_0),
    "TQ2_0": BlockType(35, _named("TQ2_0"), 1, (Bits("codes", 0, 64, width=2, run=32), _scale(64))),
    "Q2_K": BlockType(10, _named("Q2_K"), 0, _Q2_K),
    "Q3_K": BlockType(11, _named("Q3_K"), 4, _Q3_K),
    "Q4_0": BlockType(2, _named("Q4_0"), 8, (_scale(0), _nibbles(2))),
    "Q4_1": BlockType(3, _named("Q4_1"), 0, (_scale(0), _offset(2), _nibbles(4))),
    "Q4_K": BlockType(12, _named("Q4_K"), 0, _Q4_K),
    "Q5_0": BlockType(6, _named("Q5_0"), 16, _Q5_0),
    "Q5_1": BlockType(7, _named("Q5_1"), 0, _Q5_1),
    "Q5_K": BlockType(13, _named("Q5_K"), 0, _Q5_K),
    "Q6_K": BlockType(14, _named("Q6_K"), 32, _Q6_K),
    "Q8_0": BlockType(8, _named("Q8_0"), 128, (_scale(0), Bits("codes", 2, 32, run=32, flip=0x80))),
    "IQ4_NL": BlockType(20, _named("IQ4_NL"), 0, (_scale(0), _nibbles(2)), codebook=_IQ4),
    "IQ4_XS": BlockType(23, _named("IQ4_XS"), 0, _IQ4_XS, codebook=_IQ4),
    "MXFP4": BlockType(39, _named("MXFP4"), 0, (Bits("scale", 0, 1), _nibbles(1)), codebook=_DOUBLED_FP4),
    "NVFP4": BlockType(40, _named("NVFP4"), 0, _NVFP4, "ue4m3", _DOUBLED_FP4, scales=4, factor=0.5),
    "IQ1_S": BlockType(19, _named("IQ1_S"), 0, _IQ1_S),
    "IQ1_M": BlockType(29, _named("IQ1_M"), 0, _IQ1_M),
    "IQ2_XXS": BlockType(16, _named("IQ2_XXS"), 0, _IQ2_XXS, even_flags=True),
    "IQ2_XS": BlockType(17, _named("IQ2_XS"), 0, _IQ2_XS, even_flags=True),
    "IQ2_S": BlockType(22, _named("IQ2_S"), 0, _IQ2_S),
    "IQ3_XXS": BlockType(18, _named("IQ3_XXS"), 0, _IQ3_XXS, even_flags=True),
    "IQ3_S": BlockType(21, _named("IQ3_S"), 0, _IQ3_S),
    # Ternary Bonsai's, from PrismML's fork of llama.cpp: Q2_0 and TQ1_0, in blocks of 128.
    "PQ2_0": BlockType(142, _named("w2g128"), 1, (_scale(0), Bits("codes", 2, 32, width=2))),
    "PTQ1_0": BlockType(143, _named("w2g128-ternary"), 1, _PTQ1_0),
}

# The C packer also packs these types into wider formats.
WIDENED = (
    ("TQ1_0", replace(TYPES["TQ1_0"], format=_named("w2g256"))),
    ("PTQ1_0", replace(TYPES["PTQ1_0"], format=_named("w2g128"))),
    ("MXFP4", replace(TYPES["MXFP4"], format=_named("w4g32c-e8m0"))),
    ("MXFP4", replace(TYPES["MXFP4"], format=_named("w4g32c-bf16"), scale_coding="exponent")),
    ("NVFP4", replace(TYPES["NVFP4"], format=_named("w4g16c-e4m3"))),
)
