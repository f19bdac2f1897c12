"""Estimates our NEON kernels' cycles beside llama.cpp's, for one token and for a prompt, with no ARM machine.

    python examples/arm_cycles.py LLAMA_CPP_SOURCE [FORMAT...]

llvm-mca times the instructions that each kernel runs, in order. llama.cpp's are traced under QEMU.
It needs Debian's clang-19, llvm-22, g++-aarch64-linux-gnu and qemu-user.
"""

import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from tmac_codegen import Format
from tmac_codegen.compiler.estimating import cycles
from tmac_codegen.knobs import Problem
from tmac_codegen.planning.kernels import Kernel
from tmac_codegen.planning.registry import Wanted, lineup
from tmac_codegen.targets import TARGETS
from tmac_codegen.workloads import Workload

FORMATS = "Q1_0 Q2_0 TQ2_0 Q2_K Q3_K Q4_0 Q4_K Q5_K Q6_K Q8_0 IQ4_NL IQ4_XS MXFP4"
GRIDS = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S"
TARGET, CORES = TARGETS["snapdragon-8-gen-3"], ("cortex-x4", "oryon-1")
OUTPUTS, INPUTS, TOKENS = 8, 4096, 16
IN_PAIRS = {"q4_0", "q4_1", "q8_0", "q4_K", "q6_K"}  # whose vec_dot can take two rows by two tokens, with i8mm
STEPPING = "env", "QEMU_SINGLESTEP=1", "QEMU_ONE_INSN_PER_TB=1"  # its names before release 8.1, and since

MAIN = f"""
enum {{ OUTPUTS = {OUTPUTS}, INPUTS = {INPUTS}, TOKENS = {TOKENS} }};
_Alignas(64) char w[2 * OUTPUTS * INPUTS], x[2 * TOKENS * INPUTS];
float y[OUTPUTS * TOKENS];
void %s();
int main(void) {{ %s; }}
"""
# For each kind of kernel, a call and the tokens that it takes.
CALLS = {
    "vec_dot": ("for (int i = 0; i < OUTPUTS; i++) F(INPUTS, y, 0L, w, 0L, x, 0L, 1)", 1),
    "pairs": ("for (int i = 0; i < OUTPUTS; i += 2) F(INPUTS, y, 2L, w, 0L, x, 0L, 2)", 2),
    "gemv": ("F(INPUTS, y, (long)OUTPUTS, w, x, 1, OUTPUTS)", 1),
    "gemm": ("F(INPUTS, y, (long)OUTPUTS, w, x, TOKENS, OUTPUTS)", TOKENS),
}


def run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def executed(function: str, call: str) -> list[str]:
    """The instructions that a call runs."""
    (folder / "main.c").write_text(MAIN % (function, call.replace("F(", f"{function}(")))
    flags = "-static", "-Wl,--gc-sections", "-Wl,--unresolved-symbols=ignore-all"
    run("aarch64-linux-gnu-gcc", *flags, "main.c", "quants.o", "repack.o", "-o", "main")
    listing = run("llvm-objdump-22", f"--disassemble-symbols={function}", "--no-show-raw-insn", "main")
    text = {
        int(address, 16): re.sub(r"0x\w+ <.*|//.*", lambda found: "." * (found[0][0] == "0"), line)
        for address, line in re.findall(r"^ +(\w+): +(\t.*)", listing, re.MULTILINE)
    }
    within = f"{min(text):#x}..{max(text):#x}"
    run(*STEPPING, "qemu-aarch64", "-d", "exec,nochain", "-dfilter", within, "-D", "trace", "main")
    addresses = (int(found, 16) for found in re.findall(r"\[\w+/(\w+)/", (folder / "trace").read_text()))
    return [text[address] for address in addresses if address in text]


def theirs(name: str) -> list[list[float]]:
    """For one token and for a prompt, each core's cycles in llama.cpp's fastest kernel."""
    symbols = run("aarch64-linux-gnu-nm", "quants.o", "repack.o")
    found: list[list[list[float]]] = [[], []]
    for function, kind, stem in re.findall(
        rf"T (ggml_(vec_dot|gem[vm])_({name})_(?:\dx\d_)?q8_\w)$", symbols, re.I | re.M
    ):
        if re.search(r"q4_0_8x8", function):  # it needs SVE
            continue
        for call, tokens in [CALLS[kind], *[CALLS["pairs"]] * (kind == "vec_dot" and stem in IN_PAIRS)]:
            trace, weights = executed(function, call), OUTPUTS * INPUTS * tokens
            each = [1000 * cycles(trace, replace(TARGET, core=core), turns=1) / weights for core in CORES]
            for figures in found[tokens > 1 :]:
                figures.append(each)
    return [list(map(min, zip(*figures, strict=True))) for figures in found]


def ours(name: str, batch: int, memory: float | None = None) -> list[float]:
    rivals = lineup(TARGET, Format.parse(name), Wanted(memory=memory))
    schedule = rivals.favourite(batch)
    knobs = schedule.heuristic(Problem(Workload(rivals.layout.format, 4096, 4096), batch))
    return [Kernel(replace(TARGET, core=core), schedule, rivals.layout, knobs).estimate().cycles for core in CORES]


def cells(own: list[float], peer: list[float]) -> list[str]:
    ratios = (f"{b / a:.2f}" for a, b in zip(own, peer, strict=True))
    return [f"{own[0]:.1f}", *ratios]


if __name__ == "__main__":
    ggml, scratch = Path(sys.argv[1]).resolve() / "ggml", tempfile.TemporaryDirectory()
    folder = Path(scratch.name)
    flags = ["--target=aarch64-linux-gnu", "-O3", "-DNDEBUG", "-march=armv8.6-a+fp16", "-mtune=cortex-x4"]
    flags += ["-ffunction-sections", *(f"-I{ggml / part}" for part in ("include", "src", "src/ggml-cpu"))]
    run("clang-19", *flags, "-c", *(ggml / "src/ggml-cpu/arch/arm" / name for name in ("quants.c", "repack.cpp")))

    print("| Format | One token: cycles | Ratio | On Oryon | Prompt: cycles | Ratio | On Oryon |\n" + "|---" * 7 + "|")
    for name in sys.argv[2:] or [*FORMATS.split(), *GRIDS.split()]:
        token, prompt = theirs(name)
        for label, memory in [(name, None), *[(f"{name}, wide", 1.6)] * name.startswith(("IQ2", "IQ3"))]:
            row = [label, *cells(ours(name, 1, memory), token), *cells(ours(name, 256, memory), prompt)]
            print(f"| {' | '.join(row)} |", flush=True)
