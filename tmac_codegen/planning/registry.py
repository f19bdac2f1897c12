"""Finds schedules, in files and through the `tmac.schedules` entry points, and lines them up for a format."""

import contextlib
import copy
import functools
import importlib.util
import os
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ..knobs import Knobs, Pins, Problem, pins_text
from ..machines.target import architectures
from ..runtime.errors import TmacError
from ..runtime.files import PathLike
from ..runtime.formats import Format
from ..runtime.layout import Layout
from ..storage.sources import module_files, with_imports
from ..targets import Target
from .memory import check_memory, fits, growth
from .sampled_knobs import with_sampled_knobs
from .schedule_files import ScheduleFile, is_provided

if TYPE_CHECKING:
    from ..schedule import Schedule, Tunable

Rival = TypeVar("Rival", bound="Tunable[Any]")


@functools.cache
def _entry_points() -> dict[str, EntryPoint]:
    return {point.name: point for point in sorted(entry_points(group="tmac.schedules"), key=lambda point: point.name)}


def installed_code() -> tuple[list[str], list[Path]]:
    """The entry points of schedules and machines, and their files with all that those import. It loads no TVM."""
    points = [*_entry_points().values(), *sorted(entry_points(group="tmac.machines"), key=lambda point: point.name)]
    modules = (point.module.split(".") for point in points)
    files = [file for top, *inner in modules if (path := _locate(top)) for file in module_files(path, inner)]
    c_files = [path for each in architectures().values() for path in sorted(each.folder.glob("*.[ch]"))]
    return [f"{point.name} = {point.value}" for point in points], [*with_imports(files, _locate), *c_files]


@functools.cache
def _locate(name: str) -> Path | None:
    spec = None if is_provided(name) else importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations:
        return Path(next(iter(spec.submodule_search_locations)))
    return Path(spec.origin).with_suffix("") if spec and spec.origin else None


def installed() -> list["Schedule"]:
    return [find_schedule(name) for name in _entry_points()]


def find_schedule(wanted: "Schedule | PathLike") -> "Schedule":
    if not isinstance(wanted, str | os.PathLike):
        return copy.copy(wanted)  # kernels are remembered by their schedule, which its owner may go on to change
    if file := ScheduleFile.named(os.fspath(wanted)):
        schedule = file.load()
        if getattr(schedule, "name", "") in ("", *_entry_points()):  # its records must not pass for another's
            schedule.name = Path(file.path).name
    elif wanted in _entry_points():
        schedule = _entry_points()[str(wanted)].load()
    else:
        raise TmacError(f"{wanted!r} is not a schedule: give a .py file, or one of {', '.join(_entry_points())}")
    schedule.check_contract()
    return schedule


@dataclass(frozen=True)
class Wanted:
    """What a user asks for in place of the defaults: one schedule, the only values that some knobs may take, or
    the multiple of their file's size that packed weights may reach."""

    schedule: "Schedule | PathLike | None" = None
    pins: Pins = ()
    memory: float | None = None

    def __post_init__(self) -> None:
        check_memory(self.memory)

    @property
    def is_experiment(self) -> bool:
        """Whether it may lead to kernels that neither a heuristic nor the tuner chose."""
        return bool(self.schedule or self.pins)

    def __str__(self) -> str:
        name = (
            os.fspath(self.schedule)
            if isinstance(self.schedule, str | os.PathLike)
            else getattr(self.schedule, "name", "")
        )
        return f"{name} {pins_text(self.pins)}".strip()


DEFAULTS = Wanted()


def rank(schedule: "Schedule", layout: Layout, batch: int) -> tuple[int, int]:
    """Untuned, a batch goes to the last schedule to have taken over by then. On a tie, the more specialised wins.

    If none has taken over, as where the layout's owner can't be used, the most general takes it.
    """
    first = schedule.first_batch(layout)
    targets = len(schedule.targets)
    return (first, -targets) if first is not None and first <= batch else (-1, targets)


