"""How results look."""

import contextlib
import dataclasses
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

if TYPE_CHECKING:
    from ..bench.benchmark import Comparison
    from ..exporting.bundle import Bundle
    from ..llama_cpp import comparing
    from ..planning.records import Record
    from ..planning.selection import Selection


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
    for row in rows:
        print(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def bar() -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[note]}")
    console = Console(stderr=True)
    # Results are drawn above the bar only if they are bound for the terminal too, and not for a file or a pipe.
    return Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=sys.stdout.isatty()
    )


@contextlib.contextmanager
def working(description: str) -> Iterator[None]:
    """A bar for a step of unknown length."""
    with bar() as shown:
        shown.add_task(description, total=None, note="")
        yield


def standing(best: "Record | None") -> str:
    if not (best and best.seconds and best.ratio):
        return "no result yet"
    return f"best {duration(best.seconds)}, {1 / best.ratio:.2f}x the heuristic"


def uncovered(selection: "Selection") -> None:
    names, sizes = defaultdict(list), defaultdict[str, int](int)
    for name, tensor in selection.uncovered:
        names[tensor.reason].append(name)
        sizes[tensor.reason] += tensor.nbytes
    if sizes:
        print(f"Not covered: {sum(sizes.values()) / selection.model_bytes:.1%} of the model's bytes")
    for reason in sorted(sizes, key=lambda reason: -sizes[reason]):
        listed = ", ".join(map(repr, names[reason][:3])) + f" and {len(names[reason]) - 3} more" * (
            len(names[reason]) > 3
        )
        print(f"  {sizes[reason] / selection.model_bytes:5.1%}  {listed}: {reason}")


def exported(bundle: "Bundle") -> None:
    for entry in bundle.entries:
        for plan in entry.plans:
            origins = defaultdict(list)
            firsts = [next(alike) for _, alike in itertools.groupby(plan.choices, lambda choice: choice.origin)]
            ends = [f"-{choice.batch - 1}" for choice in firsts[1:]]
            for choice, end in zip(firsts, [*ends, " up"], strict=True):
                origins[choice.origin].append(
                    f"{choice.batch}{end}" if end != f"-{choice.batch}" else str(choice.batch)
                )
            threads = f"{plan.threads} thread{'s' * (plan.threads != 1)}"
            print(f"{entry.layout.format.label}:{plan.outputs}x{plan.inputs}, {entry.target.name}, {threads}")
            for origin, batches in origins.items():
                print(f"  batch {', '.join(batches)}: {origin}")
    for heads in bundle.attention:
        print(f"{heads.cache.label}, {heads.target.name}: {'; '.join(dict.fromkeys(c.origin for c in heads.choices))}")
    if bundle.rounding:
        overall, layers = bundle.rounding
        worst = max(layers, key=layers.__getitem__)
        print(f"Rounded dense weights: NMSE {overall:.2g} overall, and {layers[worst]:.2g} at worst, in {worst!r}")
    unchecked = (
        f"This CPU can't run the {' or '.join(bundle.unchecked)} kernels: `tmac check --device` runs them elsewhere."
    )
    print(f"Wrote {bundle.path}. {unchecked if bundle.unchecked else 'Every kernel ran correctly here.'}")


def compared(result: "Comparison") -> None:
    peak = f", peak {result.peak:.0f} Gop/s" if result.peak else ""
    print(f"{result.problem}: read limit {result.read_limit:.1f} GB/s{peak}")
    rows = [["", "time", "ratio", "GB/s", "of limit", *(["Gop/s", "of peak"] if peak else []), "NMSE"]]
    for name, timing in (*(("", own) for own in (result.ours, *result.variants)), *result.peers.items()):
        if timing is None:
            rows.append([name, "can't run these weights", *[""] * (len(rows[0]) - 2)])
            continue
        rates = [f"{timing.gb_per_second:.1f}", f"{timing.share_of_limit:.0%}"]
        if peak:
            rates += [f"{timing.gop_per_second:.0f}", f"{timing.share_of_peak:.0%}"]
        rows.append([timing.name, duration(timing.seconds), f"{timing.ratio:.2f}x", *rates, f"{timing.nmse:.1e}"])
    table(rows, "  ")


def whole_model(result: "comparing.Comparison") -> None:
    from ..report.tables import model_rows

    print(f"{result.model} on {result.cpu}, {result.threads} thread{'s' * (result.threads != 1)}, {result.cache} cache")
    table(model_rows(dataclasses.asdict(result)["columns"]))
    print(result.baseline)
    if result.energy_source:
        print(f"The joules are {result.energy_source}.")
    for note in result.notes:
        print(note)
