"""What a schedule for attention declares."""

from abc import abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from ..compiler.scheduling import Scheduler
from ..definitions.attention.operands import Tile
from ..definitions.definition import Definition
from ..knobs import AttentionProblem, Knobs
from ..runtime.caches import Cache
from .tunable import Tunable


class Part(NamedTuple):
    """One of its kernels."""

    define: Callable[[Tile], Definition]
    schedule: Callable[[Scheduler, Tile, Knobs], None]


class AttentionSchedule(Tunable[AttentionProblem]):
    """The driver reads three of its knobs.

    rows   A kernel takes this many rows at a time. A row is one query head of one token.
    keys   It takes this many keys.
    panel  At most this many rows meet all the keys before the next do.
    """

    rows_last: bool  # as in `Tile`

    def tile(self, cache: Cache, knobs: Knobs) -> Tile:
        return Tile(cache, knobs["rows"], knobs["keys"], self.rows_last)

    @abstractmethod
    def first_rows(self) -> int:
        """Untuned, it takes over where a key head has so many rows."""

    @abstractmethod
    def parts(self) -> dict[str, Part]:
        """Its kernels, by their names in `attention_kernels` of `library/c/attention.h`."""