@dataclass(frozen=True)
class Lineup:
    """A format's one layout on a target, and the schedules that compete to read it."""

    target: Target
    layout: Layout
    schedules: tuple["Schedule", ...]

    def favourite(self, batch: int) -> "Schedule":
        return max(self.schedules, key=lambda schedule: rank(schedule, self.layout, batch))

    @property
    def layout_name(self) -> str:
        return self.layout.name

    @property
    def rows(self) -> int:
        return self.layout.rows

    def favourite_for(self, problem: Problem) -> "Schedule":
        return self.favourite(problem.batch)

    def source(self, schedule: "Schedule", knobs: Knobs) -> str:
        from .kernels import Kernel  # here, so that a library from the cache needs no TVM

        return Kernel(self.target, schedule, self.layout, knobs).source

    def require_pins_to_fit(self, problem: Problem) -> None:
        schedule = self.favourite(problem.batch)
        if schedule.pins and not schedule.points(problem).nearest(schedule.heuristic(problem)):
            raise TmacError(f"the constraints of {schedule.name} rule out {pins_text(schedule.pins)} for {problem}")


def lineup(target: Target, format: Format, wanted: "Wanted | Schedule | str" = DEFAULTS) -> Lineup:
    """In the first layout that fits in memory, by the schedules' rank for one token, or else in the smallest.

    A schedule that is wanted has its own layouts and no rival. The error says why none serves the format.
    """
    wanted = wanted if isinstance(wanted, Wanted) else Wanted(wanted)
    offered = [find_schedule(wanted.schedule)] if wanted.schedule else [each for each in installed() if not each.lossy]
    candidates = [schedule.on(target) for schedule in offered if target.name in schedule.targets]
    refusal = TmacError(f"no schedule among {', '.join(schedule.name for schedule in offered)} is for {target.name}")
    offers = []
    for schedule in sorted(candidates, key=lambda schedule: -len(schedule.targets)):  # the last has the refusal
        try:
            stands_back = schedule.leaves_to_lookup(format)
            offers += [((not stands_back, rank(schedule, each, 1)), each) for each in schedule.layouts(format)]
        except TmacError as error:
            refusal = error
    if not offers:
        raise refusal
    layouts = [layout for _, layout in sorted(offers, key=lambda offer: offer[0], reverse=True)]
    layout = next((each for each in layouts if fits(each, wanted.memory)), min(layouts, key=growth))
    return _reading(target, layout, candidates, wanted.pins)


def lineups(target: Target, format: Format, wanted: Wanted = DEFAULTS) -> list[Lineup]:
    """The default, then one for each other layout that fits in memory, holds any weights and can take the pins."""
    found = [lineup(target, format, wanted)]
    if wanted.schedule:
        return found
    candidates = [each.on(target) for each in installed() if not each.lossy and target.name in each.targets]
    for schedule in candidates:
        with contextlib.suppress(TmacError):
            for layout in schedule.layouts(format):
                is_new = all(layout != each.layout and layout.name != each.layout.name for each in found)
                if is_new and fits(layout, wanted.memory) and not layout.symbols:
                    found.append(_reading(target, layout, candidates, wanted.pins))
    return found


def _reading(target: Target, layout: Layout, candidates: list["Schedule"], pins: Pins) -> Lineup:
    readers = [with_sampled_knobs(rival, target, layout) for rival in candidates if rival.reads(layout)]
    return Lineup(target, layout, pinned(readers, pins))


def pinned(rivals: list[Rival], pins: Pins) -> tuple[Rival, ...]:
    """Those that have the knobs and their values."""
    for name, values in pins:
        having = [rival for rival in rivals if set(values) & set(rival.knobs.get(name, ()))]
        known = sorted({value for rival in rivals for value in rival.knobs.get(name, ())})
        if not known:
            raise TmacError(f"{rivals[0].name} has no knob {name!r}: its knobs are {', '.join(rivals[0].knobs)}")
        if not set(values) <= set(known):
            raise TmacError(f"{pins_text(((name, values),))} is not allowed: choose from {', '.join(map(str, known))}")
        rivals = having
    return tuple(rival.pinned(pins) if pins else rival for rival in rivals)
