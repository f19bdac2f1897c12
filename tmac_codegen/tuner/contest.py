"""Tuning one problem: rounds of trials among the schedules that read its layout, then a final."""

import math
import queue
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from ..devices.device import Device
from ..devices.process import Files
from ..devices.rounds import steady
from ..devices.worker import Crashed
from ..knobs import AnyProblem, pins_text
from ..planning import choosing
from ..planning.records import Record, Status
from ..runtime.errors import TmacError
from ..storage.home import digest
from ..workloads.reference import Wrong
from .building import Builders, Candidate, Rivals, chosen, untuned
from .history import standing_trials
from .log import Log
from .search import Search

# The fewest rounds, the most, and the seconds that each entrant is timed for. A prompt's long passes need few.
_TRIAL_ROUNDS, _FINAL_ROUNDS = (2, 4, 0.1), (5, 15, 0.4)
_FINALISTS = 5
_MARGIN = 0.01  # by which a challenger must beat the knobs in use
_HOPELESS = 1.4  # a schedule whose best takes this many times the leader's time gets no more trials
_FAILURES: dict[type[Exception], Status] = {Wrong: "wrong", Crashed: "crashed", TimeoutError: "timeout"}


class Contest:
    def __init__(
        self, problem: AnyProblem, rivals: Rivals, log: Log, builders: Builders, devices: Sequence[Device]
    ) -> None:
        """Trials are shared among the devices, and the first holds the final."""
        self._problem, self._rivals, self._log = problem, rivals, log
        self._builders, self._devices, self._device = builders, devices, devices[0]
        self._heuristic = untuned(rivals, problem)
        self._in_use = chosen(problem, rivals, choosing.winners([rivals.target], here=log.cpu)[0])
        self._built: dict[Candidate, Files | str] = {}
        trusted = self._build([self._heuristic])[self._heuristic]
        if isinstance(trusted, str):
            raise TmacError(f"the heuristic for {problem} can't be built: {trusted}")
        self._trusted = trusted
        self._baseline = digest(self._source(self._heuristic), self._heuristic.knobs)
        spaces = {schedule: schedule.points(problem) for schedule in rivals.schedules}
        self._schedules = [each for each, space in spaces.items() if space.nearest(each.heuristic(problem))]
        earlier = [
            (Candidate(schedule, record.knobs), record)
            for schedule in rivals.schedules
            for record in standing_trials(log.records, problem, rivals, schedule, self._baseline, builders)
        ]
        self.trials = {candidate: record for candidate, record in earlier if record.problem == problem}
        self._search = Search(problem, spaces, rivals.rows, seed=len(earlier))
        for candidate, record in earlier:
            self._search.observe(record.problem, candidate, record.ratio)
        self._winner: Record | None = None
        self._round_seconds = 0.0
        self._copies = self._device.copies(problem)
        try:
            self._pass_seconds = self._device.time(problem, [trusted], 1).item() * self._copies
        except tuple(_FAILURES) as error:
            raise self._heuristic_failure(error) from None

    @property
    def finished(self) -> bool:
        return self._winner is not None

    @property
    def best(self) -> Record | None:
        return self._winner or next((self.trials[candidate] for candidate in self._ranked()), None)

    def advance(self, deadline: float) -> None:
        start = time.monotonic()
        final_seconds = self._pass_seconds * (_FINALISTS + 5) * (self._rounds(*_FINAL_ROUNDS) + 1)
        in_time = not self._round_seconds or start + self._round_seconds + final_seconds < deadline
        each = -(-max(4, len(self._builders)) // len(self._devices))
        proposals = self._propose(each * len(self._devices)) if in_time else {}
        if not proposals:
            self._winner = self._final()
            return
        for candidate, record in self._trials(self._build(list(proposals))):
            self.trials[candidate] = self._log.add(replace(record, predicted=_brief(proposals[candidate])))
            self._search.observe(self._problem, candidate, record.ratio)
        self._round_seconds = time.monotonic() - start

    def _propose(self, count: int) -> dict[Candidate, float | None]:
        """Each with its predicted ratio. The knobs in use go first, and each rival's own openings, which show
        whether it stands a chance."""
        best = {candidate.schedule: self.trials[candidate].ratio or 0 for candidate in reversed(self._ranked())}
        best[self._heuristic.schedule] = min(1, best.get(self._heuristic.schedule, 1))
        hopeful = [each for each in self._schedules if best.get(each, 1e9) <= _HOPELESS * min(best.values())]
        openings = [self._in_use]
        openings += [Candidate(each, knobs) for each in self._schedules for knobs in each.openings(self._problem)]
        proposals: dict[Candidate, float | None] = {
            candidate: None for candidate in openings if candidate != self._heuristic and candidate not in self.trials
        }
        return self._search.propose(max(0, count - len(proposals)), hopeful) | proposals

    def _trials(self, built: dict[Candidate, Files | str]) -> Iterator[tuple[Candidate, Record]]:
        """Each runs on the next device that is idle, beside the heuristic on that same device."""
        if len(self._devices) == 1:  # in this thread, where Ctrl-C reaches it
            yield from ((candidate, self._trial(candidate, files, self._device)) for candidate, files in built.items())
            return
        idle: queue.SimpleQueue[Device] = queue.SimpleQueue()
        for device in self._devices:
            idle.put(device)

        def one(candidate: Candidate) -> tuple[Candidate, Record]:
            device = idle.get()
            try:
                return candidate, self._trial(candidate, built[candidate], device)
            finally:
                idle.put(device)

        with ThreadPoolExecutor(len(self._devices)) as threads:
            yield from threads.map(one, built)

    def _trial(self, candidate: Candidate, files: Files | str, device: Device) -> Record:
        if isinstance(files, str):
            return self._record(candidate, "unbuildable", detail=files)
        try:
            seconds = device.time(self._problem, [self._trusted, files], self._rounds(*_TRIAL_ROUNDS))
        except tuple(_FAILURES) as error:
            return self._record(candidate, _FAILURES[type(error)], detail=str(error))
        heuristic, own = steady(seconds)
        self._pass_seconds = heuristic * self._copies
        return self._record(candidate, "ok", seconds=_brief(own), heuristic_seconds=_brief(heuristic))

    def _rounds(self, fewest: int, most: int, seconds: float) -> int:
        return min(most, max(fewest, math.ceil(seconds / self._pass_seconds)))

    def _final(self) -> Record:
        """The best trials meet the heuristic and the knobs in use. The winner was picked for being lucky as well as
        fast, so it must then beat them again, in fresh rounds."""
        holders = list(dict.fromkeys([self._heuristic, self._in_use]))
        field = self._build([*holders, *self._ranked()[:_FINALISTS]])
        built = {candidate: files for candidate, files in field.items() if not isinstance(files, str)}
        while True:
            try:
                return self._decide(built, [candidate for candidate in holders if candidate in built])
            except tuple(_FAILURES) as error:  # one of them fails only now and then, or no longer works
                if len(built) == 1:
                    raise self._heuristic_failure(error) from None
                built = self._without_failures(built)

    def _decide(self, built: dict[Candidate, Files], holders: Sequence[Candidate]) -> Record:
        seconds = self._retime(built)
        ratios = {candidate: own / seconds[self._heuristic] for candidate, own in seconds.items()}
        challenger = min(seconds, key=seconds.__getitem__)
        if challenger != holders[-1]:
            seconds = self._retime({candidate: built[candidate] for candidate in (*holders, challenger)})
            ratios |= {candidate: own / seconds[self._heuristic] for candidate, own in seconds.items()}
        winner = min(seconds, key=lambda each: seconds[each] * (1 if each == holders[-1] else 1 + _MARGIN))
        own, heuristic = _brief(seconds[winner]), _brief(seconds[self._heuristic])
        limit = _brief(self._device.read_limit() if self._problem.batch < 8 else None)  # longer ones' rings are cached
        peak = _brief(self._device.peak(self._rivals.target) if self._problem.batch > 1 else None)
        figures = {"seconds": own, "heuristic_seconds": heuristic, "read_limit": limit, "peak": peak}
        return self._log.add(self._record(winner, "best", **figures, detail=self._rejection(winner, ratios)))

    def _rejection(self, winner: Candidate, ratios: dict[Candidate, float]) -> str:
        """Why the fastest trial did not win, if it promised more than the heuristic and didn't."""
        leader = next(iter(self._ranked()), winner)
        promised = self.trials[leader].ratio if leader != winner else None
        if not promised or promised >= 1:
            return ""
        if leader not in ratios:
            outcome = "but it was dropped when a finalist failed"
        else:
            outcome = f"and {1 / ratios[leader]:.2f}x when timed again"
            if ratios[leader] < ratios[winner]:
                outcome += ", too small a gain to displace the winner"
        trial = f"{1 / promised:.2f}x the heuristic in its trial"
        return f"The final rejected the leader, {leader.schedule.name} {leader.knobs}: {trial}, {outcome}."

    def _without_failures(self, built: dict[Candidate, Files]) -> dict[Candidate, Files]:
        """Tries each alone. If none fails again, any might be the one, so all the challengers go or, when
        there are none left, the knobs in use."""
        others = [candidate for candidate in built if candidate != self._heuristic]
        trials = {candidate: self._trial(candidate, built[candidate], self._device) for candidate in others}
        failed = [candidate for candidate, record in trials.items() if not record.ratio]
        for candidate in failed:
            self._log.add(trials[candidate])
        suspects = failed or [candidate for candidate in others if candidate != self._in_use] or others
        return {candidate: files for candidate, files in built.items() if candidate not in suspects}

    def _heuristic_failure(self, error: Exception) -> TmacError:
        cause = f"{_FAILURES[type(error)]}, {error}"
        return TmacError(f"the heuristic of {self._heuristic.schedule.name} fails on {self._problem}: {cause}")

    def _retime(self, built: dict[Candidate, Files]) -> dict[Candidate, float]:
        seconds = steady(self._device.time(self._problem, list(built.values()), self._rounds(*_FINAL_ROUNDS)))
        return dict(zip(built, map(float, seconds), strict=True))

    def _ranked(self) -> list[Candidate]:
        ratios = {candidate: record.ratio for candidate, record in self.trials.items() if record.ratio}
        return sorted(ratios, key=ratios.__getitem__)

    def _build(self, candidates: Sequence[Candidate]) -> dict[Candidate, Files | str]:
        new = [candidate for candidate in dict.fromkeys(candidates) if candidate not in self._built]
        self._built.update(zip(new, self._builders.build(self._rivals, self._problem, new), strict=True))
        return {candidate: self._built[candidate] for candidate in candidates}

    def _source(self, candidate: Candidate) -> str:
        return "" if isinstance(self._built[candidate], str) else self._builders.sources(self._rivals, [candidate])[0]

    def _record(self, candidate: Candidate, status: Status, **more: Any) -> Record:
        schedule, rivals = candidate.schedule, self._rivals
        subject = self._log.cpu, rivals.target.name, self._problem, rivals.layout_name
        more |= {"pinned": pins_text(schedule.pins), "baseline": self._baseline}
        return Record(*subject, schedule.name, self._source(candidate), candidate.knobs, status, **more)


def _brief(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.4g}")
