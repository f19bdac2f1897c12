"""`tmac compare`: a whole model in the user's llama.cpp, stock and on our kernels, in runs that take turns."""

import itertools
import math
import os
import pydoc_data.topics
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from statistics import median

from ..devices import energy
from ..devices.device import Device
from ..devices.shells import Lost
from ..models.folders import parts
from ..models.gguf_header import open_gguf
from ..models.locations import locate
from ..runtime.errors import TmacError
from ..runtime.files import PathLike
from .baseline import Baseline
from .places import Place
from .programs import Programs, Run
from .saved_logits import SavedLogits

STOCK, OURS, IK = "stock", "tmac", "ik_llama.cpp"
_TAKE_ALL = "TMAC_TAKE_ALL"
_LOADS_IN_A_RUN = 10  # a run that counts joules lasts this many times its loading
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
    takes_all: bool = False  # even what the plug-in would find that stock does faster

    @property
    def cache_options(self) -> tuple[str, ...]:
        if not (types := re.fullmatch(r"(\w+)(?:/(\w+))?", self.cache.lower())):
            raise TmacError(f"{self.cache!r} is not a type of cache, such as q8_0, nor two of them, such as q8_0/f16")
        return "-ctk", types[1], "-ctv", types[2] or types[1]

    def sample(self) -> bytes:
        if self.text:
            return Path(self.text).read_bytes()
        return "\n".join(pydoc_data.topics.topics.values()).encode()[:50_000]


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
    perplexity: float | None = None
    joules_per_token: float | None = None  # in decoding


@dataclass(frozen=True)
class Comparison:
    cpu: str
    model: str
    model_type: str  # its architecture, size and types, as llama.cpp describes them
    llama_cpp: str
    baseline: Baseline
    threads: int
    prompt: int
    tokens: int
    rounds: int
    cache: str
    columns: dict[str, Column]  # medians of the rounds
    notes: list[str]
    energy_source: str | None  # what the joules are of


@dataclass(frozen=True)
class Setting:
    """A model and the programs to run it, where they are to run. Making one raises what it can before any long step."""

    device: Device
    model: str
    files: list[Path]  # the model's, on this computer
    path: PurePath
    trial: Trial
    stock: Programs
    fork: Programs | None

    @staticmethod
    def of(
        device: Device,
        place: Place,
        model: PathLike,
        trial: Trial,
        llama_cpp: PathLike | None = None,
        ik_llama_cpp: PathLike | None = None,
    ) -> "Setting":
        trial.sample()
        stock = Programs(place, place.programs(llama_cpp), cache_options=trial.cache_options)
        fork = None if ik_llama_cpp is None else replace(stock, folder=place.programs(ik_llama_cpp))
        folder, name = locate(model)
        if name.endswith((".json", ".safetensors", ".onnx")):
            raise TmacError(f"{model} is no GGUF model, and llama.cpp reads no other: see `tmac convert`")
        files = [folder.file(part) for part in parts(name)]
        open_gguf(files[0])  # for a clear error
        trial = replace(trial, threads=trial.threads or device.default_threads)
        return Setting(device, str(model), files, place.model(files), trial, stock, fork)


