"""Layouts: where each bit of a quantised matrix lies in memory.

A layout is plain data. The kernels read through it, the C packer writes through it, and packed weights carry it,
so that any later release can unpack them.

    packed weights   header | block | block | ...         a block holds `rows` outputs
    block            pieces | record | record | ...       a record holds `inputs` inputs of those outputs
    record           pieces | span | span | ...           activations share one scale across a span
    span             pieces | step | step | ...
    step             pieces                               a piece holds some bits of one field

Kernels read straight through. Jumping about within a record, even by a kilobyte, can treble the time from memory.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .errors import TmacError
from .formats import Format
from .grids import Grid

Field = Literal[
    "codes", "scales", "zeros", "offsets", "sub_scales", "sub_offsets", "codebook", "symbols", "flags", "factors"
]
Axis = Literal["row", "item", "bit"]
Level = Literal["block", "record", "span", "step"]
LEVELS: tuple[Level, ...] = ("block", "record", "span", "step")

USUAL_TABLE_SIZE = 4
CODEBOOK_BIAS = 128  # added to a codebook's entries, which are stored as unsigned bytes


class Digit(NamedTuple):
    """The digit `index // unit % extent` of an index along `axis`."""

    axis: Axis
    unit: int
    extent: int


@cache
def digits(text: str) -> tuple[Digit, ...]:
    """Reads digits written as `axis/unit:extent`, such as "row/8:4 row/1:8 bit/1:16"."""
    words: list[Any] = [word.replace("/", ":").split(":") for word in text.split()]
    return tuple(Digit(axis, int(unit), int(extent)) for axis, unit, extent in words)


@dataclass(frozen=True)
class Piece:
    """Some bits of one field, for every row of a block and every item (code, scale...) of one `per`.

    A bit's place in the piece is a mixed-radix number, whose `digits` are listed most significant first.
    So any tiling, permutation or interleaving is an order of digits.
    """

    field: Field
    per: Level
    digits: tuple[Digit, ...]
    first_bit: int = 0

    def extent(self, axis: Axis) -> int:
        return math.prod(digit.extent for digit in self.digits if digit.axis == axis)

    @property
    def nbytes(self) -> int:
        return math.prod(digit.extent for digit in self.digits) // 8

    def stride(self, axis: Axis) -> int:
        """The bits from one index of an axis to the next."""
        return int(self.locate(1, **{axis: 1})[0])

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


class Table(NamedTuple):
    """What a grid's symbols stand for. An entry is the levels of `run` codes, `width` bits each, the first lowest."""

    run: int
    width: int
    entries: tuple[int, ...]

    @property
    def entry_bytes(self) -> int:
        return self.run * self.width // 8

    @property
    def is_identity(self) -> bool:
        return self.entries == tuple(range(1 << self.run * self.width))


def subset_sums(weights: Sequence[int]) -> list[int]:
    """The weighted sum of each number's bits."""
    return [sum(weight for bit, weight in enumerate(weights) if n >> bit & 1) for n in range(1 << len(weights))]


