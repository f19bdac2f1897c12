"""Builds candidates side by side, in worker processes."""

import functools
import pickle
import queue
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

import cloudpickle

from ..devices.process import Files
from ..devices.worker import Crashed, Worker
from ..knobs import AnyProblem, AttentionProblem, Knobs, Problem
from ..library.linking import link
from ..planning import choosing
from ..planning.attention import AttentionChoice, AttentionEntry
from ..planning.contents import Choice, Entry, Plan
from ..planning.leftovers import elastic
from ..runtime import cpu
from ..runtime.errors import TmacError

Result = TypeVar("Result")
Rivals = Any  # a Lineup, or an AttentionLineup

_TIMEOUT = 120
_MOST_WORKERS = 8


class Candidate(NamedTuple):
    schedule: Any  # of the problem's kind
    knobs: Knobs


def untuned(rivals: Rivals, problem: AnyProblem) -> Candidate:
    schedule = rivals.favourite_for(problem)
    return Candidate(schedule, schedule.untuned(problem))


def chosen(problem: AnyProblem, rivals: Rivals, known: Sequence[choosing.Winner]) -> Candidate:
    """What `export` would take."""
    choice = choosing.choose(problem, rivals, known) if isinstance(problem, Problem) else rivals.choose(problem, known)
    return Candidate(choice.schedule, choice.knobs)


def build(problem: AnyProblem, rivals: Rivals, candidate: Candidate) -> Files:
    """A whole library, so that a candidate is timed as it would be used."""
    if isinstance(problem, AttentionProblem):
        choice = AttentionChoice(1, candidate.schedule, candidate.knobs, "")
        return link([AttentionEntry(rivals.target, rivals.cache, [choice])], "tmac", static=False)
    tile = candidate.knobs["tokens"]
    wide = elastic(Choice(problem.batch, *candidate, ""), problem, rivals) if problem.batch != tile else None
    left = 0 if wide else problem.batch % tile
    smaller = choosing.choices(problem.workload, problem.threads, rivals, []) if left else []
    choices = [*(choice for choice in smaller if choice.batch <= left), wide or Choice(tile, *candidate, "")]
    plan = Plan(problem.workload.outputs, problem.workload.inputs, problem.threads, choices)
    return link([Entry(rivals.target, rivals.layout, [plan])], "tmac", static=False)


def _attempt(problem: AnyProblem, rivals: Rivals, candidate: Candidate) -> Files | str:
    try:
        return build(problem, rivals, candidate)
    except OSError as error:
        if error.errno:  # such as a full disk, which is no fault of these knobs
            raise
        return str(error)
    except TmacError as error:
        return str(error)
    except Exception as error:
        return f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"


def _source(rivals: Rivals, candidate: Candidate) -> str:
    try:
        return str(rivals.source(*candidate))
    except TmacError:
        return ""


def _outcome(problem: AnyProblem, rivals: Rivals, candidate: Candidate) -> tuple[Files | str, str]:
    """The files and their code's digest, which is cheap only in the worker that has just scheduled the kernel."""
    files = _attempt(problem, rivals, candidate)
    return files, "" if isinstance(files, str) else _source(rivals, candidate)


def _apply(job: Callable[[Rivals, Candidate], Result], pickled_rivals: bytes, place: int, knobs: Knobs) -> Result:
    rivals = _unpickled(pickled_rivals)
    return job(rivals, Candidate(rivals.schedules[place], knobs))


@functools.lru_cache(16)
def _unpickled(rivals: bytes) -> Rivals:
    """A worker keeps its schedules from call to call, and with them the kernels that it has scheduled."""
    lineup: Rivals = pickle.loads(rivals)
    return lineup


def _keys(rivals: Rivals, candidates: Sequence[Candidate]) -> dict[Candidate, Hashable]:
    """Cache keys. They hold a schedule's pickle and not its identity, since each lineup may have its own copy."""
    pickled = {schedule: cloudpickle.dumps(schedule) for schedule in {each.schedule for each in candidates}}
    return {each: (replace(rivals, schedules=()), pickled[each.schedule], each.knobs) for each in candidates}


def _ready() -> None:
    """Calling it imports this module."""


class Builders:
    def __init__(self) -> None:
        self._workers = [Worker() for _ in range(min(cpu.usable_cores(), _MOST_WORKERS))]
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(len(self._workers))
        self._sources: dict[Hashable, str] = {}
        for worker in self._workers:
            self._threads.submit(self._start, worker)

    def _start(self, worker: Worker) -> None:
        """All load TVM at once, or the first round of trials would wait for it, and make rounds seem slow."""
        try:
            worker.call(_TIMEOUT, _ready)
        finally:
            self._idle.put(worker)

    def __len__(self) -> int:
        return len(self._workers)

    def build(self, rivals: Rivals, problem: AnyProblem, candidates: Sequence[Candidate]) -> list[Files | str]:
        """Each candidate's files, or why it can't be built."""
        job = functools.partial(_outcome, problem)
        outcomes = self._each(job, rivals, candidates, lambda error: (f"the compiler died: {error}", ""))
        keys = _keys(rivals, candidates)
        self._sources |= {keys[each]: source for each, (_, source) in zip(candidates, outcomes, strict=True) if source}
        return [files for files, _ in outcomes]

    def sources(self, rivals: Rivals, candidates: Sequence[Candidate]) -> list[str]:
        """The digest of each candidate's code, as `Record.source` has it. It is empty for one that can't be built."""
        keys = _keys(rivals, candidates)
        new = [candidate for candidate, key in keys.items() if key not in self._sources]
        for candidate, source in zip(new, self._each(_source, rivals, new, lambda error: ""), strict=True):
            self._sources[keys[candidate]] = source
        return [self._sources[keys[candidate]] for candidate in candidates]

    def _each(
        self,
        job: Callable[[Rivals, Candidate], Result],
        rivals: Rivals,
        candidates: Sequence[Candidate],
        on_death: Callable[[Exception], Result],
    ) -> list[Result]:
        pickled = cloudpickle.dumps(rivals)

        def one(candidate: Candidate) -> Result:
            worker, place = self._idle.get(), rivals.schedules.index(candidate.schedule)
            try:
                result: Result = worker.call(_TIMEOUT, _apply, job, pickled, place, candidate.knobs)
                return result
            except (Crashed, TimeoutError) as error:
                return on_death(error)
            finally:
                self._idle.put(worker)

        return list(self._threads.map(one, candidates))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()
        for worker in self._workers:  # one may have been starting
            worker.close()


def built_or_raise(builders: Builders, rivals: Rivals, problem: AnyProblem, candidate: Candidate) -> Files:
    (files,) = builders.build(rivals, problem, [candidate])
    if isinstance(files, str):
        raise TmacError(f"{candidate.schedule.name} with {candidate.knobs} can't be built for {problem}: {files}")
    return files
