"""What the schedules of every kind of kernel share: knobs, and the space of their values that the tuner searches."""

import copy
import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Generic, Self, TypeVar

from ..compiler.sampling import Sampled
from ..knobs import Knobs, Pins, Space

PRECOMPUTE_PREFIX = "precompute_"  # of the knobs that stand for the precompute's samples
ItsProblem = TypeVar("ItsProblem")


class Tunable(ABC, Generic[ItsProblem]):
    name: str
    targets: ClassVar[Sequence[str]]
    knobs: ClassVar[Mapping[str, Sequence[int]]]
    precompute_knobs: ClassVar[Sequence[str]] = ()
    estimated: ClassVar[bool] = False  # whether its heuristic was chosen without timing the alternatives

    pins: Pins = ()
    _samples: Mapping[str, Sampled] = {}

    @property
    def untuned_origin(self) -> str:
        return "heuristic" + ", estimated" * self.estimated

    @abstractmethod
    def heuristic(self, problem: ItsProblem) -> Knobs:
        """Good knobs, with no measurement. One that it leaves out takes its first value."""

    @abstractmethod
    def allows(self, problem: ItsProblem, knobs: Knobs) -> bool:
        """The constraints among the knobs."""

    def accepts(self, problem: ItsProblem, knobs: Knobs) -> bool:
        """Whether knobs from anywhere, such as an old record, are a point of this problem's space."""
        known = knobs.keys() == self.knobs.keys() and all(knobs[name] in self._values(name) for name in knobs)
        return known and self.allows(problem, knobs)

    def adopt(self, problem: ItsProblem, knobs: Knobs) -> Knobs | None:
        """What a record's knobs mean today, if they are allowed. The heuristic gives any knob that they lack."""
        kept = Knobs(**{name: value for name, value in knobs.items() if name in self.knobs})
        if len(kept) == len(self.knobs):
            return kept if self.accepts(problem, kept) else None
        return self._combinations(problem).nearest(self._first_guess(problem), **kept)

    def space(self, problem: ItsProblem) -> list[Knobs]:
        """Every point. It is called only if a schedule overrides it, to list the points itself."""
        return list(self._combinations(problem))

    def points(self, problem: ItsProblem) -> Space:
        """The space, to be sampled and searched without being listed."""
        every = self._combinations(problem)
        if getattr(self.space, "__func__", None) is Tunable.space:
            return every
        return Space(every.values, every.allows, [self._completed(knobs) for knobs in self.space(problem)])

    def untuned(self, problem: ItsProblem) -> Knobs:
        """The heuristic, or the nearest knobs to it that the pins allow. Pins that this batch rules out are ignored."""
        free = self._first_guess(problem)
        return (self.points(problem).nearest(free) or free) if self.pins else free

    def openings(self, problem: ItsProblem) -> list[Knobs]:
        """Those that even the shortest search tries."""
        return [self.untuned(problem)]

    def pinned(self, pins: Pins) -> Self:
        narrowed = copy.copy(self)
        narrowed.pins = pins
        return narrowed

    def with_samples(self, samples: Mapping[str, Sampled]) -> Self:
        """With a knob for each choice that its steps leave open. One that it declares itself keeps those values."""
        widened = copy.copy(self)
        vars(widened).update(
            _samples=dict(samples),
            knobs={**{name: each.values for name, each in samples.items()}, **self.knobs},
            precompute_knobs=(
                *self.precompute_knobs,
                *(name for name in samples if name.startswith(PRECOMPUTE_PREFIX)),
            ),
        )
        return widened

    def _first_guess(self, problem: ItsProblem) -> Knobs:
        return self._completed(self.heuristic(problem))

    def _completed(self, knobs: Knobs) -> Knobs:
        """A subclass need not mention every knob that it inherits."""
        firsts = Knobs(**{name: values[0] for name, values in self.knobs.items()})
        return firsts.but(**{name: each.default for name, each in self._samples.items()}).but(**knobs)

    def _combinations(self, problem: ItsProblem) -> Space:
        values = {name: self._values(name) for name in self.knobs}
        return Space(values, functools.partial(self.allows, problem))

    def _values(self, name: str) -> list[int]:
        return [value for value in self.knobs[name] if value in dict(self.pins).get(name, [value])]
