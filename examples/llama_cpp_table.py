"""llama.cpp's speed and peak memory with and without the plug-in, in runs that take turns.

    python examples/llama_cpp_table.py LLAMA_CPP_SOURCE ITS_BUILD/bin [MODEL.gguf...]

After the files that are named come random weights with a 3B model's shapes, in each of llama-quantize's mixes.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import random_gguf

import tmac_codegen as tmac

MIXES, ROUNDS = ("Q4_0", "Q4_K_M", "Q2_K", "TQ2_0", "Q1_0"), 3
# A child's peak starts from its parent's, so the parent is a small process.
MEASURED = """import resource, subprocess, sys
subprocess.check_call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def run(model: Path, plugin: Path | None, prompt: int, tokens: int) -> tuple[dict[tuple[bool, int], float], float]:
    """Tokens a second, by whether they are the prompt's and by threads; and the peak of resident memory in GB."""
    environment = {name: value for name, value in os.environ.items() if name != "GGML_BACKEND_PATH"}
    environment |= {"GGML_BACKEND_PATH": str(plugin)} if plugin else {}
    options = f"-p {prompt} -n {tokens} -t 1,2 -r 1 --no-warmup -o json".split()
    command = [sys.executable, "-c", MEASURED, programs / "llama-bench", "-m", model, *options]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode or ("matrices run on" in done.stderr) != bool(plugin):
        sys.exit(f"llama-bench failed on {model}, or declined the plug-in:\n{done.stderr}")
    results, kilobytes = done.stdout.rsplit(maxsplit=1)
    speeds = {(bool(test["n_prompt"]), test["n_threads"]): test["avg_ts"] for test in json.loads(results)}
    return speeds, int(kilobytes) * 1024 / 1e9


def row(name: str, model: Path) -> None:
    plugin = tmac.export(model, folder / "bundle", ggml=source).path / "libggml-tmac.so"
    tokens = max(32, 2**35 // model.stat().st_size)
    rounds = [[run(model, each, 256 * (turn == 0), tokens) for each in (None, plugin)] for turn in range(ROUNDS)]
    cells = []
    for test in ((False, 1), (False, 2), (True, 1), (True, 2)):
        stock, ours = zip(*((a[test], b[test]) for (a, _), (b, _) in rounds if test in a), strict=True)
        ratio = median(b / a for a, b in zip(stock, ours, strict=True))
        cells.append(f"{median(stock):.1f} → {median(ours):.1f} (**{ratio:.2f}**)")
    print(f"| {name} | {' | '.join(cells)} | {rounds[0][0][1]:.2f} → {rounds[0][1][1]:.2f} |", flush=True)


if __name__ == "__main__":
    source, programs, *models = map(Path, sys.argv[1:])
    print(
        "| Model | Decoding, 1 thread | 2 threads | Prompt, 1 thread | 2 threads | Peak GB |\n|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for model in models:
            row(model.stem, model)
        for mix in MIXES:
            random_gguf.write_quantised(folder / "random.gguf", random_gguf.Shape(), mix, programs / "llama-quantize")
            row(f"3B {mix}", folder / "random.gguf")
