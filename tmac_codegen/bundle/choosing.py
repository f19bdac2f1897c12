"""Chooses each layer's knobs: the user's records first, then the shipped ones, then the heuristic."""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .. import records
from ..knobs import Problem
from ..records import Record
from ..registry import schedule_for, source_digest
from ..runtime import cpu
from ..runtime.errors import TmacError
from ..schedule import Schedule
from ..targets import Target
from ..workloads import Workload
from .contents import Choice, Entry, Plan

# One token is bound by memory and a prompt by arithmetic, so knobs are borrowed only within a range of batches.
BATCH_RANGES = (1, 2, 4, 16)


@dataclass(frozen=True)
class Winner:
    record: Record
    shipped: bool


def winners(target: Target, tuned_for: str | None, any_cpu: bool) -> list[Winner]:
    """One CPU's winners, the user's before the shipped, and the latest first.

    The CPU is `tuned_for`, or else this one. With `any_cpu`, the only CPU that the user tuned for the target stands in
    for it or, if there is none, the only shipped one.
    """
    found = [
        Winner(record, shipped)
        for shipped, logs in ((True, records.shipped_logs()), (False, records.user_logs()))
        for path in logs
        for record in records.read_log(path)
        if record.status == "best" and record.target == target.name
    ]
    found = sorted(found, key=lambda winner: (not winner.shipped, winner.record.time))[::-1]
    cpus = sorted({winner.record.cpu for winner in found})
    if tuned_for is not None and tuned_for not in cpus:
        known = f"there are for {', '.join(cpus)}" if cpus else "run `tmac tune` on it"
        raise TmacError(f"there are no {target.name} results for the CPU {tuned_for!r}: {known}")
    likely = sorted({winner.record.cpu for winner in found if not winner.shipped}) or cpus
    chosen = tuned_for or (likely[0] if any_cpu and len(likely) == 1 else cpu.name())
    return [winner for winner in found if winner.record.cpu == chosen]


def entries(
    workloads: Iterable[Workload], target: Target, known: Sequence[Winner], wanted: Schedule | str | None = None
) -> list[Entry]:
    shapes, found = sorted(set(workloads)), []
    for format in dict.fromkeys(workload.format for workload in shapes):
        schedule = schedule_for(target, format, wanted)
        own = [winner for winner in known if winner.record.problem.workload.format == format]
        plans = [plan for workload in shapes if workload.format == format for plan in _plans(workload, schedule, own)]
        found.append(Entry(target, schedule.layout(format), plans))
    return found


def _plans(workload: Workload, schedule: Schedule, known: Sequence[Winner]) -> list[Plan]:
    plans = []
    for threads in sorted({1, *(winner.record.problem.threads for winner in known)}):
        tuned = [
            problem.batch
            for problem in (winner.record.problem for winner in known)
            if (problem.workload, problem.threads) == (workload, threads)
        ]
        choices: list[Choice] = []
        for batch in sorted({*BATCH_RANGES, *tuned}):
            choice = choose(Problem(workload, batch, threads), schedule, known)
            if not choices or (choices[-1].knobs, choices[-1].origin) != (choice.knobs, choice.origin):
                choices.append(choice)
        plans.append(Plan(workload.outputs, workload.inputs, threads, choices))
    return plans


def choose(problem: Problem, schedule: Schedule, known: Sequence[Winner]) -> Choice:
    usable = [
        winner
        for winner in known
        if (winner.record.schedule, winner.record.problem.workload.format) == (schedule.name, problem.workload.format)
        and bisect.bisect(BATCH_RANGES, winner.record.problem.batch) == bisect.bisect(BATCH_RANGES, problem.batch)
        and schedule.accepts(problem, winner.record.knobs)
    ]
    if not usable:
        return Choice(problem.batch, schedule, schedule.heuristic(problem), "heuristic")
    source = source_digest(schedule)
    nearest = min(usable, key=lambda winner: (distance(problem, winner.record.problem), winner.record.source != source))
    record = nearest.record
    origin = f"{'shipped' if nearest.shipped else 'your'} results for {record.cpu}"
    if (record.problem.workload, record.problem.threads) != (problem.workload, problem.threads):
        origin += f", borrowed from {record.problem}"
    if record.source != source:
        origin += ", borrowed from an earlier version of the schedule"
    return Choice(problem.batch, schedule, record.knobs, origin)


def distance(one: Problem, other: Problem) -> tuple[float, float]:
    """In octaves: of shape and threads, and then of batch."""

    def octaves(first: int, second: int) -> float:
        return abs(math.log2(first / second))

    shape = octaves(one.workload.outputs, other.workload.outputs) + octaves(one.workload.inputs, other.workload.inputs)
    return shape + 2 * octaves(one.threads, other.threads), octaves(one.batch, other.batch)
