"""Attention's workloads: a model's heads, and the type of its cache."""

import re
from dataclasses import dataclass

from ..runtime.caches import Cache, Rows
from ..runtime.errors import TmacError

PREFIX = "attention:"
_TEXT = re.compile(PREFIX + r"(\d{1,6})(?:/(\d{1,6}))?:(\d{1,6})(?:/(\d{1,6}))?(?::(\w+)(?:/(\w+))?)?", re.ASCII)


@dataclass(frozen=True, order=True)
class Attention:
    cache: Cache
    heads: int
    key_heads: int

    def __post_init__(self) -> None:
        if not 0 < self.key_heads <= self.heads or self.heads % self.key_heads:
            raise TmacError(f"{self.heads} query heads can't be shared equally among {self.key_heads} key heads")

    def __str__(self) -> str:
        return f"{PREFIX}{self.heads}/{self.key_heads}:{self.cache}"

    @property
    def label(self) -> str:
        return str(self)

    @property
    def format(self) -> Cache:
        """What its kernels are compiled for, as a layer's are for its format."""
        return self.cache

    @property
    def nbytes(self) -> int:
        """Of the cache, for each key."""
        return self.key_heads * (self.cache.keys.nbytes + self.cache.values.nbytes)

    def with_both_names(self) -> "Attention":
        return self

    def in_type(self, type: str) -> "Attention":
        cache = Cache(Rows(type, self.cache.keys.size), Rows(type, self.cache.values.size))
        return Attention(cache, self.heads, self.key_heads)

    @property
    def sharing(self) -> int:
        """The query heads on each key head."""
        return self.heads // self.key_heads

    @staticmethod
    def parse(text: str) -> "Attention":
        found = _TEXT.fullmatch(text.strip())
        if not found:
            raise TmacError(
                f"{text!r} is not {PREFIX}HEADS[/KEY_HEADS]:SIZE[/VALUE_SIZE][:TYPE[/VALUE_TYPE]], "
                f"such as {PREFIX}32/8:128:F16"
            )
        heads, key_heads, size, value_size, kind, value_kind = found.groups()
        keys = Rows((kind or "F16").upper(), int(size))
        values = Rows((value_kind or keys.type).upper(), int(value_size or size))
        return Attention(Cache(keys, values), int(heads), int(key_heads or heads))
