"""`tmac compare`."""

import dataclasses
import json
from argparse import Namespace

from ..llama_cpp import comparing
from ..runtime import cpu
from . import printing


def compare(options: Namespace) -> None:
    trial = comparing.Trial(
        options.threads, options.prompt, options.tokens, options.rounds, options.text, options.memory
    )
    with printing.bar() as bar:
        task = bar.add_task("Starting", total=None, note="")
        result = comparing.compare(
            options.model,
            trial,
            options.llama_cpp,
            options.ik_llama_cpp,
            lambda step, done, total: bar.update(task, description=step, completed=done, total=total),
        )
    if options.json:
        print(json.dumps({"cpu": cpu.name(), **dataclasses.asdict(result)}, indent=1))
    else:
        _print_comparison(result)


def _print_comparison(result: comparing.Comparison) -> None:
    print(f"{result.model} on {cpu.name()}, {result.threads} thread{'s' * (result.threads != 1)}")
    columns, ours = list(result.columns.values()), result.columns["tmac"]
    peers = {name: column for name, column in result.columns.items() if column is not ours}
    rows = [["", *result.columns, *(f"tmac / {name}" for name in peers)]]
    for title, field, unit, digits in (
        ("Decoding, tokens a second", "decoding_tokens_per_second", 1, 1),
        ("Prompt, tokens a second", "prompt_tokens_per_second", 1, 1),
        ("Load time, seconds", "load_seconds", 1, 2),
        ("Peak memory, GB", "peak_bytes", 1e9, 2),
    ):
        ratios = [f"{getattr(ours, field) / getattr(peer, field):.2f}x" for peer in peers.values()]
        rows.append([title, *(f"{getattr(column, field) / unit:.{digits}f}" for column in columns), *ratios])
    divergences = ["" if column.kl_divergence is None else f"{column.kl_divergence:.6f}" for column in columns]
    rows.append(["KL divergence from stock", *divergences, *[""] * len(peers)])
    printing.table(rows)
    for note in result.notes:
        print(note)
