"""Turns `tmac bench --json` into the tables and the plot of docs/benchmark.md. The plot needs the `plot` extra.

python examples/benchmark_tables.py docs/benchmark.png results.json...
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

import matplotlib.pyplot as plt

from tmac_codegen import Format
from tmac_codegen.runtime.formats import GGUF_TYPES

NAMES = {str(Format.parse(name)): name for name in GGUF_TYPES}


def spread(values: list[float], style: str) -> str:
    """The median over shapes, and their range."""
    if len(values) < 2:
        return "".join(format(value, style) for value in values) or "–"
    return f"{median(values):{style}} ({min(values):{style}}–{max(values):{style}})"


def ratios(results: list[dict], peer: str | None = None) -> list[float]:
    """Against one peer, or the faster."""
    each = ([t["ratio"] for name, t in result["peers"].items() if t and peer in (name, None)] for result in results)
    return [min(found) for found in each if found]


def table(rows: list[list[object]]) -> None:
    for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]:
        print(f"| {' | '.join(map(str, row))} |")
    print()


def main(picture: str, *paths: str) -> None:
    found = defaultdict(list)
    for run in (json.loads(Path(path).read_text()) for path in paths):
        for result in run["results"]:
            name = result["workload"].partition(":")[0]
            found[NAMES.get(name, name), result["batch"], result["threads"]].append(result)
    names, batches, threads = (list(dict.fromkeys(key[part] for key in found)) for part in range(3))

    rows = [["Format", "Threads", "GB/s", "% of read limit", "× llama.cpp", "× ONNX Runtime"]]
    for name, count in ((name, count) for name in names for count in threads if found[name, 1, count]):
        results = found[name, 1, count]
        rates, shares = ([result["ours"][key] for result in results] for key in ("gb_per_second", "share_of_limit"))
        peers = (spread(ratios(results, peer), ".2f") for peer in ("llama.cpp", "onnxruntime"))
        rows.append([name, count, f"{median(rates):.0f}", spread([100 * share for share in shares], ".0f"), *peers])
    table(rows)
    batches.sort()
    rows = [[name, *(spread(ratios(found[name, batch, 1]), ".1f") for batch in batches[1:])] for name in names]
    table([["Format", *batches[1:]], *(row for row in rows if set(row[1:]) != {"–"})])

    figure, axes = plt.subplots(figsize=(8, 3.8), layout="constrained")
    shown = [name for name in names if ratios(found[name, 1, 1])]
    for offset, batch in ((-0.2, 1), (0.2, batches[-1])):
        heights = [median(ratios(found[name, batch, 1]) or [0]) for name in shown]
        bars = axes.bar([at + offset for at in range(len(shown))], heights, 0.4, label=f"batch {batch}")
        axes.bar_label(bars, [f"{height:.1f}" if height else "" for height in heights], fontsize=8)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(shown)), shown, fontsize=8)
    axes.set(ylabel="speed-up over the faster peer", title=f"{run['cpu']}, one thread")
    axes.legend()
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