class Planes(NamedTuple):
    """A grid's values as `least` plus a weighted sum of bits. The stored bits n stand for the code `codes[n]`."""

    weights: tuple[int, ...]
    least: int
    codes: tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """One arrangement of one format. Tuning never changes it.

    A record's `inputs` are padded to `spans * span`. Integer fields are stored less their lowest value,
    and odd sub-scales are then halved.

    With `symbols`, it stores no codes but a symbol for each `run` of them, such as a number in base 3. The codes of a
    run, side by side with the first lowest, index `symbols`. Weights that meet an entry of -1 can't be packed.

    With a `table`, the symbol for a run of codes is the place of their levels in that table. If there is a piece of
    flags, it holds the codes' top bits, one for each `format.grid.flag_run` of them, and the levels are the rest.

    With `planes`, it stores each code as the bits whose weighted sum is the code's value in the format's grid.

    Lookup takes one bit from each of `table_size` codes as an index into a table of their activations' sums.
    """

    name: str = field(compare=False)
    format: Format
    rows: int
    inputs: int
    span: int
    step: int
    pieces: tuple[Piece, ...]
    symbols: tuple[int, ...] = ()
    table: Table | None = None
    table_size: int = USUAL_TABLE_SIZE
    planes: Planes | None = None

    def __post_init__(self) -> None:
        if (self.format.grid.values or self.format.sub_odd) and not (self.table or self.planes):
            raise TmacError(
                f"{self.format} has no kernel: a grid's values and odd sub-scales need a table or weighted planes"
            )
        if self.table and not self.format.grid:
            raise TmacError(f"{self.format} has no kernel: a layout with a table needs a format with a grid")

    @property
    def version(self) -> int:
        """The least format version of a file that holds it."""
        return 4 if self.planes else self.format.version

    @property
    def plane_weights(self) -> tuple[int, ...]:
        return self.planes.weights if self.planes else tuple(1 << bit for bit in range(self.format.bits))

    @property
    def values(self) -> tuple[int, ...]:
        """What each code stands for as it is stored, in `value_factor`s, if the format's grid has values."""
        if planes := self.planes:
            return tuple(planes.least + each for each in subset_sums(planes.weights))
        return tuple(value // self.value_factor for value in self.format.grid.values)

    @property
    def value_factor(self) -> int:
        """One that all the values share. Kernels apply it last, so that their sums are smaller."""
        return 1 if self.planes else math.gcd(*self.format.grid.values) or 1

    @property
    def run(self) -> int:
        return (len(self.symbols) - 1).bit_length() // self.format.bits if self.symbols else 1

    @property
    def top_code(self) -> int:
        """The greatest that it can hold."""
        return max(code for code in range(1 << self.format.bits) if not self.symbols or self.symbols[code] >= 0)

    @property
    def spans(self) -> int:
        return -(-self.inputs // self.span)

    @property
    def steps(self) -> int:
        return self.span // self.step

    @property
    def groups(self) -> int:
        """In a span. Only with two levels of scales can there be several."""
        return self.span // self.format.group if self.format.super_group else 1

    def own_bytes(self, level: Level) -> int:
        """Of the pieces that a block, record, span or step starts with."""
        return sum(piece.nbytes for piece in self.pieces if piece.per == level)

    @property
    def span_bytes(self) -> int:
        return self.own_bytes("span") + self.steps * self.own_bytes("step")

    @property
    def record_bytes(self) -> int:
        return self.own_bytes("record") + self.spans * self.span_bytes

    def block_bytes(self, inputs: int) -> int:
        return self.own_bytes("block") + -(-inputs // self.inputs) * self.record_bytes

    def pieces_of(self, field: Field) -> list[Piece]:
        return [piece for piece in self.pieces if piece.field == field]

    def offset(self, piece: Piece) -> int:
        """Bytes from the start of a block to the piece's first occurrence."""
        outer = sum(map(self.own_bytes, LEVELS[: LEVELS.index(piece.per)]))
        return outer + sum(other.nbytes for other in self.pieces[: self.pieces.index(piece)] if other.per == piece.per)

    def places(self, piece: Piece, axis: Axis) -> NDArray[np.int64]:
        """What each index of an axis adds to a bit's distance from `offset`. Items count through a whole record."""
        index = np.arange(piece.extent(axis))
        places = piece.locate(1, **{axis: index})[0] + 0 * index
        if axis == "item" and piece.per == "step":
            places = np.add.outer(np.arange(self.steps) * 8 * self.own_bytes("step"), places)
        if axis == "item" and piece.per in ("step", "span"):
            places = np.add.outer(np.arange(self.spans) * 8 * self.span_bytes, places)
        return np.ravel(places)

    @cached_property
    def id(self) -> int:
        """64 bits that tell this arrangement from every other, whatever its name."""
        text = json.dumps(self.to_json() | {"name": ""}, sort_keys=True)
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")

    def to_json(self) -> dict[str, Any]:
        sizes = {"rows": self.rows, "inputs": self.inputs, "span": self.span, "step": self.step}
        pieces = [{"field": p.field, "per": p.per, "first_bit": p.first_bit, "digits": str(p)} for p in self.pieces]
        data = {"name": self.name, "format": str(self.format), **sizes, "pieces": pieces}
        if self.symbols:
            data["symbols"] = list(self.symbols)
        if self.format.grid:
            data["grid"] = self.format.grid.to_json()
        if self.table:
            data["table"] = self.table._asdict() | {"entries": " ".join(f"{entry:x}" for entry in self.table.entries)}
        if self.table_size != USUAL_TABLE_SIZE:
            data["table_size"] = self.table_size
        if planes := self.planes:
            data["planes"] = {"weights": list(planes.weights), "least": planes.least, "codes": list(planes.codes)}
        return data

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Layout":
        pieces = tuple(Piece(p["field"], p["per"], digits(p["digits"]), p["first_bit"]) for p in data["pieces"])
        sizes = data["rows"], data["inputs"], data["span"], data["step"]
        if "grid" in data:
            Grid.from_json(data["grid"])  # which makes its name known
        if table := data.get("table"):
            table = Table(table["run"], table["width"], tuple(int(entry, 16) for entry in table["entries"].split()))
        if planes := data.get("planes"):
            planes = Planes(tuple(planes["weights"]), planes["least"], tuple(planes["codes"]))
        symbols, table_size = tuple(data.get("symbols", ())), data.get("table_size", USUAL_TABLE_SIZE)
        return Layout(data["name"], Format.parse(data["format"]), *sizes, pieces, symbols, table, table_size, planes)
