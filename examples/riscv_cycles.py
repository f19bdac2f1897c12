"""Estimates our RISC-V kernels' cycles for one token beside llama.cpp's, with no RISC-V machine.

    python examples/riscv_cycles.py LLAMA_CPP_SOURCE

Each kernel multiplies rows of 2048 inputs under QEMU, and llvm-mca times the instructions that it ran, in order.
It needs Debian's llvm-22 and qemu-user.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from arm_cycles import STEPPING

import tmac_codegen as tmac
from tmac_codegen.compiler.estimating import cycles
from tmac_codegen.machines.riscv import ARCHITECTURE
from tmac_codegen.models.ggml_types import TYPES

OUTPUTS, INPUTS = 32, 2048
(TARGET,) = ARCHITECTURE.targets
ZIG = sys.executable, "-m", "ziglang"
FLAGS = "-target", "riscv64-linux-musl", "-mcpu=spacemit_x60-zicond", "-O3", "-DNDEBUG", "-g0"  # QEMU 7 has no Zicond
PEERS = {
    "Q1_0": ["vec_dot_q1_0_q8_0"],
    "TQ2_0": ["vec_dot_tq2_0_q8_K"],
    "Q2_K": ["vec_dot_q2_K_q8_K", "gemv_q2_K_16x1_q8_K"],
    "Q3_K": ["vec_dot_q3_K_q8_K"],
    "Q4_0": ["vec_dot_q4_0_q8_0", "gemv_q4_0_8x8_q8_0", "gemv_q4_0_16x1_q8_0"],
    "Q4_K": ["vec_dot_q4_K_q8_K", "gemv_q4_K_16x1_q8_K"],
    "Q6_K": ["vec_dot_q6_K_q8_K"],
    "IQ4_NL": ["vec_dot_iq4_nl_q8_0", "gemv_iq4_nl_16x1_q8_0"],
}
MAIN = f"""
#include "tmac.h"
enum {{ OUTPUTS = {OUTPUTS}, INPUTS = {INPUTS} }};
_Alignas(64) char w[OUTPUTS * INPUTS], packed[OUTPUTS * INPUTS], room[1 << 16];
float x[INPUTS], y[OUTPUTS];
static int work(void) {{ %s }}
void _start(void) {{
  register long status __asm__("a0") = work(), exit __asm__("a7") = 93;
  __asm__ volatile("ecall" : : "r"(status), "r"(exit) : "memory");
}}
"""
OURS = """tmac_layer l; tmac_find("%s", OUTPUTS, INPUTS, 1, &l);
  return tmac_pack_gguf(&l, %d, w, sizeof w, packed, sizeof packed, 0) || tmac_bind(&l, packed, sizeof packed, 0, 0) ||
         tmac_matmul(&l, x, 1, y, room, sizeof room, 0);"""
CALLS = {  # each kind of kernel, on the fewest rows that it takes, since llvm-mca is slow on long traces
    "vec": ("void F(); F(INPUTS, y, 0L, w, 0L, room, 0L, 1); return 0;", 1),
    "gemv": ("void F(); F(INPUTS, y, 16L, w, room, 1, 16); return 0;", 16),
}


def run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def estimate(function: str, body: str, rows: int) -> float:
    """For each 1000 weights, from the instructions that a program runs within the functions whose names start so."""
    (folder / "main.c").write_text(f"#define F {function}\n{MAIN % body}")
    run(*ZIG, "cc", *FLAGS, "-w", "-c", "main.c", "-o", "main.o")
    flags = "--gc-sections", "--unresolved-symbols=ignore-all"
    run(*ZIG, "ld.lld", *flags, "main.o", "quants.o", "repack.o", "libtmac.a", "-o", "main")
    listing = run("llvm-objdump-22", "-d", "--no-show-raw-insn", "--no-print-imm-hex", "main")
    code = "".join(re.findall(rf"^\w+ <{function}\w*>:\n(?:.+\n)+", listing, re.MULTILINE))
    text = {
        int(address, 16): re.sub(r"0x\w+ <.*", ".", line).partition("<")[0]
        for address, line in re.findall(r"^ +(\w+): +(\t.*)", code, re.MULTILINE)
    }
    logging = "-d", "exec,nochain", "-dfilter", f"{min(text):#x}..{max(text):#x}", "-D", "trace"
    run(*STEPPING, "qemu-riscv64", "-cpu", f"{ARCHITECTURE.qemu_cpu},Zfh=true", *logging, "main")
    addresses = (int(found, 16) for found in re.findall(r"\[\w+/(\w+)/", (folder / "trace").read_text()))
    trace = [text[address] for address in addresses if address in text]
    return 1000 * cycles(trace, TARGET, turns=1) / rows / INPUTS


if __name__ == "__main__":
    ggml, scratch = Path(sys.argv[1]).resolve() / "ggml", tempfile.TemporaryDirectory()
    folder, headers = Path(scratch.name), [f"-I{ggml / part}" for part in ("include", "src", "src/ggml-cpu")]
    for compiler, name in (("cc", "quants.c"), ("c++", "repack.cpp")):
        source = ggml / "src/ggml-cpu/arch/riscv" / name
        run(*ZIG, compiler, *FLAGS, "-ffunction-sections", *headers, "-c", source, "-o", f"{source.stem}.o")
    tmac.export([f"{name}:{OUTPUTS}x{INPUTS}" for name in PEERS], folder, TARGET)

    print("| Format | Ours | llama.cpp | Ratio | llama.cpp's kernel |\n|---|---|---|---|---|")
    for name, kernels in PEERS.items():
        ours = estimate("tmac_accumulate_", OURS % (name, TYPES[name].id), OUTPUTS)
        theirs, best = min((estimate(f"ggml_{each}", *CALLS[each.partition("_")[0]]), each) for each in kernels)
        print(f"| {name} | {ours:.0f} | {theirs:.0f} | {theirs / ours:.2f} | `{best}` |", flush=True)
