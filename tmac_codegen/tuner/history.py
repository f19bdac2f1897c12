"""Which logged trials still hold: those of the code that would be compiled today."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..knobs import AnyProblem, Knobs, Problem, pins_text
from ..planning.records import Record, shared_part
from ..planning.registry import Lineup
from ..runtime.errors import TmacError
from ..runtime.formats import Format
from ..schedule import Schedule
from .building import Builders, Candidate, Rivals


def standing_trials(
    logged: Iterable[Record], problem: AnyProblem, rivals: Rivals, schedule: Schedule, baseline: str, builders: Builders
) -> list[Record]:
    """The schedule's trials of this problem and, as hints for the search, of others. Their knobs are today's."""
    own, others = [], defaultdict[tuple[Format, Knobs], list[Record]](list)
    for record in logged:
        if (
            (record.schedule, record.layout) == (schedule.name, rivals.layout_name)
            and record.status != "layout"
            and record.pinned == pins_text(schedule.pins)
            and record.baseline  # without it, nothing says what code was timed
            and (knobs := schedule.adopt(record.problem, record.knobs))
        ):
            record = replace(record, knobs=knobs)
            if record.problem != problem and isinstance(problem, Problem):
                plainest = schedule.plainest().but(**{name: knobs[name] for name in schedule.precompute_knobs})
                others[record.problem.workload.format, plainest].append(record)
            elif (record.problem, record.baseline) == (problem, baseline):  # times are shares of the heuristic's
                own.append(record)
    sources = builders.sources(rivals, [Candidate(schedule, record.knobs) for record in own])
    standing = [record for record, source in zip(own, sources, strict=True) if record.source == source]
    for (format, plainest), records in others.items():
        standing += _hints(records, format, rivals, Candidate(schedule, plainest), builders)
    return standing


def _hints(
    records: Sequence[Record], format: Format, rivals: Lineup, plainest: Candidate, builders: Builders
) -> list[Record]:
    """Other problems' trials only train the model, so it is enough that their shared kernels' code is unchanged."""
    if format.grid and not format.grid.entries:  # another process's own
        return []
    for owner in rivals.schedules:
        with contextlib.suppress(TmacError):
            if layout := next((each for each in owner.layouts(format) if each.name == rivals.layout.name), None):
                (source,) = builders.sources(replace(rivals, layout=layout), [plainest])
                return [record for record in records if source and shared_part(record.source) == shared_part(source)]
    return []
