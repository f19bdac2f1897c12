"""Finds schedules, through the `tmac.schedules` entry points."""

import functools
import importlib.util
import inspect
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, cast

from .home import digest_files
from .runtime.errors import TmacError
from .runtime.formats import Format
from .runtime.layout import Layout
from .targets import Target

if TYPE_CHECKING:
    from .schedule import Schedule


@functools.cache
def _entry_points() -> dict[str, EntryPoint]:
    return {point.name: point for point in sorted(entry_points(group="tmac.schedules"), key=lambda point: point.name)}


def installed_digest() -> str:
    """Changes with any installed schedule's source. It imports none of them, and so no TVM."""
    specs = (importlib.util.find_spec(point.module) for point in _entry_points().values())
    return digest_files(Path(spec.origin) for spec in specs if spec and spec.origin)


@functools.cache
def source_digest(schedule: "Schedule") -> str:
    """Changes with the file that defines the schedule, and with those of the schedules that it extends."""
    *classes, _contract, _abc, _object = type(schedule).__mro__
    return digest_files(Path(inspect.getfile(cls)) for cls in classes)


def installed() -> list["Schedule"]:
    return [point.load() for point in _entry_points().values()]


def find_schedule(wanted: "Schedule | str") -> "Schedule":
    if not isinstance(wanted, str):
        return wanted
    if wanted not in _entry_points():
        raise TmacError(f"{wanted!r} is not a schedule: choose from {', '.join(_entry_points())}")
    return cast("Schedule", _entry_points()[wanted].load())


@dataclass(frozen=True)
class Lineup:
    """A format's one layout on a target, and the schedules that compete to read it."""

    target: Target
    layout: Layout
    schedules: tuple["Schedule", ...]

    def favourite(self, batch: int) -> "Schedule":
        return max(self.schedules, key=lambda schedule: schedule.preference(self.layout.format, batch))


def lineup(target: Target, format: Format, wanted: "Schedule | str | None" = None) -> Lineup:
    """With `wanted`, that schedule has its own layout and no rival. The error says why none serves the format."""
    offered = [find_schedule(wanted)] if wanted else installed()
    candidates = [schedule for schedule in offered if target.name in schedule.targets]
    refusal = TmacError(f"no schedule among {', '.join(schedule.name for schedule in offered)} is for {target.name}")
    for schedule in sorted(candidates, key=lambda schedule: -schedule.preference(format, 1)):
        try:
            layout = schedule.layout(format)
        except TmacError as error:
            refusal = error
        else:
            return Lineup(target, layout, tuple(rival for rival in candidates if rival.reads(layout)))
    raise refusal
