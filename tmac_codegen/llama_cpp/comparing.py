"""`tmac compare`: a whole model in the user's llama.cpp, stock and on our kernels, in runs that take turns."""

import itertools
import pydoc_data.topics
import re
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from statistics import median

from ..models.gguf_header import open_gguf
from ..runtime.errors import TmacError
from ..runtime.files import PathLike
from ..runtime.pool import default_threads
from . import running
from .programs import Programs, find_programs

STOCK, OURS, IK = "stock", "tmac", "ik_llama.cpp"


@dataclass(frozen=True)
class Trial:
    threads: int | None
    prompt: int  # tokens
    tokens: int  # to decode
    rounds: int
    text: PathLike | None = None  # for the logits; by default, Python's language reference
    memory: float | None = None  # as in `tmac run`


@dataclass(frozen=True)
class Column:
    decoding_tokens_per_second: float
    prompt_tokens_per_second: float
    load_seconds: float  # a whole run that loads the model from the page cache, and decodes a token twice
    peak_bytes: float
    kl_divergence: float | None = None  # from stock's logits


@dataclass(frozen=True)
class Comparison:
    model: str
    llama_cpp: str
    threads: int
    prompt: int
    tokens: int
    rounds: int
    columns: dict[str, Column]  # medians of the rounds
    notes: list[str]


def compare(
    model: PathLike,
    trial: Trial,
    llama_cpp: PathLike | None = None,
    ik_llama_cpp: PathLike | None = None,
    progress: Callable[[str, int, int], object] = lambda step, done, total: None,
) -> Comparison:
    """`progress` is given the step that begins, the number done and the number of all."""
    path, threads = Path(model).absolute(), trial.threads or default_threads()
    open_gguf(path)  # for a clear error
    if "," in path.name:
        raise TmacError(f"{path}: llama-bench can't open a file with a comma in its name")
    text = (
        Path(trial.text).read_bytes() if trial.text else "\n".join(pydoc_data.topics.topics.values()).encode()[:50_000]
    )
    stock = Programs(find_programs(llama_cpp))
    ways = {STOCK: [stock], OURS: [replace(stock, environment=running.environment(memory=trial.memory))]}
    if ik_llama_cpp is not None:
        fork = Programs(find_programs(ik_llama_cpp))
        ways[IK] = [fork, replace(fork, bench_options=("-rtr", "1"))]  # with its repacking at load time
    turns = [(name, way) for name, own in ways.items() for way in own]
    steps, total = itertools.count(), 1 + trial.rounds * len(turns) + len(ways)

    def begin(step: str) -> None:
        progress(step, next(steps), total)

    begin("Building kernels")  # this run also brings the model into the page cache
    notes = [_share(ways[OURS][0].bench(path, threads, 0, 1)[0].errors)]
    rounds: list[list[Column]] = [[] for _ in turns]
    for number in range(trial.rounds):
        for turn, (name, way) in list(enumerate(turns))[:: -1 if number % 2 else 1]:
            begin(f"Round {number + 1}, {name}")
            rounds[turn].append(_measure(way, path, threads, trial))
    medians = [(name, _median(own)) for (name, _), own in zip(turns, rounds, strict=True)]
    columns = {name: _best([column for owner, column in medians if owner == name]) for name in ways}

    try:
        begin(f"Logits, {STOCK}")
        base = stock.logits(path, threads, text)
        for name in list(ways)[1:]:
            begin(f"Logits, {name}")
            divergence = base.divergence_of(ways[name][0].logits(path, threads, text))
            columns[name] = replace(columns[name], kl_divergence=divergence)
    except TmacError as error:  # the speeds still stand
        notes.append(f"A KL divergence is missing: {error}")
    return Comparison(str(model), str(stock.folder), threads, trial.prompt, trial.tokens, trial.rounds, columns, notes)


def _share(errors: str) -> str:
    """What the plug-in said of the model."""
    said = re.findall(r"^tmac: (?!building)(.*)", errors, re.MULTILINE)
    if not any("matrices run on" in line and not line.startswith("0.0%") for line in said):
        cause = " ".join(said) or "it must be built with shared libraries (BUILD_SHARED_LIBS=ON)"
        raise TmacError(f"there is nothing to compare, as this llama.cpp ran none of the model on our kernels: {cause}")
    return f"{OURS}: {said[-1]}"


def _measure(way: Programs, model: Path, threads: int, trial: Trial) -> Column:
    loading, _ = way.bench(model, threads, 0, 1)
    run, speeds = way.bench(model, threads, trial.prompt, trial.tokens)
    if speeds.keys() != {"decoding", "prompt"}:
        raise TmacError(f"the llama-bench in {way.folder} printed no speeds")
    return Column(speeds["decoding"], speeds["prompt"], loading.seconds, run.peak_bytes)


def _median(rounds: Sequence[Column]) -> Column:
    figures = zip(*(astuple(each)[:4] for each in rounds), strict=True)  # the divergence comes later
    return Column(*map(median, figures))


def _best(ways: Sequence[Column]) -> Column:
    """A peer that can be run in several ways is credited with its best in each row."""
    return Column(
        max(each.decoding_tokens_per_second for each in ways),
        max(each.prompt_tokens_per_second for each in ways),
        min(each.load_seconds for each in ways),
        min(each.peak_bytes for each in ways),
    )
