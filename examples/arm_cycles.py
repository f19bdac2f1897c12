"""Estimates our NEON kernels' cycles for one token beside llama.cpp's, with no ARM machine.

    python examples/arm_cycles.py LLAMA_CPP_SOURCE

Each kernel multiplies 64 outputs by 2048 inputs under QEMU, and llvm-mca times the instructions that it ran, in order.
It needs Debian's clang-19, llvm-22, g++-aarch64-linux-gnu and qemu-user.
"""

import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import tmac_codegen as tmac
from tmac_codegen.compiler.estimating import cycles
from tmac_codegen.targets import TARGETS

OUTPUTS, INPUTS, CORES = 64, 2048, ("cortex-x4", "oryon-1")
TARGET = TARGETS["snapdragon-8-gen-3"]
PEERS = {
    "Q1_0": ["vec_dot_q1_0_q8_0", "gemv_q1_0_4x4_q8_0", "gemv_q1_0_4x8_q8_0"],
    "Q2_0": ["vec_dot_q2_0_q8_0"],
    "TQ2_0": ["vec_dot_tq2_0_q8_K"],
    "Q2_K": ["vec_dot_q2_K_q8_K"],
    "Q3_K": ["vec_dot_q3_K_q8_K"],
    "Q4_0": ["vec_dot_q4_0_q8_0", "gemv_q4_0_4x4_q8_0", "gemv_q4_0_4x8_q8_0"],
    "Q4_K": ["vec_dot_q4_K_q8_K", "gemv_q4_K_8x4_q8_K", "gemv_q4_K_8x8_q8_K"],
    "Q6_K": ["vec_dot_q6_K_q8_K", "gemv_q6_K_8x4_q8_K", "gemv_q6_K_8x8_q8_K"],
}
MAIN = f"""
#include "tmac.h"
enum {{ OUTPUTS = {OUTPUTS}, INPUTS = {INPUTS} }};
_Alignas(64) char w[OUTPUTS * INPUTS], packed[OUTPUTS * INPUTS], room[1 << 16];
float x[INPUTS], y[OUTPUTS];
int main(void) {{ %s }}
"""
OURS = """tmac_layer l; tmac_source s = {.codes = (void *)w, .scales = (void *)w, .sub_scales = w};
  tmac_find("%s", OUTPUTS, INPUTS, 1, &l);
  while (tmac_pack(&l, &s, packed, sizeof packed) && s.zero < 128) s.zero++; /* until it is the format's own */
  tmac_bind(&l, packed, sizeof packed, 0, 0);
  return tmac_matmul(&l, x, 1, y, room, sizeof room, 0);"""
ROW = "void F(); for (int i = 0; i < OUTPUTS; i++) F(INPUTS, y + i, 0L, w, 0L, room, 0L, 1);"
ROWS = "void F(); F(INPUTS, y, (long)OUTPUTS, w, room, 1, OUTPUTS);"


def run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def executed(body: str, function: str) -> list[str]:
    """The instructions that a program runs within the functions whose names start so."""
    (folder / "main.c").write_text(MAIN % body)
    flags = "-static", "-Wl,--gc-sections", "-Wl,--unresolved-symbols=ignore-all"
    run("aarch64-linux-gnu-gcc", *flags, "main.c", "quants.o", "repack.o", "libtmac.a", "-o", "main")
    listing = run("llvm-objdump-22", "-d", "--no-show-raw-insn", "main")
    code = "".join(re.findall(rf"^\w+ <{function}\w*>:\n(?:.+\n)+", listing, re.MULTILINE))
    text = {
        int(address, 16): re.sub(r"0x\w+ <.*|//.*", lambda found: "." * (found[0][0] == "0"), line)
        for address, line in re.findall(r"^ +(\w+): +(\t.*)", code, re.MULTILINE)
    }
    within = f"{min(text):#x}..{max(text):#x}"
    run("qemu-aarch64", "-singlestep", "-d", "exec,nochain", "-dfilter", within, "-D", "trace", "main")
    addresses = (int(found, 16) for found in re.findall(r"\[\w+/(\w+)/", (folder / "trace").read_text()))
    return [text[address] for address in addresses if address in text]


def estimates(trace: list[str]) -> list[float]:
    return [1000 * cycles(trace, replace(TARGET, core=core), turns=1) / OUTPUTS / INPUTS for core in CORES]


if __name__ == "__main__":
    ggml, scratch = Path(sys.argv[1]).resolve() / "ggml", tempfile.TemporaryDirectory()
    folder = Path(scratch.name)
    flags = ["--target=aarch64-linux-gnu", "-O3", "-DNDEBUG", "-march=armv8.6-a+fp16", "-mtune=cortex-x4"]
    flags += ["-ffunction-sections", *(f"-I{ggml / part}" for part in ("include", "src", "src/ggml-cpu"))]
    run("clang-19", *flags, "-c", *(ggml / "src/ggml-cpu/arch/arm" / name for name in ("quants.c", "repack.cpp")))
    tmac.export([f"{name}:{OUTPUTS}x{INPUTS}" for name in PEERS], folder, TARGET)

    print("| Format |", " | ".join(f"{core}: ours | llama.cpp | ratio" for core in CORES), "|")
    for name, kernels in PEERS.items():
        ours = estimates(executed(OURS % name, "tmac_accumulate_"))
        bodies = {f"ggml_{kernel}": ROWS if kernel.startswith("gemv") else ROW for kernel in kernels}
        rivals = (estimates(executed(body.replace("F", kernel), kernel)) for kernel, body in bodies.items())
        theirs = map(min, zip(*rivals, strict=True))
        print(
            f"| {name} |",
            " | ".join(f"{a:.1f} | {b:.1f} | {b / a:.2f}" for a, b in zip(ours, theirs, strict=True)),
            "|",
        )
