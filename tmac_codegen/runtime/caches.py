"""The keys and values that attention reads, as llama.cpp stores them."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from .errors import TmacError

MOST_SIZE = 1024


class Block(NamedTuple):
    values: int
    nbytes: int


# A quantised block is a float16 scale, and then its codes.
CACHE_TYPES = {"F16": Block(1, 2), "BF16": Block(1, 2), "Q8_0": Block(32, 34), "Q4_0": Block(32, 18)}


@dataclass(frozen=True, order=True)
class Rows:
    """One head's keys, or its values: rows of `size` numbers."""

    type: str
    size: int

    def __post_init__(self) -> None:
        if self.type not in CACHE_TYPES:
            raise TmacError(f"attention reads a cache of {', '.join(CACHE_TYPES)}, and not of {self.type}")
        unit = max(8, CACHE_TYPES[self.type].values)
        if self.size % unit or not 0 < self.size <= MOST_SIZE:
            raise TmacError(f"a head's size in {self.type} is a multiple of {unit} up to {MOST_SIZE}, not {self.size}")

    @property
    def nbytes(self) -> int:
        block = CACHE_TYPES[self.type]
        return self.size // block.values * block.nbytes


@dataclass(frozen=True, order=True)
class Cache:
    """All that an attention kernel is compiled for. The numbers of heads, tokens and keys are given at run time."""

    keys: Rows
    values: Rows

    version: ClassVar[int] = 3  # the least format version of a file that holds one

    def __str__(self) -> str:
        sizes, types = (self.keys.size, self.values.size), (self.keys.type, self.values.type)
        return ":".join("/".join(map(str, dict.fromkeys(pair))) for pair in (sizes, types))

    @property
    def label(self) -> str:
        return f"attention over {self}"

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Cache":
        return Cache(Rows(**data["keys"]), Rows(**data["values"]))
