"""A kernel's speed from llvm-mca's model of a core. It leaves out memory, and is never a tuning result."""

import json
import re
import subprocess
from dataclasses import dataclass

from ..machines.target import Target, architecture
from ..runtime.errors import TmacError
from .lowering import Module
from .tracing import trace, trace_whole

PROGRAM = "llvm-mca-22"  # earlier releases model Snapdragon's cores wrongly
_ENOUGH = 4000  # instructions, after which the pipeline's filling no longer counts


@dataclass(frozen=True)
class Estimate:
    core: str
    cycles: float  # for each thousand weights and each token, scaling included
    spills: int  # vector registers stored to the stack, or loaded from it, in the busiest run of straight code


def estimate(module: Module, weights: int, target: Target) -> Estimate:
    """For a kernel that multiplies so many `weights` in a record."""
    family, (record, busiest) = architecture(target.arch), trace(module)
    each = cycles(_from_its_mode(record, target), target, turns=1 + _ENOUGH // len(record))
    return Estimate(target.core, 1000 * each / weights, sum(bool(re.search(family.spill, line)) for line in busiest))


def whole_call(module: Module, target: Target) -> float:
    """The cycles of a kernel whose loops all have fixed lengths."""
    return cycles(_from_its_mode(trace_whole(module), target), target, turns=1)


def _from_its_mode(lines: list[str], target: Target) -> list[str]:
    """Rotated to start at the first instruction that sets the vectors' mode, if there is one."""
    first = next((place for place, line in enumerate(lines) if re.search(architecture(target.arch).mode, line)), 0)
    return lines[first:] + lines[:first]


def cycles(loop: list[str], target: Target, turns: int) -> float:
    """For one turn. An instruction that the model lacks gets a stand-in, if its architecture has them."""
    lines = [" ".join(line.split("//")[0].split()) for line in loop]
    if stand_in := architecture(target.arch).stand_in:
        listing = _run(list(dict.fromkeys(lines)), target, "-iterations=1", "-skip-unsupported-instructions=lack-sched")
        lacking = {_form(line) for line in re.findall(r"note: instruction: (.*)", listing.stderr)}
        lines = [stand_in(line) if _form(line) in lacking else line for line in lines]
    summary = json.loads(_run(lines, target, f"-iterations={turns}").stdout)["CodeRegions"][0]["SummaryView"]
    return float(summary["TotalCycles"] / turns)


def _form(line: str) -> str:
    return re.sub(r"#-?\w+|(?<=\b[vqdshbxw])\d+|\d+\]|\s", "", line)


def _run(lines: list[str], target: Target, *options: str) -> "subprocess.CompletedProcess[str]":
    command = [PROGRAM, f"-mtriple={target.triple}", f"-mcpu={target.core}", "-json", "-all-views=0", "-summary-view"]
    try:
        done = subprocess.run([*command, *options], input="\n".join(lines), capture_output=True, text=True)
    except FileNotFoundError:
        raise TmacError(f"estimating cycles needs {PROGRAM}, which is in Debian's package llvm-22") from None
    if done.returncode:
        raise OSError(f"{PROGRAM} failed: {done.stderr.strip()}")
    return done
