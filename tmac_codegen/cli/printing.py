"""How results look."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from ..runtime import cpu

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
    print(f"{result.model} on {cpu.name()}, {result.threads} thread{'s' * (result.threads != 1)}, {result.cache} cache")
    columns, peers = list(result.columns.values()), [name for name in result.columns if name != "tmac"]
    rows = [["", *result.columns, *(f"tmac / {name}" for name in peers)]]

    def add(title: str, figures: Iterable[float], digits: int = 1) -> None:
        own = dict(zip(result.columns, figures, strict=True))
        ratios = (f"{own['tmac'] / own[peer]:.2f}x" for peer in peers)
        rows.append([title, *(f"{figure:.{digits}f}" for figure in own.values()), *ratios])

    add("Decoding, tokens a second", (each.decoding_tokens_per_second for each in columns))
    add("Prompt, tokens a second", (each.prompt_tokens_per_second for each in columns))
    for context in columns[0].contexts:
        add(f"Decoding after {context} tokens", (each.contexts[context].decoding_tokens_per_second for each in columns))
        add(f"Prompt of {context} tokens", (each.contexts[context].prompt_tokens_per_second for each in columns))
    add("Load time, seconds", (each.load_seconds for each in columns), 2)
    add("Peak memory, GB", (each.peak_bytes / 1e9 for each in columns), 2)
    divergences = ["" if column.kl_divergence is None else f"{column.kl_divergence:.6f}" for column in columns]
    rows.append(["KL divergence from stock", *divergences, *[""] * len(peers)])
    table(rows)
    for note in result.notes:
        print(note)