def compare(
    setting: Setting,
    bundle: PathLike | None = None,
    progress: Callable[[str, int, int], object] = lambda step, done, total: None,
) -> Comparison:
    """With a bundle's plug-in or, on this computer only, with that of `tmac run`.

    `progress` is given the step that begins, the number done and the number of all.
    """
    stock, path, trial, threads = setting.stock, setting.path, setting.trial, setting.trial.threads
    assert threads
    variables = stock.place.plugin(bundle, None if bundle else trial.memory)
    if forced := "1" if trial.takes_all else os.environ.get(_TAKE_ALL):
        variables[_TAKE_ALL] = forced
    ways = {STOCK: [stock], OURS: [replace(stock, variables=variables)]}
    if fork := setting.fork:
        ways[IK] = [fork, replace(fork, bench_options=("-rtr", "1"))]  # with its repacking at load time
    turns = [(name, way) for name, own in ways.items() for way in own]
    counter = energy.find_counter(stock.place.lines)
    steps, total = itertools.count(), 1 + (trial.rounds + bool(counter)) * len(turns) + len(ways)

    def begin(step: str) -> None:
        progress(step, next(steps), total)

    begin("Loading the model")  # this run builds any kernels, and brings the model into the page cache
    first = ways[OURS][0].bench(path, threads, 0, 1)
    notes = _shares(first.errors)
    rounds: list[list[Column]] = [[] for _ in turns]
    for number in range(trial.rounds):
        for turn, (name, way) in list(enumerate(turns))[:: -1 if number % 2 else 1]:
            begin(f"Round {number + 1}, {name}")
            rounds[turn].append(_measure(way, path, threads, trial))
    medians = []
    for (name, way), own in zip(turns, rounds, strict=True):
        column = _combined(own, median, median)
        if counter:
            begin(f"Energy, {name}")
            column = replace(column, joules_per_token=_joules(way, path, threads, trial.tokens, column, counter))
        medians.append((name, column))
    # A peer that can be run in several ways is credited with its best in each row.
    columns = {name: _combined([column for owner, column in medians if owner == name], max, min) for name in ways}

    features: list[str] | None = None
    base: SavedLogits | None = None
    try:
        for name, (way, *_) in ways.items():
            begin(f"Logits, {name}")
            run, saved = way.logits(path, threads, trial.sample())
            features = run.features if name == STOCK else features
            if name == OURS:
                _shares(run.errors)
            logits = SavedLogits.parse(saved)
            divergence = base.divergence_of(logits) if base else None
            columns[name] = replace(columns[name], kl_divergence=divergence, perplexity=logits.perplexity)
            base = base or logits
    except Lost:
        raise
    except TmacError as error:  # the speeds still stand
        notes.append(f"A perplexity and a KL divergence are missing: {error}")
    return Comparison(
        cpu=setting.device.processor.name,
        model=setting.model,
        model_type=first.tests[0]["model_type"],
        llama_cpp=str(stock.folder),
        baseline=Baseline.of(_version(first), features, setting.device.target("host")),
        threads=threads,
        prompt=trial.prompt,
        tokens=trial.tokens,
        rounds=trial.rounds,
        cache=trial.cache,
        columns=columns,
        notes=notes,
        energy_source=counter.source if counter else None,
    )


def _version(run: Run) -> str:
    """A build from a shallow clone or an archive has the number 0 or 1."""
    number, commit = run.tests[0]["build_number"], run.tests[0]["build_commit"]
    return f"llama.cpp b{number} ({commit})" if number > 1 else f"llama.cpp at commit {commit}"


def _shares(errors: str) -> list[str]:
    """What the plug-in said of the model's matrices and its attention."""
    said = re.findall(r"^tmac: (?!building)(.*)", errors, re.MULTILINE)
    is_used = any(re.search("matrices run on|runs on our", line) and not line.startswith("0.0%") for line in said)
    if not (is_used or any("was faster" in line for line in said)):  # that it chose stock's kernels is a result too
        cause = " ".join(said) or "it must be built with shared libraries (BUILD_SHARED_LIBS=ON)"
        raise TmacError(f"there is nothing to compare, as this llama.cpp ran none of the model on our kernels: {cause}")
    return [f"{OURS}: {line}" for line in said]


def _measure(way: Programs, model: PurePath, threads: int, trial: Trial) -> Column:
    def speeds(found: dict[str, float]) -> tuple[float, float]:
        if found.keys() != {"decoding", "prompt"}:
            raise TmacError(f"the llama-bench in {way.folder} printed no speeds")
        return found["decoding"], found["prompt"]

    loading = way.bench(model, threads, 0, 1)
    run = way.bench(model, threads, trial.prompt, trial.tokens)
    long = {each: Speeds(*speeds(way.bench_context(model, threads, each, trial.tokens))) for each in trial.contexts}
    return Column(*speeds(run.speeds), loading.seconds, run.peak_bytes, long)


def _joules(
    way: Programs, model: PurePath, threads: int, tokens: int, known: Column, counter: energy.Counter
) -> float | None:
    """The mean power of a run that is nearly all decoding, over its rate."""
    seconds = max(counter.seconds, _LOADS_IN_A_RUN * known.load_seconds)
    before = counter.joules()
    run = way.bench(model, threads, 0, tokens, math.ceil(seconds * known.decoding_tokens_per_second / tokens))
    used = counter.since(before)
    return used and used / run.seconds / run.speeds["decoding"]


def _combined(columns: Sequence[Column], of_speeds: _Choice, of_costs: _Choice) -> Column:
    def speeds(all: Sequence[Column | Speeds]) -> tuple[float, float]:
        decoding = of_speeds([each.decoding_tokens_per_second for each in all])
        return decoding, of_speeds([each.prompt_tokens_per_second for each in all])

    costs = of_costs([each.load_seconds for each in columns]), of_costs([each.peak_bytes for each in columns])
    long = {context: Speeds(*speeds([each.contexts[context] for each in columns])) for context in columns[0].contexts}
    joules = [each.joules_per_token for each in columns if each.joules_per_token]
    return Column(*speeds(columns), *costs, long, joules_per_token=of_costs(joules) if joules else None)
