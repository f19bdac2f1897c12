"""Tuning one problem: rounds of trials, then a final."""

import datetime
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .. import records
from ..bundle import choosing
from ..knobs import Knobs, Problem
from ..records import Record, Status
from ..registry import source_digest
from ..runtime.errors import TmacError
from ..schedule import Schedule
from ..targets import Target
from ..timing.ring import copies_for
from ..timing.rounds import steady
from ..timing.worker import Crashed
from .building import Builders, Files
from .device import LocalDevice, Wrong
from .search import Search

_TRIAL_ROUNDS, _FINAL_ROUNDS = 4, 15
_FINALISTS = 5
_MARGIN = 0.01  # by which a challenger must beat the knobs in use
_FAILURES: dict[type[Exception], Status] = {Wrong: "wrong", Crashed: "crashed", TimeoutError: "timeout"}


class Log:
    """One CPU's and one target's records, shipped and the user's."""

    def __init__(self, cpu_name: str, target: Target) -> None:
        self.cpu, self.target, self._path = cpu_name, target, records.log_path(cpu_name)
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.open("ab").close()
        except OSError as error:
            raise TmacError(
                f"{self._path} can't be written ({error.strerror}): set TMAC_HOME to a folder that can"
            ) from None
        self.records = [
            record
            for path in records.shipped_logs() + records.user_logs()
            for record in records.read_log(path)
            if (record.cpu, record.target) == (cpu_name, target.name)
        ]

    def add(self, record: Record) -> Record:
        record = replace(record, time=datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"))
        records.append(self._path, record)
        self.records.append(record)
        return record


class Contest:
    def __init__(self, problem: Problem, schedule: Schedule, log: Log, builders: Builders, device: LocalDevice) -> None:
        self._problem, self._schedule, self._log = problem, schedule, log
        self._builders, self._device = builders, device
        self._heuristic, self._source = schedule.heuristic(problem), source_digest(schedule)
        known = choosing.winners(log.target, None, any_cpu=False)
        self._in_use = choosing.choose(problem, schedule, known).knobs
        earlier = [
            record
            for record in log.records
            if (record.schedule, record.source) == (schedule.name, self._source)
            and schedule.accepts(record.problem, record.knobs)
        ]
        self.trials = {record.knobs: record for record in earlier if record.problem == problem}
        self._search = Search(
            problem, schedule.space(problem), ((r.problem, r.knobs, r.ratio) for r in earlier), seed=len(earlier)
        )
        self._winner: Record | None = None
        self._round_seconds, self._pass_seconds = 0.0, 0.0
        (trusted,) = self._build([self._heuristic])
        if isinstance(trusted, str):
            raise TmacError(f"the heuristic of {schedule.name} can't be built for {problem}: {trusted}")
        self._trusted = trusted
        try:
            device.time(problem, [trusted], 1)
        except tuple(_FAILURES) as error:
            raise self._heuristic_failure(error) from None

    @property
    def finished(self) -> bool:
        return self._winner is not None

    @property
    def best(self) -> Record | None:
        return self._winner or next(iter(self._ranked()), None)

    def advance(self, deadline: float) -> None:
        start = time.monotonic()
        final_seconds = self._pass_seconds * (_FINALISTS + 5) * (_FINAL_ROUNDS + 1)
        in_time = not self._round_seconds or start + self._round_seconds + final_seconds < deadline
        proposals = self._search.propose(max(4, len(self._builders))) if in_time else []
        if not proposals:
            self._winner = self._final()
            return
        for (knobs, predicted), files in zip(proposals, self._build([knobs for knobs, _ in proposals]), strict=True):
            record = self.trials[knobs] = self._log.add(replace(self._trial(knobs, files), predicted=predicted))
            self._search.observe(self._problem, knobs, record.ratio)
        self._round_seconds = time.monotonic() - start

    def _trial(self, knobs: Knobs, files: Files | str) -> Record:
        if isinstance(files, str):
            return self._record(knobs, "unbuildable", detail=files)
        try:
            seconds = self._device.time(self._problem, [self._trusted, files], _TRIAL_ROUNDS)
        except tuple(_FAILURES) as error:
            return self._record(knobs, _FAILURES[type(error)], detail=str(error))
        heuristic, own = steady(seconds)
        self._pass_seconds = heuristic * copies_for(self._problem.workload, self._problem.batch)
        return self._record(knobs, "ok", seconds=own, heuristic_seconds=heuristic)

    def _final(self) -> Record:
        """The best trials meet the heuristic and the knobs in use. The winner was picked for being lucky as well as
        fast, so it must then beat them again, in fresh rounds."""
        holders = list(dict.fromkeys([self._heuristic, self._in_use]))
        field = list(dict.fromkeys([*holders, *(record.knobs for record in self._ranked()[:_FINALISTS])]))
        built = {
            knobs: files for knobs, files in zip(field, self._build(field), strict=True) if not isinstance(files, str)
        }
        while True:
            try:
                return self._decide(built, [knobs for knobs in holders if knobs in built])
            except tuple(_FAILURES) as error:  # one of them fails only now and then, or no longer works
                if len(built) == 1:
                    raise self._heuristic_failure(error) from None
                built = self._without_failures(built)

    def _decide(self, built: dict[Knobs, Files], holders: Sequence[Knobs]) -> Record:
        seconds = self._retime(built)
        challenger = min(seconds, key=seconds.__getitem__)
        if challenger != holders[-1]:
            seconds = self._retime({knobs: built[knobs] for knobs in (*holders, challenger)})
        winner = min(seconds, key=lambda knobs: seconds[knobs] * (1 if knobs == holders[-1] else 1 + _MARGIN))
        record = self._record(winner, "best", seconds=seconds[winner], heuristic_seconds=seconds[self._heuristic])
        return self._log.add(record)

    def _without_failures(self, built: dict[Knobs, Files]) -> dict[Knobs, Files]:
        """Tries each alone. If none fails again, any might be the one, so all the challengers go or, when
        there are none left, the knobs in use."""
        rivals = [knobs for knobs in built if knobs != self._heuristic]
        trials = (self._trial(knobs, built[knobs]) for knobs in rivals)
        failed = [self._log.add(record).knobs for record in trials if not record.ratio]
        suspects = failed or [knobs for knobs in rivals if knobs != self._in_use] or rivals
        return {knobs: files for knobs, files in built.items() if knobs not in suspects}

    def _heuristic_failure(self, error: Exception) -> TmacError:
        cause = f"{_FAILURES[type(error)]}, {error}"
        return TmacError(f"the heuristic of {self._schedule.name} fails on {self._problem}: {cause}")

    def _retime(self, built: dict[Knobs, Files]) -> dict[Knobs, float]:
        seconds = steady(self._device.time(self._problem, list(built.values()), _FINAL_ROUNDS))
        return dict(zip(built, map(float, seconds), strict=True))

    def _ranked(self) -> list[Record]:
        return sorted((record for record in self.trials.values() if record.ratio), key=lambda record: record.ratio or 0)

    def _build(self, all_knobs: Sequence[Knobs]) -> list[Files | str]:
        return self._builders.build(self._log.target, self._schedule, self._problem, all_knobs)

    def _record(self, knobs: Knobs, status: Status, **more: Any) -> Record:
        log, more = (
            self._log,
            {key: float(f"{v:.4g}") if isinstance(v, np.floating | float) else v for key, v in more.items()},
        )
        return Record(log.cpu, log.target.name, self._problem, self._schedule.name, self._source, knobs, status, **more)
