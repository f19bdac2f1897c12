"""Turns the mistakes that the author of a schedule can make into clear errors."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ..compiler.mistakes import checked
from ..definitions.definition import Definition
from ..knobs import Knobs
from ..runtime.errors import TmacError
from ..runtime.layout import Layout
from ..targets import TARGETS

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
    "first_batch": (_is(int, type(None)), "a number of tokens, or None"),
    "layout": (_is(Layout), "a Layout, or raise TmacError for a format that it doesn't serve"),
    "layouts": (_are(Layout), "a list of Layouts"),
    "define_precompute": (_is(Definition), "a Definition, as `tables.precompute(layout)` does"),
    "define_accumulate": (_is(Definition), "a Definition, as `Operands.sum_over_spans` does"),
    "table_size": (lambda result: result in range(2, 7), "a number of inputs from 2 to 6"),
    "span_bytes": (_is(int), "an integer, such as `workspace.span_bytes`"),
}


def check_results(kind: type) -> None:
    """Wraps the methods that a subclass of Schedule defines."""
    for name, method in vars(kind).items():
        if name in _RESULTS and inspect.isfunction(method):
            setattr(kind, name, checked(method, *_RESULTS[name]))


def check_declarations(schedule: Any) -> None:
    if missing := [name for name in ("name", "targets", "knobs") if not getattr(schedule, name, None)]:
        raise TmacError(f"the schedule {type(schedule).__name__} must declare `{missing[0]}`")
    if isinstance(schedule.targets, str) or not set(schedule.targets) <= set(TARGETS):
        raise TmacError(f"the targets of {schedule.name} must be a tuple of names from {', '.join(TARGETS)}")
    for knob in ("streams", "tokens", "panel", *schedule.knobs):
        values = schedule.knobs.get(knob)
        if not (isinstance(values, Sequence) and values and all(type(value) is int for value in values)):
            raise TmacError(f"the knobs of {schedule.name} must give `{knob}` a tuple of integers")
    shared = schedule.precompute_knobs
    if isinstance(shared, str) or not set(shared) <= schedule.knobs.keys() - _DRIVERS:
        raise TmacError(f"the precompute_knobs of {schedule.name} must be a tuple of its own knobs, not the driver's")
