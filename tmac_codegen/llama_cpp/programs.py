"""Runs llama-bench and llama-perplexity, of llama.cpp or a fork, and reads what they print."""

import functools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..runtime.errors import TmacError
from ..runtime.files import PathLike
from .saved_logits import SavedLogits

INSTALLING = (
    "Install it with `conda install -c conda-forge llama.cpp`, "
    "or build https://github.com/ggml-org/llama.cpp and name its folder with --llama-cpp"
)

# A child's peak of memory starts from its parent's, so the parent is a small process.
_MEASURING = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(f"\\n{os.waitstatus_to_exitcode(status)} {time.perf_counter() - start} {usage.ru_maxrss * 1024}")
"""


@dataclass(frozen=True)
class Run:
    output: str
    errors: str
    seconds: float
    peak_bytes: int


@dataclass(frozen=True)
class Programs:
    """One way to run a model: a folder of programs, their environment, and options for each."""

    folder: Path
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    bench_options: Sequence[str] = ()
    cache_options: Sequence[str] = ()

    def bench(self, model: Path, threads: int, prompt: int, tokens: int) -> tuple[Run, dict[str, float]]:
        """With an empty context. Also the tokens a second, under "prompt" and "decoding"."""
        return self._bench(model, f"-t {threads} -p {prompt} -n {tokens}")

    def bench_context(self, model: Path, threads: int, context: int, tokens: int) -> dict[str, float]:
        """A prompt that fills the context, and decoding after it. A pass that long needs no warming up.

        ik_llama.cpp keeps its warm-up, of one token: without that, it would decode with every expert.
        """
        usage = _usage(self.folder / "llama-bench")
        start = f"-t {threads} {'--no-warmup' if '--no-warmup' in usage else ''}"
        deep = f"-n {tokens} -d {context}" if "--n-depth" in usage else f"-n 0 -gp {context},{tokens}"  # a fork's way
        return self._bench(model, f"{start} -p {context} -n 0")[1] | self._bench(model, f"{start} -p 0 {deep}")[1]

    def _bench(self, model: Path, options: str) -> tuple[Run, dict[str, float]]:
        # llama-bench takes a comma in the path to part two models.
        name = model.name if "," in str(model.parent) else str(model)
        words = ["-m", name, *options.split(), "-r", "1", "-o", "json", "-fa", "1", *self.bench_options]
        run = self._run("llama-bench", words, model.parent)
        start = re.search(r"^\[", run.output, re.MULTILINE)  # a fork may log before it
        tests = json.JSONDecoder().raw_decode(run.output, start.start())[0] if start else []
        return run, {"decoding" if test["n_gen"] else "prompt": test["avg_ts"] for test in tests}

    def logits(self, model: Path, threads: int, text: bytes) -> SavedLogits:
        """For the second half of each of two windows of the text."""
        with tempfile.TemporaryDirectory() as scratch:
            sample, saved = Path(scratch, "text"), Path(scratch, "logits")
            sample.write_bytes(text)
            saved.touch()
            files = ["-m", str(model), "-f", str(sample), "--kl-divergence-base", str(saved)]
            self._run("llama-perplexity", [*files, *f"-t {threads} -c 256 -b 256 --chunks 2".split()], model.parent)
            return SavedLogits.read(saved)

    def _run(self, name: str, options: list[str], folder: Path) -> Run:
        program = self.folder / name
        if not program.is_file():
            raise TmacError(f"{self.folder} has no {name}")
        command = [
            sys.executable,
            "-I",
            "-S",
            "-c",
            _MEASURING,
            str(program),
            *options,
            *_cpu_only(program),
            *self.cache_options,
        ]
        done = subprocess.run(
            command, env=self.environment, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace"
        )
        output, _, last = done.stdout.rstrip().rpartition("\n")
        if done.returncode or not last.startswith("0 "):
            raise TmacError(f"{program} failed: {_cause(done.stderr)}")
        _, seconds, peak = last.split()
        return Run(output, done.stderr, float(seconds), int(peak))


def find_programs(named: PathLike | None) -> Path:
    """The folder of llama-bench: on the PATH, or in a prefix or a build."""
    if named is None:
        if not (found := shutil.which("llama-bench")):
            raise TmacError(f"there is no llama.cpp (llama-bench) on the PATH. {INSTALLING}")
        return Path(found).resolve().parent
    path = Path(named).resolve()
    for folder in [path.parent] if path.is_file() else [path, path / "bin", path / "build/bin"]:
        if (folder / "llama-bench").is_file():
            return folder
    raise TmacError(f"there is no llama-bench in {path}, nor in its bin or build/bin. {INSTALLING}")


@functools.cache
def _usage(program: Path) -> str:
    return subprocess.run([program, "--help"], stdin=subprocess.DEVNULL, capture_output=True, errors="replace").stdout


def _cpu_only(program: Path) -> list[str]:
    return ["-ngl", "0", *["--device", "none"] * ("--list-devices" in _usage(program))]


def _cause(errors: str) -> str:
    lines = [line.strip() for line in errors.splitlines() if line.strip()] or ["it printed no reason"]
    return next((line for line in lines if re.search("error|fail|assert|you need", line, re.IGNORECASE)), lines[-1])
