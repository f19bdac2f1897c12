"""Chooses each layer's knobs: the user's records first, then the shipped ones, then the heuristic."""

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ..knobs import Problem, pins_text
from ..runtime import cpu
from ..runtime.errors import TmacError
from ..runtime.formats import Format
from ..targets import Target
from ..workloads import Workload
from . import records
from .contents import Choice, Entry, Plan
from .kernels import Kernel
from .leftovers import LARGEST_TILE, with_leftovers
from .records import Record
from .registry import DEFAULTS, Lineup, Wanted, lineup, lineups

# One token is bound by memory and a prompt by arithmetic, so knobs are borrowed only within a range of batches.
BATCH_RANGES = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Winner:
    record: Record
    shipped: bool

    @property
    def origin(self) -> str:
        return f"{'shipped' if self.shipped else 'your'} results for {self.record.cpu}"


def winners(
    targets: Sequence[Target], tuned_for: str | None = None, any_cpu: bool = False, here: str | None = None
) -> list[list[Winner]]:
    """For each target, one CPU's winners: the user's before the shipped, and the latest first.

    The CPU is `tuned_for`, or else `here`, which is this one by default. With `any_cpu`, the only CPU that the user
    tuned for the target stands in for it or, if there is none, the only shipped one.
    """
    names = [target.name for target in targets]
    found = [
        Winner(record, shipped)
        for shipped, logs in ((True, records.shipped_logs()), (False, records.user_logs()))
        for path in logs
        for record in records.read_log(path)
        if record.status in ("best", "layout") and record.target in names
    ]
    found = sorted(found, key=lambda winner: (not winner.shipped, winner.record.time))[::-1]
    cpus = sorted({winner.record.cpu for winner in found})
    if tuned_for is not None and tuned_for not in cpus:
        known = f"there are for {', '.join(cpus)}" if cpus else "run `tmac tune` on it"
        raise TmacError(f"there are no {' or '.join(names)} results for the CPU {tuned_for!r}: {known}")

    def for_target(name: str) -> list[Winner]:
        own = [winner for winner in found if winner.record.target == name]
        likely = {winner.record.cpu for winner in own if not winner.shipped} or {winner.record.cpu for winner in own}
        chosen = tuned_for or (likely.pop() if any_cpu and len(likely) == 1 else here or cpu.name())
        return [winner for winner in own if winner.record.cpu == chosen]

    return [for_target(name) for name in names]


def entries(
    workloads: Iterable[Workload], target: Target, known: Sequence[Winner], wanted: Wanted = DEFAULTS
) -> list[Entry]:
    shapes, found = sorted(set(workloads)), []
    for format in dict.fromkeys(workload.format for workload in shapes):
        rivals = lineup_in_use(target, format, known, wanted)
        own = [winner for winner in known if _is_for(winner.record, format) and winner.record.status == "best"]
        plans = [plan for workload in shapes if workload.format == format for plan in _plans(workload, rivals, own)]
        found.append(Entry(target, rivals.layout, plans))
    return found


def lineup_in_use(target: Target, format: Format, known: Sequence[Winner], wanted: Wanted = DEFAULTS) -> Lineup:
    """In the layout that `tune --layouts` last chose, if that is allowed here and has met the default."""
    chosen = (winner.record for winner in known if winner.record.status == "layout")
    if record := next((record for record in chosen if record.problem.workload.format == format), None):
        default, *others = lineups(target, format, wanted)
        if default.layout.name in record.compared.split():
            return next((each for each in others if each.layout.name == record.layout), default)
    return lineup(target, format, wanted)


def _is_for(record: Record, format: Format) -> bool:
    """A codebook's range changes a kernel too little to matter to its knobs."""
    own = record.problem.workload.format
    return isinstance(own, Format) and own.with_any_codebook == format.with_any_codebook


def _plans(workload: Workload, rivals: Lineup, known: Sequence[Winner]) -> list[Plan]:
    counts = sorted({1, *(winner.record.problem.threads for winner in known)})
    return [Plan(workload.outputs, workload.inputs, n, choices(workload, n, rivals, known)) for n in counts]


def choices(workload: Workload, threads: int, rivals: Lineup, known: Sequence[Winner]) -> list[Choice]:
    """For every batch size."""
    tuned = [
        problem.batch
        for problem in (winner.record.problem for winner in known)
        if (problem.workload, problem.threads) == (workload, threads)
    ]
    batches = sorted({*BATCH_RANGES, LARGEST_TILE, *tuned})  # the last range starts below the largest tile
    ranges = [choose(Problem(workload, batch, threads), rivals, known) for batch in batches]
    merged: list[Choice] = []
    for choice in with_leftovers(ranges, Problem(workload, 1, threads), rivals, tuned):
        if not merged or replace(merged[-1], batch=choice.batch) != choice:
            merged.append(choice)
    return merged


def choose(problem: Problem, rivals: Lineup, known: Sequence[Winner]) -> Choice:
    schedules, layout = {schedule.name: schedule for schedule in rivals.schedules}, rivals.layout
    # Results for another layout lend their knobs only to the schedule that would be used anyway, and as a last resort.
    # A grid's layouts differ too much for that.
    borrower = None if layout.format.grid else rivals.favourite(problem.batch)
    usable = {
        winner: knobs
        for winner in known
        if (record := winner.record).status == "best"
        and record.schedule in schedules
        and _is_for(record, layout.format)
        and (record.layout == layout.name or schedules[record.schedule] is borrower)
        and batch_range(record.problem.batch) == batch_range(problem.batch)
        and record.pinned in ("", pins_text(schedules[record.schedule].pins))
        and (knobs := schedules[record.schedule].adopt(problem, record.knobs))
    }
    usable = {winner: knobs for winner, knobs in usable.items() if winner.record.layout == layout.name} or usable
    if not usable:
        schedule = rivals.favourite(problem.batch)
        return Choice(problem.batch, schedule, schedule.untuned(problem), schedule.untuned_origin)

    def source(winner: Winner) -> str | None:
        try:
            return Kernel(rivals.target, schedules[winner.record.schedule], layout, usable[winner]).source
        except TmacError:  # its knobs no longer build
            return None

    least = min(distance(problem, winner.record.problem) for winner in usable)
    closest = [winner for winner in usable if distance(problem, winner.record.problem) == least]
    nearest = next((winner for winner in closest if winner.record.source == source(winner)), closest[0])
    if source(nearest) is None:
        return choose(problem, rivals, [winner for winner in known if winner is not nearest])
    record, origin = nearest.record, nearest.origin
    if (record.problem.workload, record.problem.threads) != (problem.workload, problem.threads):
        origin += f", borrowed from {record.problem}"
    if record.source != source(nearest):
        origin += ", borrowed from an earlier version of the schedule"
    return Choice(problem.batch, schedules[record.schedule], usable[nearest], origin)


def batch_range(batch: int) -> int:
    return bisect.bisect(BATCH_RANGES, batch)


def distance(one: Problem, other: Problem) -> tuple[float, float]:
    """In octaves: of shape and threads, and then of batch."""

    def octaves(first: int, second: int) -> float:
        return abs(math.log2(first / second))

    shape = octaves(one.workload.outputs, other.workload.outputs) + octaves(one.workload.inputs, other.workload.inputs)
    return shape + 2 * octaves(one.threads, other.threads), octaves(one.batch, other.batch)
