"""The contract between a schedule and the rest of the product. Built-in schedules use nothing else."""

import copy
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

from .compiler.mistakes import checked
from .compiler.sampling import Sampled
from .compiler.scheduling import Scheduler
from .definitions import lookup, tables
from .definitions.definition import Definition
from .knobs import Knobs, Pins, Problem, Space
from .layouts.planes32 import planes32
from .runtime.errors import TmacError
from .runtime.formats import Format
from .runtime.layout import Layout
from .targets import TARGETS, Target


def makes(layout_of: Callable[[Format], Layout], layout: Layout) -> bool:
    """Whether a layout is the one that a function gives its format."""
    try:
        return layout == layout_of(layout.format)
    except TmacError:
        return False


PRECOMPUTE_PREFIX = "precompute_"  # of the knobs that stand for the precompute's samples
PROMPT = 32  # tokens, from which a batch may be blocked over its inputs
PANEL_INPUTS = (0, 512, 1024, 2048, 4096)
_DRIVERS = {"streams", "tokens", "panel"}


def _is(*kinds: type) -> Callable[[object], bool]:
    return lambda result: isinstance(result, kinds)


def _are(kind: type) -> Callable[[object], bool]:
    return lambda result: isinstance(result, Sequence) and all(isinstance(each, kind) for each in result)


def _has_the_drivers(result: object) -> bool:
    return isinstance(result, Knobs) and result.keys() >= _DRIVERS and all(type(v) is int for v in result.values())


# What each method must return: a test, and the remedy.
_RESULTS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "heuristic": (_has_the_drivers, "Knobs(streams=1, tokens=1, panel=16, ...), with an integer for each knob"),
    "allows": (lambda result: result is not None, "True or False"),
    "reads": (lambda result: result is not None, "True or False"),
    "space": (_are(Knobs), "a list of Knobs"),
    "preference": (_is(int, float), "a number"),
    "layout": (_is(Layout), "a Layout, or raise TmacError for a format that it doesn't serve"),
    "layouts": (_are(Layout), "a list of Layouts"),
    "define_precompute": (_is(Definition), "a Definition, as `tables.precompute(layout)` does"),
    "define_accumulate": (_is(Definition), "a Definition, as `Operands.sum_over_spans` does"),
    "table_size": (lambda result: result in range(2, 7), "a number of inputs from 2 to 6"),
    "span_bytes": (_is(int), "an integer, such as `workspace.span_bytes`"),
}


