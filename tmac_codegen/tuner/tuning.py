"""`tune`: shares a time budget among layers, and keeps for each the fastest knobs that are verifiably right."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..devices.addresses import open_devices
from ..devices.device import Device
from ..devices.kinds import kind_of
from ..knobs import USUAL_CONTEXT, AnyProblem, AttentionProblem, Problem, pins_of
from ..planning import choosing
from ..planning.attention import attention_lineup
from ..planning.records import Record
from ..planning.registry import Lineup, Wanted, find_schedule, lineups
from ..planning.selection import Named, Selection, select
from ..runtime.errors import TmacError
from ..runtime.files import PathLike
from ..runtime.formats import Format
from ..schedule import Schedule
from ..targets import Target
from .building import Builders, Rivals
from .contest import Contest
from .layouts import choose_layout
from .log import Log
from .search import load_xgboost

_SECONDS_A_PROBLEM, _LONGEST_BY_DEFAULT = 30, 600
MODEL_BATCHES = 1, 256  # decoding and a prompt


@dataclass(frozen=True)
class Job:
    """What is known once the device has been asked what it is."""

    selection: Selection
    target: Target  # with the system of the device's own programs
    searches: int


@dataclass(frozen=True)
class Progress:
    problem: AnyProblem
    trials: int
    best: Record | None  # the fastest trial so far or, once `finished`, the winner or the choice of a layout
    finished: bool
    seconds_left: float
    seconds: float  # the whole budget
    devices: int = 1


def tune(
    workloads: Named | Iterable[Named],
    target: str = "host",
    *,
    device: str = "local",
    minutes: float | None = None,
    batches: int | Sequence[int] | None = None,
    threads: int | Sequence[int] | None = None,
    schedule: Schedule | PathLike | None = None,
    knobs: Mapping[str, int | Sequence[int]] | None = None,
    memory: float | None = None,
    layouts: bool = False,
    context: int = USUAL_CONTEXT,
    progress: Callable[[Progress], object] = lambda progress: None,
    starting: Callable[[Job], object] = lambda job: None,
) -> list[Record]:
    """Tunes on a device, logs every trial, and returns the winners, which `export` and `linear` then use.

    Layers that the time doesn't reach have no winner. They borrow their neighbours', and a rerun starts with them.
    `memory` is as in `export`. Winners hold for the layout that they were found in.
    With `layouts`, it first chooses each format's layout for these batches.
    Attention is tuned with `context` keys.
    `starting` is called before the first trial.
    """
    if minutes is not None and not 0 < minutes < math.inf:
        raise TmacError(f"minutes must be more than 0, not {minutes}")
    if layouts and (schedule or knobs):
        raise TmacError("layouts are compared with all their schedules and knobs: leave out the schedule and the pins")
    with open_devices(device) as devices, contextlib.ExitStack() as stack:
        machine = devices[0]
        found = machine.target(target)
        selection = select(workloads, [found])
        counts = [machine.default_threads] if threads is None else _listed(threads)
        sizes = default_batches(selection) if batches is None else _listed(batches)
        if selection.layers and (schedule or knobs):  # which are for the layers
            selection.attention.clear()
        shares = _shares(selection, sizes, counts, context, min(each.cores for each in devices))
        starting(Job(selection, replace(found, system=machine.bundle_system), len(shares)))
        wanted = Wanted(find_schedule(schedule) if schedule else None, pins_of(knobs), memory)
        (known,) = choosing.winners([found], here=machine.processor.name)
        formats = dict.fromkeys(workload.format for workload in selection.layers)
        rivals: dict[Any, list[Rivals]] = {
            format: [choosing.lineup_in_use(found, format, known, wanted)] for format in formats
        }
        for problem in (each for each in shares if isinstance(each, Problem)):
            rivals[problem.workload.format][0].require_pins_to_fit(problem)
        for format, own in rivals.items() if layouts else ():
            own += [each for each in lineups(found, format, wanted) if each.layout != own[0].layout]
        rivals |= {each.cache: [attention_lineup(found, each.cache, wanted.pins)] for each in selection.attention}
        default = _LONGEST_BY_DEFAULT if selection.has_model else _SECONDS_A_PROBLEM * len(shares)
        budget = 60 * minutes if minutes else min(default, _LONGEST_BY_DEFAULT)
        builders = stack.enter_context(Builders())
        load_xgboost()  # while they load TVM
        return _Run(shares, rivals, budget, Log(machine.processor.name, found), builders, devices, progress).winners()


def default_batches(selection: Selection) -> Sequence[int]:
    return MODEL_BATCHES if selection.has_model else (1,)


class _Run:
    """`rivals` has each format's layout in use, and then any that it is to be compared with."""

    def __init__(
        self,
        shares: Mapping[AnyProblem, float],
        rivals: Mapping[Any, Sequence[Rivals]],
        budget: float,
        log: Log,
        builders: Builders,
        devices: Sequence[Device],
        progress: Callable[[Progress], object],
    ) -> None:
        self._shares, self._rivals, self._budget, self._end = shares, rivals, budget, time.monotonic() + budget
        self._log, self._builders, self._devices, self._progress = log, builders, devices, progress
        # Layouts are compared on a format's largest layer, which is searched once for each.
        self._compared: dict[Format, list[AnyProblem]] = {}
        for format in (format for format, own in rivals.items() if len(own) > 1):
            problems = [problem for problem in shares if problem.workload.format == format]
            self._compared[format] = [problem for problem in problems if problem.workload == problems[0].workload]
        again = (shares[each] * (len(rivals[format]) - 1) for format, some in self._compared.items() for each in some)
        self._shares_left = sum(shares.values()) + sum(again)

    def winners(self) -> list[Record]:
        winners: dict[AnyProblem, Record] = {}
        in_use = {format: own[0] for format, own in self._rivals.items()}
        # A comparison that is cut short is of no use, so time is checked between them. The longest ago go first.
        when = {r.problem.workload.format: r.time for r in self._log.records if r.status == "layout"}
        for format in sorted(self._compared, key=lambda format: when.get(format, "")):
            if winners and time.monotonic() >= self._end:
                break
            in_use[format], found = self._choose_layout(format)
            winners |= {record.problem: record for record in found}
        tuned = {(record.problem, record.layout) for record in self._log.records if record.status == "best"}
        rest = [problem for problem in self._shares if problem not in winners]
        for problem in sorted(rest, key=lambda each: (each, in_use[each.workload.format].layout_name) in tuned):
            if winners and time.monotonic() >= self._end:
                break
            winners[problem] = self._search(problem, in_use[problem.workload.format])
        return list(winners.values())

    def _choose_layout(self, format: Format) -> tuple[Lineup, list[Record]]:
        found: dict[Lineup, list[Record]] = {rivals: [] for rivals in self._rivals[format]}
        for problem in self._compared[format]:
            for rivals, records in found.items():
                records.append(self._search(problem, rivals))
        chosen = self._log.add(choose_layout(found, self._builders, self._devices[0]))
        self._report(chosen.problem, 0, chosen, True)
        return next(each for each in found.items() if each[0].layout.name == chosen.layout)

    def _search(self, problem: AnyProblem, rivals: Rivals) -> Record:
        # Shares are of the time that is left, so one problem's overrun is spread over the rest.
        now = time.monotonic()
        deadline = now + (self._end - now) * self._shares[problem] / self._shares_left
        self._shares_left -= self._shares[problem]
        contest = Contest(problem, rivals, self._log, self._builders, self._devices)
        while not contest.finished:
            contest.advance(deadline)
            self._report(problem, len(contest.trials), contest.best, contest.finished)
        assert contest.best
        return contest.best

    def _report(self, problem: AnyProblem, trials: int, best: Record | None, finished: bool) -> None:
        left = max(0, self._end - time.monotonic())
        self._progress(Progress(problem, trials, best, finished, left, self._budget, len(self._devices)))


def _listed(counts: int | Sequence[int]) -> Sequence[int]:
    return [counts] if isinstance(counts, int) else counts


def _shares(
    selection: Selection, batches: Sequence[int], threads: Sequence[int], context: int, cores: int
) -> dict[AnyProblem, float]:
    """Each layer's share of the run time. The largest go first, and the others start from what they teach."""
    if not batches or min(batches) < 1:
        raise TmacError(f"batches must each be at least 1, not {list(batches)}")
    if not threads or min(threads) < 1 or max(threads) > cores:
        raise TmacError(f"threads must be from 1 to the {cores} cores at hand, not {list(threads)}")
    layers = sorted(selection.layers.items(), key=lambda layer: -layer[0].nbytes * layer[1])
    counts: dict[AnyProblem, int] = {}
    for batch, count in itertools.product(batches, threads):
        counts |= {Problem(workload, batch, count): copies for workload, copies in layers}
        counts |= {
            AttentionProblem(each, batch, count, context): copies for each, copies in selection.attention.items()
        }
    for problem in counts:
        kind_of(problem).copies(problem, None)  # which refuses one that is too large
    return {problem: float(problem.nbytes * copies) for problem, copies in counts.items()}
