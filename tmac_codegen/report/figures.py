"""What is drawn from records."""

import itertools
from collections.abc import Iterator, Sequence
from statistics import median

from ..planning.records import Record
from .charts import COLOURS, Axis, Chart, Point

_RATIO = "time ÷ the heuristic's"


def colours(records: Sequence[Record]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(record.schedule for record in records), itertools.cycle(COLOURS), strict=False))


def of_search(records: Sequence[Record]) -> Iterator[Chart]:
    """For one problem's records, in the order of their making."""
    trials, colour = [record for record in records if record.status != "best"], colours(records)
    timed = [
        (record, Point(n, record.ratio, f"{record.schedule} {record.knobs}", colour[record.schedule]))
        for n, record in enumerate(trials, 1)
        if record.ratio
    ]
    if not timed:
        return
    points = [point for _, point in timed]
    ratios = Axis(_RATIO, [1, *(point.y for point in points)], logarithmic=True)
    best = list(itertools.accumulate((point.y for point in points), min))
    stairs = [(point.x, y) for point, *ys in zip(points, [best[0], *best], best, strict=False) for y in ys]
    yield Chart(
        "Progress: each trial, and the best so far", Axis("trial", [0, max(5, len(trials))]), ratios, points, [stairs]
    )

    if guessed := [point._replace(x=record.predicted) for record, point in timed if (record.predicted or 0) > 0]:  # type: ignore[arg-type]
        both = [value for point in guessed for value in point[:2]]
        diagonal = [(end, end) for end in (min(both), max(both))]
        yield Chart(
            "Predicted against measured",
            Axis("predicted", both, True),
            Axis("measured", both, True),
            guessed,
            [diagonal],
        )

    for schedule, knob in dict.fromkeys((record.schedule, knob) for record, _ in timed for knob in record.knobs):
        own = [
            (record.knobs[knob], point)
            for record, point in timed
            if record.schedule == schedule and knob in record.knobs
        ]
        values = sorted({value for value, _ in own})
        if len(values) > 1:
            spread = [point._replace(x=values.index(value) + (point.x * 0.618 % 1 - 0.5) * 0.4) for value, point in own]
            middles = [(at, median(point.y for each, point in own if each == value)) for at, value in enumerate(values)]
            axis = Axis(knob, range(len(values)), names=list(map(str, values)))
            yield Chart(f"{schedule}: {knob}, with medians", axis, ratios, spread, [middles], 300)


def roofline(results: Sequence[Record]) -> Chart:
    """For one CPU and thread count. The flat roof is the measured peak or, in a log with none, a long batch's rate."""
    points, rates, colour = [], [], colours(results)
    for record in results:
        problem, seconds = record.problem, record.seconds or 0
        operations = record.problem.operations
        note = f"{record.problem}: {record.schedule} {record.knobs}"
        points.append(Point(operations / problem.nbytes, operations / seconds / 1e9, note, colour[record.schedule]))
        rates.append(max(record.read_limit or 0, problem.nbytes / seconds / 1e9))
    memory, is_flat = max(rates), any(record.problem.batch >= 8 for record in results)
    measured = max(record.peak or 0 for record in results)
    peak = measured or max(point.y if is_flat else 2 * point.x * memory for point in points)
    across = [peak / memory, *(point.x for point in points)]
    left, right = min(across) / 2, max(across) * 2
    roof = [(left, left * memory), (peak / memory, peak), (right, peak)]
    source = "read limit" if any(record.read_limit for record in results) else "best read"
    title = f"{results[0].problem.threads}-thread roofline: {source} {memory:.3g} GB/s"
    title += f", {'peak' if measured else 'best rate'} {peak:.0f} Gop/s" * bool(measured or is_flat)
    up = Axis("Gop/s", [left * memory, peak, *(point.y for point in points)], True)
    return Chart(title, Axis("operations for each byte of weights", [left, right], True), up, points, [roof])
