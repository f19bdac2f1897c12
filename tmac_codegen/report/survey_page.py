"""A survey's results, as a page and as a section of the manual. Both say the same."""

from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from ..llama_cpp.baseline import Baseline
from ..planning.records import Record
from . import page
from .results import Results, without_detail
from .tables import Rows, layer_rows, model_rows


def write_page(results: Results, trials: Sequence[Record], output: Path) -> None:
    parts = (
        f"<p>{escape(part)}</p>" if isinstance(part, str) else page.table(part[0], part[1:]) for part in _parts(results)
    )
    tuning = page.of_cpu([without_detail(record) for record in trials], "Tuning") if trials else ()
    page.write(f"tmac-codegen on {results.figures['cpu']}", [*parts, *tuning], output)


def markdown(results: Results) -> str:
    def table(rows: Rows) -> str:
        head, *body = (f"| {' | '.join(row)} |" for row in rows)
        return "\n".join([head, "|---" * len(rows[0]) + "|", *body])

    parts = (part if isinstance(part, str) else table(part) for part in _parts(results))
    return "\n\n".join([f"### `{results.figures['cpu']}`", *parts])


def _parts(results: Results) -> Iterator[str | Rows]:
    figures, model = results.figures, results.figures["model"]
    yield (
        f"Target {figures['target']} on {figures['system']}, with release {figures['release']} on {figures['date']}. "
        f"All {figures['checks']} checks gave right answers there. {Baseline(**model['baseline'])}"
    )
    yield (
        f"Model: {model['model_type']}. Threads: {model['threads']}. Cache: {model['cache']}. "
        f"A prompt of {model['prompt']} tokens, and {model['tokens']} decoded. Rounds: {model['rounds']}."
    )
    yield model_rows(model["columns"])
    if model["energy_source"]:
        yield f"The joules are {model['energy_source']}."
    yield from model["notes"]
    yield layer_rows(figures["layers"])
