"""Attention's kernels, and the choice among them for each number of rows."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..compiler import estimating
from ..compiler.lowering import lower
from ..compiler.scheduling import Scheduler
from ..compiler.unswitching import without_options
from ..definitions.attention.operands import Tile
from ..definitions.definition import Definition
from ..knobs import AttentionProblem, Knobs, Pins, pins_text
from ..runtime.caches import Cache
from ..runtime.errors import TmacError
from ..runtime.formats import Format
from ..schedule.attention import AttentionSchedule
from ..storage.home import digest
from ..targets import Target
from ..workloads.attention import Attention
from .choosing import Winner
from .programs import Program, Role
from .records import source_of
from .registry import lineup, pinned

_MANY_ROWS = 64  # from which the same knobs suit any number
MOST_STACK = 30 << 10  # tmac.h promises 32 KB, and the driver needs the rest


@dataclass(frozen=True)
class AttentionKernel(Program):
    schedule: AttentionSchedule
    cache: Cache
    knobs: Knobs
    part: str = "attend"

    @property
    def tile(self) -> Tile:
        return self.schedule.tile(self.cache, self.knobs)

    @property
    def role(self) -> Role:
        steps, description = (
            self.schedule.parts()[self.part].schedule,
            f"{self.part} with {self.knobs} for {self.cache}",
        )
        return Role(self.part, self.part, self.schedule, steps, description, MOST_STACK)

    def cycles(self) -> float:
        """llvm-mca's estimate for one call, with no bias and no cap."""
        module = lower(self.prepared.definition, without_options(self.prepared.function), "estimated", self.target)
        return estimating.whole_call(module, self.target)

    def definition(self) -> Definition:
        return self.schedule.parts()[self.part].define(self.tile)

    def scheduler(self, definition: Definition) -> Scheduler:
        sch = Scheduler(definition.function(), self.target.emulated)
        self.role.steps(sch, self.tile, self.knobs)
        return sch


def kernels_of(target: Target, cache: Cache, schedule: AttentionSchedule, knobs: Knobs) -> dict[str, AttentionKernel]:
    return {part: AttentionKernel(target, schedule, cache, knobs, part) for part in schedule.parts()}


@dataclass(frozen=True)
class AttentionChoice:
    """Serves key heads from so many `rows` up to the next choice's."""

    rows: int
    schedule: AttentionSchedule
    knobs: Knobs
    origin: str


@dataclass(frozen=True)
class AttentionLineup:
    """The schedules that compete for a kind of cache on a target."""

    target: Target
    cache: Cache
    schedules: tuple[AttentionSchedule, ...]

    layout_name = "cache"  # in records. It is read as it lies.
    rows = 1  # of a block of that layout

    def favourite_for(self, problem: AttentionProblem) -> AttentionSchedule:
        started = (schedule for schedule in self.schedules if schedule.first_rows() <= problem.rows)
        return max(started, key=lambda schedule: schedule.first_rows(), default=self.schedules[0])

    def source(self, schedule: AttentionSchedule, knobs: Knobs) -> str:
        """What a tuning record knows them by. No kernel is shared by all knobs."""
        kernels = kernels_of(self.target, self.cache, schedule, knobs).values()
        return source_of([], digest(*(kernel.code_digest for kernel in kernels)))

    def choose(self, problem: AttentionProblem, known: Sequence[Winner]) -> AttentionChoice:
        """The latest winner for the same cache and as many rows, or else the heuristic."""
        schedules = {schedule.name: schedule for schedule in self.schedules}
        for winner in known:
            record, schedule = winner.record, schedules.get(winner.record.schedule)
            if not (schedule and isinstance(record.problem, AttentionProblem) and record.status == "best"):
                continue
            is_alike = record.problem.workload.cache == self.cache and rows_range(record.problem) == rows_range(problem)
            is_allowed = record.pinned in ("", pins_text(schedule.pins))
            if is_alike and is_allowed and (knobs := schedule.adopt(problem, record.knobs)):
                return AttentionChoice(problem.rows, schedule, knobs, winner.origin)
        schedule = self.favourite_for(problem)
        return AttentionChoice(problem.rows, schedule, schedule.untuned(problem), schedule.untuned_origin)


def rows_range(problem: AttentionProblem) -> int:
    return min(problem.rows, _MANY_ROWS)


def attention_lineup(target: Target, cache: Cache, pins: Pins = ()) -> AttentionLineup:
    schedules = lineup(target, Format.parse("Q8_0")).favourite(1).attention()
    if not schedules:
        raise TmacError(f"{target.name} has no kernels for attention: it needs a dot schedule")
    return AttentionLineup(target, cache, pinned(list(schedules), pins))


@dataclass(frozen=True)
class AttentionEntry:
    """One kind of cache on one target. Its choices suit some groupings of heads, and are right for any."""

    target: Target
    cache: Cache
    choices: Sequence[AttentionChoice]

    def kernels(self, choice: AttentionChoice) -> dict[str, AttentionKernel]:
        return kernels_of(self.target, self.cache, choice.schedule, choice.knobs)

    def to_json(self) -> dict[str, Any]:
        kernels = [
            {"from_rows": each.rows, "schedule": each.schedule.name, "knobs": dict(each.knobs), "origin": each.origin}
            for each in self.choices
        ]
        described = {"cache": asdict(self.cache), "target": self.target.name}
        return described | {"features": sorted(self.target.features), "kernels": kernels}


def attention_entries(
    workloads: Iterable[Attention], target: Target, known: Sequence[Winner], pins: Pins = ()
) -> list[AttentionEntry]:
    entries = []
    for cache, alike in itertools.groupby(sorted(set(workloads)), lambda workload: workload.cache):
        rivals, problems = attention_lineup(target, cache, pins), dict[int, AttentionProblem]()
        for workload in alike:
            for batch in range(1, -(-_MANY_ROWS // workload.sharing) + 1):
                problems[workload.sharing * batch] = AttentionProblem(workload, batch)
        choices = (rivals.choose(problems[rows], known) for rows in sorted(problems))
        runs = itertools.groupby(choices, lambda choice: replace(choice, rows=0))
        entries.append(AttentionEntry(target, cache, [next(run) for _, run in runs]))
    return entries
