"""Layouts: where each bit of a quantised matrix lies in memory.

A layout is plain data. The kernels read through it, the C packer writes through it, and packed weights carry it,
so that any later release can unpack them.

    packed weights   header | block | block | ...            a block holds `rows` outputs
    block            head | record | record | ...            a record holds `inputs` inputs of those outputs
    head, record     piece | piece | ...                     a piece holds some bits of one field
"""

import hashlib
import json
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from .formats import Format

Field = Literal["codes", "scales", "zeros", "offsets", "sub_scales", "sub_offsets"]
Axis = Literal["row", "item", "bit"]


class Digit(NamedTuple):
    """The digit `index // unit % extent` of an index along `axis`."""

    axis: Axis
    unit: int
    extent: int


def digits(text: str) -> tuple[Digit, ...]:
    """Reads digits written as `axis/unit:extent`, such as "row/8:4 row/1:8 bit/1:16"."""
    words: list[Any] = [word.replace("/", ":").split(":") for word in text.split()]
    return tuple(Digit(axis, int(unit), int(extent)) for axis, unit, extent in words)


@dataclass(frozen=True)
class Piece:
    """Some bits of one field, for every row of a block and every item (code, scale...) of a record.

    A bit's place in the piece is a mixed-radix number, whose `digits` are listed most significant first.
    So any tiling, permutation or interleaving is an order of digits.
    """

    field: Field
    digits: tuple[Digit, ...]
    first_bit: int = 0

    def extent(self, axis: Axis) -> int:
        return math.prod(digit.extent for digit in self.digits if digit.axis == axis)

    @property
    def nbytes(self) -> int:
        return math.prod(digit.extent for digit in self.digits) // 8

    def locate(self, word_bits: int, row: Any = 0, item: Any = 0, bit: Any = 0) -> tuple[Any, Any]:
        """The word that holds a bit, and the shift within it. Indices may be integers, arrays or TVM expressions."""
        index = {"row": row, "item": item, "bit": bit}
        word, shift, stride = 0, 0, 1
        for axis, unit, extent in reversed(self.digits):
            value = index[axis] // unit % extent
            if stride >= word_bits:
                word = value * (stride // word_bits) + word
            elif stride * extent <= word_bits:
                shift = value * stride + shift
            else:
                word, shift = value // (word_bits // stride), value % (word_bits // stride) * stride + shift
            stride *= extent
        return word, shift

    def __str__(self) -> str:
        return " ".join(f"{axis}/{unit}:{extent}" for axis, unit, extent in self.digits)


@dataclass(frozen=True)
class Layout:
    """One arrangement of one format. Tuning never changes it.

    A record's `inputs` are padded to `spans * span`. Activations share one scale across a span.
    Integer fields are stored less their lowest value, so all are unsigned.
    """

    name: str = field(compare=False)
    format: Format
    rows: int
    inputs: int
    span: int
    record: tuple[Piece, ...]
    head: tuple[Piece, ...] = ()

    @property
    def spans(self) -> int:
        return -(-self.inputs // self.span)

    @property
    def head_bytes(self) -> int:
        return sum(piece.nbytes for piece in self.head)

    @property
    def record_bytes(self) -> int:
        return sum(piece.nbytes for piece in self.record)

    def block_bytes(self, inputs: int) -> int:
        return self.head_bytes + -(-inputs // self.inputs) * self.record_bytes

    def pieces(self, field: Field) -> list[Piece]:
        return [piece for piece in self.head + self.record if piece.field == field]

    def offset(self, piece: Piece) -> int:
        """Bytes from the start of the head, or of the record, that holds the piece."""
        pieces = self.head if piece in self.head else self.record
        return sum(earlier.nbytes for earlier in pieces[: pieces.index(piece)])

    @cached_property
    def id(self) -> int:
        """64 bits that tell this arrangement from every other, whatever its name."""
        text = json.dumps(self.to_json() | {"name": ""}, sort_keys=True)
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")

    def to_json(self) -> dict[str, Any]:
        sizes = {"rows": self.rows, "inputs": self.inputs, "span": self.span}
        parts = {
            part: [{"field": piece.field, "first_bit": piece.first_bit, "digits": str(piece)} for piece in pieces]
            for part, pieces in (("head", self.head), ("record", self.record))
        }
        return {"name": self.name, "format": str(self.format), **sizes, **parts}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Layout":
        record, head = (
            tuple(Piece(piece["field"], digits(piece["digits"]), piece["first_bit"]) for piece in data[part])
            for part in ("record", "head")
        )
        return Layout(
            data["name"], Format.parse(data["format"]), data["rows"], data["inputs"], data["span"], record, head
        )
