"""Runs llama-bench and llama-perplexity, of llama.cpp or a fork, and reads what they print."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from ..runtime.errors import TmacError
from .places import BENCH, PERPLEXITY, Place


@dataclass(frozen=True)
class Run:
    output: str
    errors: str
    seconds: float
    peak_bytes: int

    @property
    def tests(self) -> list[dict[str, Any]]:
        """As llama-bench lists them."""
        start = re.search(r"^\[", self.output, re.MULTILINE)  # a fork may log before it
        return json.JSONDecoder().raw_decode(self.output, start.start())[0] if start else []

    @property
    def speeds(self) -> dict[str, float]:
        """Tokens a second, under "prompt" and "decoding"."""
        return {"decoding" if test["n_gen"] else "prompt": test["avg_ts"] for test in self.tests}

    @property
    def features(self) -> list[str] | None:
        """Of ggml's CPU backend, as llama-perplexity lists them."""
        found = re.search(r"system_info:.*\bCPU : (.*?)(\| \w+ : |$)", self.errors + self.output, re.MULTILINE)
        return re.findall(r"(\w+) = 1\b", found[1]) if found else None


@dataclass(frozen=True)
class Programs:
    """One way to run a model: a folder of programs, variables for their environment, and options for each."""

    place: Place
    folder: PurePath
    variables: Mapping[str, str] = field(default_factory=dict)
    bench_options: Sequence[str] = ()
    cache_options: Sequence[str] = ()

    def bench(self, model: PurePath, threads: int, prompt: int, tokens: int, repeats: int = 1) -> Run:
        """With an empty context."""
        return self._bench(model, f"-t {threads} -p {prompt} -n {tokens}", repeats)

    def bench_context(self, model: PurePath, threads: int, context: int, tokens: int) -> dict[str, float]:
        """The speeds of a prompt that fills the context, and of decoding after it. A pass that long needs no warm-up.

        ik_llama.cpp keeps its warm-up, of one token: without that, it would decode with every expert.
        """
        usage = _usage(self.place, self.folder / BENCH)
        start = f"-t {threads} {'--no-warmup' if '--no-warmup' in usage else ''}"
        deep = f"-n {tokens} -d {context}" if "--n-depth" in usage else f"-n 0 -gp {context},{tokens}"  # a fork's way
        filling, decoding = self._bench(model, f"{start} -p {context} -n 0"), self._bench(model, f"{start} -p 0 {deep}")
        return filling.speeds | decoding.speeds

    def _bench(self, model: PurePath, options: str, repeats: int = 1) -> Run:
        # llama-bench takes a comma in the path to part two models.
        name = model.name if "," in str(model.parent) else str(model)
        words = ["-m", name, *options.split(), "-r", str(repeats), "-o", "json", "-fa", "1", *self.bench_options]
        return self._run(BENCH, words, model.parent)

    def logits(self, model: PurePath, threads: int, text: bytes) -> tuple[Run, bytes]:
        """What `SavedLogits` parses, for the second half of each of two windows of the text."""
        with self.place.scratch(text) as scratch:
            files = ["-m", str(model), "-f", str(scratch / "text"), "--kl-divergence-base", str(scratch / "logits")]
            # With a linked-in CPU backend, only such an option has ggml read the variable. It matches no tensor.
            files += ["--override-tensor", "^$=CPU"] * ("GGML_BACKEND_PATH" in self.variables)
            run = self._run(PERPLEXITY, [*files, *f"-t {threads} -c 256 -b 256 --chunks 2".split()], model.parent)
            return run, self.place.read(scratch / "logits")

    def _run(self, name: str, options: list[str], folder: PurePath) -> Run:
        program = self.folder / name
        cpu_only = ["-ngl", "0", *["--device", "none"] * ("--list-devices" in _usage(self.place, program))]
        done = self.place.measure(program, [*options, *cpu_only, *self.cache_options], self.variables, folder)
        output, _, last = done.stdout.decode(errors="replace").rstrip().rpartition("\n")
        errors = done.stderr.decode(errors="replace").replace("\r\n", "\n")
        if last.startswith("-9 "):
            raise TmacError(f"{program} was killed, as a system does when it runs out of memory")
        if done.returncode or not last.startswith("0 "):
            raise TmacError(f"{program} failed: {_cause(errors)}")
        _, seconds, peak = last.split()
        return Run(output, errors, float(seconds), int(peak))


@functools.cache
def _usage(place: Place, program: PurePath) -> str:
    return place.measure(program, ["--help"], {}, program.parent).stdout.decode(errors="replace")


def _cause(errors: str) -> str:
    lines = [line.strip() for line in errors.splitlines() if line.strip()] or ["it printed no reason"]
    return next((line for line in lines if re.search("error|fail|assert|you need", line, re.IGNORECASE)), lines[-1])
