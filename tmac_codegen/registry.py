"""Finds schedules, through the `tmac.schedules` entry points."""

import functools
import importlib.util
import inspect
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING

from .home import digest_files
from .runtime.errors import TmacError
from .runtime.formats import Format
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


def schedule_for(target: Target, format: Format, wanted: "Schedule | str | None" = None) -> "Schedule":
    """The `wanted` schedule, or else the target's default for the format. The error says why none serves it."""
    if isinstance(wanted, str):
        if wanted not in _entry_points():
            raise TmacError(f"{wanted!r} is not a schedule: choose from {', '.join(_entry_points())}")
        wanted = _entry_points()[wanted].load()
    candidates = [wanted] if wanted and not isinstance(wanted, str) else installed()
    refusal = TmacError(f"no schedule among {', '.join(schedule.name for schedule in candidates)} is for {target.name}")
    for schedule in sorted(candidates, key=lambda schedule: -schedule.preference(format)):
        if target.name in schedule.targets:
            try:
                schedule.layout(format)
            except TmacError as error:
                refusal = error
            else:
                return schedule
    raise refusal
