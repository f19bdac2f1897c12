"""The page around the figures. Everything from a log is escaped."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from html import escape
from pathlib import Path

from ..planning import records
from ..planning.records import Record
from ..runtime.errors import TmacError
from ..runtime.files import PathLike, replacing
from . import figures

_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<style>
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; margin: 2em auto; padding: 0 1em; max-width: 62em }
table { border-collapse: collapse; display: block; overflow-x: auto }
td, th { padding: .25em .8em .25em 0; text-align: left; vertical-align: top; border-bottom: 1px solid #8884 }
figure { display: inline-block; margin: .8em 1em 0 0; max-width: 100% }
figcaption { font-weight: 600; font-size: 13px } svg { max-width: 100% }
text { font-size: 11px; text-anchor: middle; fill: currentColor } .y { text-anchor: end } .grid { stroke: #8883 }
circle { opacity: .7 } polyline { fill: none; stroke: currentColor; stroke-width: 1.5; pointer-events: none }
summary { cursor: pointer; font-weight: 600; margin-top: 1em }
</style>"""
_OPEN_SEARCHES = 3


def write_report(logs: Sequence[PathLike], output: PathLike) -> int:
    """From the user's own logs where none is named. Returns the number of records."""
    paths = [Path(log) for log in logs] or records.user_logs()
    if not (found := [record for path in paths for record in records.read_log(path)]):
        raise TmacError(f"there are no trials in {', '.join(map(str, paths)) or 'your logs'}: run `tmac tune` first")
    if Path(output).suffix.lower() not in (".html", ".htm"):  # so that a slip never replaces a log
        raise TmacError(f"{output} is no name for a page: end it in .html")
    by_cpu = _grouped(found, lambda record: record.cpu)
    write("Tuning report", (part for own in by_cpu for part in of_cpu(own, own[0].cpu)), output)
    return len(found)


def write(title: str, parts: Iterable[str], output: PathLike) -> None:
    heading = f"<title>{escape(title)}</title><h1>{escape(title)}</h1>"
    page = "\n".join([_HEAD, heading, *parts, ""]).encode(errors="replace")
    with replacing(output) as file:
        file.write(page)


def _named(record: Record) -> Record:
    return replace(record, problem=replace(record.problem, workload=record.problem.workload.with_both_names()))


def _grouped(found: Iterable[Record], key: Callable[[Record], Hashable]) -> list[list[Record]]:
    groups = defaultdict(list)
    for record in found:
        groups[key(record)].append(record)
    return list(groups.values())


def of_cpu(logged: Sequence[Record], heading: str) -> Iterator[str]:
    logged = [_named(record) for record in logged]
    found = [record for record in logged if record.status != "layout"]
    searches = _grouped(found, lambda record: (record.target, record.problem, record.layout, record.pinned))
    results = [result for search in searches if (result := _result(search))]
    yield f"<h2>{escape(heading)}</h2>"
    yield table(
        ["Problem", "µs", "Gain", "Schedule and knobs"],
        (
            [
                _title(r),
                f"{(r.seconds or 0) * 1e6:,.1f}",
                f"{1 / (r.ratio or 1):.2f}",
                f"{r.schedule} {r.knobs}" + " (no final yet)" * (r.status != "best"),
            ]
            for r in results
        ),
    )
    if rejections := [[_title(r), r.detail] for r in results if r.status == "best" and r.detail]:
        yield "<h3>Leaders that a final rejected</h3>" + table(["Problem", "What happened"], rejections)
    if layouts := {(r.problem.workload.format.label, r.target): r.detail for r in logged if r.status == "layout"}:
        yield "<h3>Layouts</h3>" + table(
            ["Format", "Target", "Choice"], ([*key, text] for key, text in layouts.items())
        )
    yield from (str(figures.roofline(own)) for own in _grouped(results, lambda record: record.problem.threads))

    yield "<h3>Failures by cause</h3>"
    failures = _grouped((record for record in found if record.status not in ("ok", "best")), _cause)
    rows = [
        [*_cause(own[0]), str(len(own)), f"{own[0].problem}: {own[0].schedule} {own[0].knobs}"]
        for own in sorted(failures, key=len, reverse=True)
    ]
    yield table(["Status", "Cause", "Trials", "The first"], rows) if rows else "<p>No trial failed.</p>"

    drawn = [(search, charts) for search in searches if (charts := "".join(map(str, figures.of_search(search))))]
    yield "<h3>Searches</h3>" * bool(drawn)
    for number, (search, charts) in enumerate(drawn):
        key = " ".join(
            f'<span style="color: {colour}">● {escape(name)}</span>' for name, colour in figures.colours(search).items()
        )
        summary = f"<summary>{escape(_title(search[0]))}: {sum(r.status != 'best' for r in search)} trials</summary>"
        yield f"<details{' open' * (number < _OPEN_SEARCHES)}>{summary}<div>{key}</div>{charts}</details>"


def _result(search: Sequence[Record]) -> Record | None:
    """The last final's winner or, before any final, the fastest trial."""
    timed = [record for record in search if record.ratio]
    winners = [record for record in timed if record.status == "best"]
    return winners[-1] if winners else min(timed, key=lambda record: record.ratio or 0, default=None)


def _title(record: Record) -> str:
    return ", ".join(filter(None, [str(record.problem), record.target, record.layout, record.pinned]))


def _cause(record: Record) -> tuple[str, str]:
    """Without what differs from one trial to the next: the knobs, the format and the size of the error."""
    return record.status, re.sub(r"^.*? can't build .*?: |(?<=NMSE) \S+", "", record.detail)


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row(head, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>"