class Schedule(ABC):
    """A way to turn the definitions into fast code, with knobs to tune.

    Three knobs are also read by the library's driver, so every schedule has them:

    streams  The kernel walks this many runs of blocks side by side.
    tokens   The kernel takes this many tokens at a time.
    panel    At most this many blocks meet the whole batch before the next do.

    It may also have `panel_inputs`. Unless that is 0, about so many of a panel's inputs meet the batch at a time.

    Blocks and tokens that are left over go to the kernel for `plainest`.

    `precompute_knobs` names the knobs that the precompute depends on. Each is passed by keyword to those of
    `precompute`, `define_precompute` and `span_bytes` that have a parameter of its name.
    """

    name: str
    targets: ClassVar[Sequence[str]]
    knobs: ClassVar[Mapping[str, Sequence[int]]]
    precompute_knobs: ClassVar[Sequence[str]] = ()
    estimated: ClassVar[bool] = False  # whether its heuristic was chosen without timing the alternatives
    lossy: ClassVar[float] = 0  # the NMSE that it may reach, if over the usual bound. It is then used only by name.
    most_stack: ClassVar[int] = 0  # bytes. Unless it is 0, a kernel for a batch that takes more is refused.

    pins: Pins = ()
    _samples: Mapping[str, Sampled] = {}
    load_again: "Callable[[], Schedule] | None" = None  # set by whatever loaded it from a file

    def __init_subclass__(cls) -> None:
        for name, method in vars(cls).items():
            if name in _RESULTS and inspect.isfunction(method):
                setattr(cls, name, checked(method, *_RESULTS[name]))

    def layout(self, format: Format) -> Layout:
        """Raises TmacError for a format that the schedule doesn't serve. No knob may change the layout."""
        return planes32(format)

    def layouts(self, format: Format) -> Sequence[Layout]:
        """The fastest first. Of those for a grid, the first is taken that the user's limit on memory allows."""
        return [self.layout(format)]

    def on(self, target: Target) -> "Schedule":
        """Itself, or a variant for one of its targets."""
        return self

    def reads(self, layout: Layout) -> bool:
        """Whether it can take some batches of weights that were packed for another schedule."""
        try:
            return layout in self.layouts(layout.format)
        except TmacError:
            return False

    def preference(self, format: Format, batch: int) -> int:
        """The highest at a batch of 1 gives a format its layout. Untuned, each batch goes to its highest reader."""
        return 0

    def define_precompute(self, layout: Layout) -> Definition:
        return tables.precompute(layout)

    def define_accumulate(self, layout: Layout, knobs: Knobs) -> Definition:
        return lookup.accumulate(layout, knobs["streams"], knobs["tokens"])

    def span_bytes(self, layout: Layout) -> int:
        """The workspace that the precompute fills for each span of a token."""
        return tables.workspace(layout).span_bytes

    @abstractmethod
    def precompute(self, sch: Scheduler, layout: Layout) -> None:
        """Transforms the precompute, through `compiler.scheduling.Scheduler`."""

    @abstractmethod
    def accumulate(self, sch: Scheduler, layout: Layout, knobs: Knobs) -> None:
        """Transforms the accumulate."""

    @abstractmethod
    def heuristic(self, problem: Problem) -> Knobs:
        """Good knobs, with no measurement. One that it leaves out takes its first value."""

    def allows(self, problem: Problem, knobs: Knobs) -> bool:
        """The constraints among the knobs."""
        fits = knobs["tokens"] <= problem.batch and knobs["streams"] <= knobs["panel"]
        return fits and (problem.batch >= PROMPT or not knobs.get("panel_inputs"))

    def is_elastic(self, knobs: Knobs) -> bool:
        """Whether the kernel loops over its tile two tokens at a time, so that it could as well stop at any batch."""
        return False

    def plainest(self) -> Knobs:
        """Knobs for one stream and one token. Threads' smallest tasks go to that kernel, so it prefetches if it can."""
        first = {name: values[0] for name, values in self.knobs.items()}
        if "prefetch" in first:
            first["prefetch"] = min(self.knobs["prefetch"], key=lambda distance: abs(distance - 2048))
        return Knobs(**first).but(streams=1, tokens=1)

    # The rest is the same for every schedule.

    def accepts(self, problem: Problem, knobs: Knobs) -> bool:
        """Whether knobs from anywhere, such as an old record, are a point of this problem's space."""
        known = knobs.keys() == self.knobs.keys() and all(knobs[name] in self._values(name) for name in knobs)
        return known and self.allows(problem, knobs)

    def adopt(self, problem: Problem, knobs: Knobs) -> Knobs | None:
        """What a record's knobs mean today, if they are allowed. The heuristic gives any knob that they lack."""
        kept = Knobs(**{name: value for name, value in knobs.items() if name in self.knobs})
        if len(kept) == len(self.knobs):
            return kept if self.accepts(problem, kept) else None
        return self._combinations(problem).nearest(self._first_guess(problem), **kept)

    def space(self, problem: Problem) -> list[Knobs]:
        """Every point. It is called only if a schedule overrides it, to list the points itself."""
        return list(self._combinations(problem))

    def points(self, problem: Problem) -> Space:
        """The space, to be sampled and searched without being listed."""
        every = self._combinations(problem)
        if getattr(self.space, "__func__", None) is Schedule.space:
            return every
        return Space(every.values, every.allows, [self._completed(knobs) for knobs in self.space(problem)])

    def untuned(self, problem: Problem) -> Knobs:
        """The heuristic, or the nearest knobs to it that the pins allow. Pins that this batch rules out are ignored."""
        free = self._first_guess(problem)
        return (self.points(problem).nearest(free) or free) if self.pins else free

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

    def check_contract(self) -> None:
        if missing := [name for name in ("name", "targets", "knobs") if not getattr(self, name, None)]:
            raise TmacError(f"the schedule {type(self).__name__} must declare `{missing[0]}`")
        if isinstance(self.targets, str) or not set(self.targets) <= set(TARGETS):
            raise TmacError(f"the targets of {self.name} must be a tuple of names from {', '.join(TARGETS)}")
        for knob in ("streams", "tokens", "panel", *self.knobs):
            values = self.knobs.get(knob)
            if not (isinstance(values, Sequence) and values and all(type(value) is int for value in values)):
                raise TmacError(f"the knobs of {self.name} must give `{knob}` a tuple of integers")
        if isinstance(self.precompute_knobs, str) or not set(self.precompute_knobs) <= self.knobs.keys() - _DRIVERS:
            raise TmacError(f"the precompute_knobs of {self.name} must be a tuple of its own knobs, not the driver's")

    def _first_guess(self, problem: Problem) -> Knobs:
        return self._completed(self.heuristic(problem))

    def _completed(self, knobs: Knobs) -> Knobs:
        """A subclass need not mention every knob that it inherits."""
        firsts = Knobs(**{name: values[0] for name, values in self.knobs.items()})
        return firsts.but(**{name: each.default for name, each in self._samples.items()}).but(**knobs)

    def _combinations(self, problem: Problem) -> Space:
        values = {name: self._values(name) for name in self.knobs}
        return Space(values, functools.partial(self.allows, problem))

    def _values(self, name: str) -> list[int]:
        return [value for value in self.knobs[name] if value in dict(self.pins).get(name, [value])]

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Another process can't import a file's class, so it loads the same source."""
        state: dict[str, Any] = {"name": self.name, "pins": self.pins}
        if self._samples:
            state |= {name: getattr(self, name) for name in ("_samples", "knobs", "precompute_knobs")}
        return (self.load_again, (), state) if self.load_again else super().__reduce__()
