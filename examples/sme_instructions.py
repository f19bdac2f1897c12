"""Counts the instructions that our SME kernels run for each 1000 products of a prompt, with no ARM machine.

    python examples/sme_instructions.py [FORMAT...]

The count has all that is done for each group of inputs: expanding, turning the tokens, multiplying and scaling.
It needs Debian's llvm-22.
"""

import sys

from tmac_codegen import Format
from tmac_codegen.compiler.tracing import trace
from tmac_codegen.knobs import Problem
from tmac_codegen.planning.kernels import Kernel
from tmac_codegen.planning.registry import find_schedule, lineup
from tmac_codegen.targets import TARGETS
from tmac_codegen.workloads import Workload

FORMATS = "Q4_0 Q8_0 IQ4_NL MXFP4 Q4_K Q6_K IQ4_XS Q3_K Q2_K TQ2_0 w2g128z"
UNITS = {"SME": "snapdragon-8-elite-gen-5", "SME2": "apple-m4"}


def instructions(name: str, unit: str) -> float:
    target = TARGETS[UNITS[unit]]
    schedule, layout = find_schedule("sme-dot"), lineup(target, Format.parse(name)).layout
    knobs = schedule.heuristic(Problem(Workload(layout.format, 4096, 4096), 256))
    record = trace(Kernel(target, schedule, layout, knobs).module("tmac")).record
    return 1000 * len(record) / (layout.rows * layout.inputs * knobs["streams"] * knobs["tokens"])


if __name__ == "__main__":
    print(" " * 8, *(f"{unit:>5}" for unit in UNITS))
    for name in sys.argv[1:] or FORMATS.split():
        print(f"{name:8}", *(f"{instructions(name, unit):5.1f}" for unit in UNITS))
