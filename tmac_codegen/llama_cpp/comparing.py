"""`tmac compare`: a whole model in the user's llama.cpp, stock and on our kernels, in runs that take turns."""

import itertools
import pydoc_data.topics
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from ..models.gguf_header import open_gguf
from ..runtime.errors import TmacError
from ..runtime.files import PathLike
from ..runtime.pool import default_threads
from . import running
from .programs import Programs, find_programs

STOCK, OURS, IK = "stock", "tmac", "ik_llama.cpp"
_Choice = Callable[[list[float]], float]


@dataclass(frozen=True)
class Trial:
    threads: int | None
    prompt: int  # tokens
    tokens: int  # to decode
    rounds: int
    text: PathLike | None = None  # for the logits; by default, Python's language reference
    memory: float | None = None  # as in `tmac run`
    contexts: Sequence[int] = ()  # long ones, which are timed beside an empty one
    cache: str = "f16"  # the type of the keys, and after a / that of the values if it differs


@dataclass(frozen=True)
class Speeds:
    decoding_tokens_per_second: float  # once the context is full
    prompt_tokens_per_second: float  # of the whole prompt that fills it


@dataclass(frozen=True)
class Column:
    decoding_tokens_per_second: float
    prompt_tokens_per_second: float
    load_seconds: float  # a whole run that loads the model from the page cache, and decodes a token twice
    peak_bytes: float
    contexts: dict[int, Speeds]
    kl_divergence: float | None = None  # from stock's logits


@dataclass(frozen=True)
class Comparison:
    model: str
    llama_cpp: str
    threads: int
    prompt: int
    tokens: int
    rounds: int
    cache: str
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
    if not (types := re.fullmatch(r"(\w+)(?:/(\w+))?", trial.cache.lower())):
        raise TmacError(f"{trial.cache!r} is not a type of cache, such as q8_0, nor two of them, such as q8_0/f16")
    stock = Programs(find_programs(llama_cpp), cache_options=("-ctk", types[1], "-ctv", types[2] or types[1]))
    ways = {STOCK: [stock], OURS: [replace(stock, environment=running.environment(memory=trial.memory))]}
    if ik_llama_cpp is not None:
        fork = replace(stock, folder=find_programs(ik_llama_cpp))
        ways[IK] = [fork, replace(fork, bench_options=("-rtr", "1"))]  # with its repacking at load time
    turns = [(name, way) for name, own in ways.items() for way in own]
    steps, total = itertools.count(), 1 + trial.rounds * len(turns) + len(ways)

    def begin(step: str) -> None:
        progress(step, next(steps), total)

    begin("Building kernels")  # this run also brings the model into the page cache
    notes = _shares(ways[OURS][0].bench(path, threads, 0, 1)[0].errors)
    rounds: list[list[Column]] = [[] for _ in turns]
    for number in range(trial.rounds):
        for turn, (name, way) in list(enumerate(turns))[:: -1 if number % 2 else 1]:
            begin(f"Round {number + 1}, {name}")
            rounds[turn].append(_measure(way, path, threads, trial))
    medians = [(name, _combined(own, median, median)) for (name, _), own in zip(turns, rounds, strict=True)]
    # A peer that can be run in several ways is credited with its best in each row.
    columns = {name: _combined([column for owner, column in medians if owner == name], max, min) for name in ways}

    try:
        begin(f"Logits, {STOCK}")
        base = stock.logits(path, threads, text)
        for name in list(ways)[1:]:
            begin(f"Logits, {name}")
            divergence = base.divergence_of(ways[name][0].logits(path, threads, text))
            columns[name] = replace(columns[name], kl_divergence=divergence)
    except TmacError as error:  # the speeds still stand
        notes.append(f"A KL divergence is missing: {error}")
    return Comparison(
        str(model), str(stock.folder), threads, trial.prompt, trial.tokens, trial.rounds, trial.cache, columns, notes
    )


def _shares(errors: str) -> list[str]:
    """What the plug-in said of the model's matrices and its attention."""
    said = re.findall(r"^tmac: (?!building)(.*)", errors, re.MULTILINE)
    if not any(re.search("matrices run on|runs on our", line) and not line.startswith("0.0%") for line in said):
        cause = " ".join(said) or "it must be built with shared libraries (BUILD_SHARED_LIBS=ON)"
        raise TmacError(f"there is nothing to compare, as this llama.cpp ran none of the model on our kernels: {cause}")
    return [f"{OURS}: {line}" for line in said]


def _measure(way: Programs, model: Path, threads: int, trial: Trial) -> Column:
    def speeds(found: dict[str, float]) -> tuple[float, float]:
        if found.keys() != {"decoding", "prompt"}:
            raise TmacError(f"the llama-bench in {way.folder} printed no speeds")
        return found["decoding"], found["prompt"]

    loading, _ = way.bench(model, threads, 0, 1)
    run, empty = way.bench(model, threads, trial.prompt, trial.tokens)
    long = {each: Speeds(*speeds(way.bench_context(model, threads, each, trial.tokens))) for each in trial.contexts}
    return Column(*speeds(empty), loading.seconds, run.peak_bytes, long)


def _combined(columns: Sequence[Column], of_speeds: _Choice, of_costs: _Choice) -> Column:
    def speeds(all: Sequence[Column | Speeds]) -> tuple[float, float]:
        decoding = of_speeds([each.decoding_tokens_per_second for each in all])
        return decoding, of_speeds([each.prompt_tokens_per_second for each in all])

    costs = of_costs([each.load_seconds for each in columns]), of_costs([each.peak_bytes for each in columns])
    long = {context: Speeds(*speeds([each.contexts[context] for each in columns])) for context in columns[0].contexts}
    return Column(*speeds(columns), *costs, long)
