"""Knobs, the space that they make, and the problem that they are chosen for."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import TypeAlias

from .workloads import Workload
from .workloads.attention import Attention

USUAL_CONTEXT = 4096


@dataclass(frozen=True, order=True)
class Problem:
    """A layer as it is called."""

    workload: Workload
    batch: int = 1
    threads: int = 1

    @property
    def nbytes(self) -> int:
        """Those that a call reads from memory."""
        return self.workload.nbytes

    @property
    def operations(self) -> int:
        """A multiplication and an addition, for each weight and token."""
        return 2 * self.workload.outputs * self.workload.inputs * self.batch

    def __str__(self) -> str:
        return f"{self.workload.label}, batch {self.batch}, {self.threads} thread{'s' * (self.threads != 1)}"


@dataclass(frozen=True, order=True)
class AttentionProblem:
    """Attention as it is called."""

    workload: Attention
    batch: int = 1
    threads: int = 1
    context: int = USUAL_CONTEXT  # keys

    @property
    def rows(self) -> int:
        """The queries that meet each key."""
        return self.batch * self.workload.sharing

    @property
    def nbytes(self) -> int:
        """Those that a call reads from memory."""
        return self.context * self.workload.nbytes

    @property
    def operations(self) -> int:
        cache = self.workload.cache
        return 2 * self.batch * self.workload.heads * self.context * (cache.keys.size + cache.values.size)

    def __str__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}"
        return f"{self.workload.label}, batch {self.batch}, {self.context} keys, {threads}"


AnyProblem: TypeAlias = Problem | AttentionProblem
Pins: TypeAlias = tuple[tuple[str, tuple[int, ...]], ...]  # for some knobs, the only values that they may take


def pins_of(knobs: Mapping[str, int | Sequence[int]] | None) -> Pins:
    return tuple(
        sorted((name, (each,) if isinstance(each, int) else tuple(each)) for name, each in (knobs or {}).items())
    )


def pins_text(pins: Pins) -> str:
    return " ".join(f"{name}={','.join(map(str, values))}" for name, values in pins)


class Knobs(Mapping[str, int]):
    """One point in a schedule's space: a frozen mapping from names to integers."""

    def __init__(self, **values: int) -> None:
        self._values = dict(sorted(values.items()))

    def __getitem__(self, name: str) -> int:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(tuple(self._values.items()))

    def __repr__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self._values.items())

    def but(self, **changes: int) -> "Knobs":
        return Knobs(**(self._values | changes))


_MOST_LISTED = 20_000  # points that are quick to go through
_DRAWS = 30  # for each point that is asked for, since the constraints refuse most
_FEWEST_DRAWS = 3000  # or a request for a point or two might find none


@dataclass(frozen=True)
class Space:
    """The combinations of some knobs' values that the constraints allow. There may be far too many to list."""

    values: Mapping[str, Sequence[int]]
    allows: Callable[[Knobs], bool]
    listed: Sequence[Knobs] | None = None  # its only points, if a schedule lists them itself

    def __iter__(self) -> Iterator[Knobs]:
        if self.listed is not None:
            return iter(self.listed)
        return filter(self.allows, map(self._knobs, itertools.product(*self.values.values())))

    def sample(self, count: int, random: Random, around: Knobs | None = None) -> list[Knobs]:
        """Up to `count` distinct points, drawn evenly. Those `around` a point differ from it in a knob or a few."""
        draws = max(_DRAWS * count, _FEWEST_DRAWS)
        if self.listed is not None or (around is None and self._combinations <= draws):
            every = list(self)
            return random.sample(every, min(count, len(every)))
        found: dict[Knobs, None] = {}
        for _ in range(draws if self._combinations and count else 0):
            kept = {name: value for name, value in (around or {}).items() if random.random() * len(self.values) > 2}
            knobs = self._knobs([kept.get(name, random.choice(values)) for name, values in self.values.items()])
            if self.allows(knobs):
                found[knobs] = None
            if len(found) == count:
                break
        return list(found)

    def nearest(self, wanted: Mapping[str, int], **fixed: int) -> Knobs | None:
        """The point with the `fixed` values that is the fewest steps from `wanted`, along each knob's values."""
        steps = {name: _steps(values, wanted.get(name)) for name, values in self.values.items()}

        def distance(knobs: Knobs) -> float:
            return sum(steps[name].get(value, 0) for name, value in knobs.items() if name in steps)

        if self.listed is not None:
            return min((knobs for knobs in self.listed if fixed.items() <= knobs.items()), key=distance, default=None)
        values = {
            name: sorted((value for value in own if value == fixed.get(name, value)), key=own.__getitem__)
            for name, own in steps.items()
        }
        narrowed = Space(values, self.allows)
        found = next(filter(self.allows, itertools.islice(narrowed._outwards(distance), _MOST_LISTED)), None)
        if found is None and narrowed._combinations > _MOST_LISTED:
            return min(narrowed.sample(_MOST_LISTED // _DRAWS, Random(0)), key=distance, default=None)
        return found

    def _outwards(self, distance: Callable[[Knobs], float]) -> Iterator[Knobs]:
        """Every combination, the nearest first. Each knob's values must be in that order."""
        lists = list(self.values.values())

        def entry(places: tuple[int, ...], first: int) -> tuple[float, tuple[int, ...], int, Knobs]:
            knobs = self._knobs([values[place] for values, place in zip(lists, places, strict=True)])
            return distance(knobs), places, first, knobs

        heap = [entry((0,) * len(lists), 0)] if self._combinations else []
        while heap:
            _, places, first, knobs = heapq.heappop(heap)
            yield knobs
            for at in range(first, len(lists)):  # knobs move in order, so each combination is reached once
                if places[at] + 1 < len(lists[at]):
                    heapq.heappush(heap, entry((*places[:at], places[at] + 1, *places[at + 1 :]), at))

    @property
    def _combinations(self) -> int:
        return math.prod(map(len, self.values.values()))

    def _knobs(self, point: Sequence[int]) -> Knobs:
        return Knobs(**dict(zip(self.values, point, strict=True)))


def _steps(values: Sequence[int], wanted: int | None) -> dict[int, float]:
    """How far each value is from the wanted one. A step down is a little longer than a step up, which settles ties."""
    if wanted is None:
        return dict.fromkeys(values, 0)
    places = sorted({*values, wanted}).index
    return {value: abs(places(value) - places(wanted)) * (1.01 if value < wanted else 1) for value in values}
