"""Estimates our NEON attention's cycles beside llama.cpp's, for one token and for a prompt, with no ARM machine.

    python examples/arm_attention_cycles.py LLAMA_CPP_SOURCE

It works as arm_cycles.py does, and needs the same packages. Neither side waits for memory. Ours leaves out the driver,
and llama.cpp's its calls of expf.
"""

import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from arm_cycles import STEPPING

from tmac_codegen.compiler.estimating import cycles
from tmac_codegen.knobs import AttentionProblem
from tmac_codegen.planning.attention import attention_lineup, kernels_of
from tmac_codegen.targets import TARGETS
from tmac_codegen.workloads.attention import Attention

TARGET, CORES = TARGETS["snapdragon-8-gen-3"], ("cortex-x4", "oryon-1")
SIZE, SHARING, KEYS = 128, 4, 128
SOURCES = "ggml.c ggml-quants.c ggml-threading.cpp ggml-cpu/ggml-cpu.c ggml-cpu/ops.cpp ggml-cpu/vec.cpp"
SOURCES += " ggml-cpu/arch/arm/quants.c"
TRACED = "flash_attn|ggml_vec_|quantize_row_|ggml_(cpu_)?fp(16|32)_to_fp|simd_gemm"

MAIN = """
#include <stdlib.h>
#include "ggml-cpu.h"
bool ggml_cpu_extra_compute_forward() { return false; }
bool ggml_cpu_extra_work_size() { return false; }
int main(int count, char **given) {
  const int type = atoi(given[1]), tokens = atoi(given[2]), heads = atoi(given[3]);
  const int size = atoi(given[4]), keys = atoi(given[5]);
  struct ggml_context *c = ggml_init((struct ggml_init_params){1 << 24});
  struct ggml_tensor *q = ggml_new_tensor_3d(c, GGML_TYPE_F32, size, tokens, heads);
  struct ggml_tensor *k = ggml_new_tensor_2d(c, type, size, keys), *v = ggml_new_tensor_2d(c, type, size, keys);
  struct ggml_tensor *mask = ggml_new_tensor_2d(c, GGML_TYPE_F16, keys, 64);
  struct ggml_cgraph *graph = ggml_new_graph(c);
  ggml_build_forward_expand(graph, ggml_flash_attn_ext(c, q, k, v, mask, 1, 0, 0));
  return ggml_graph_compute_with_ctx(c, graph, 1);
}
"""


def run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def build(ggml: Path) -> None:
    flags = ["--target=aarch64-linux-gnu", "-O3", "-DNDEBUG", "-march=armv8.6-a+fp16", "-mtune=cortex-x4", "-w"]
    flags += ["-D_GNU_SOURCE", "-I.", "-ffunction-sections"]
    flags += [f"-I{ggml / part}" for part in ("include", "src", "src/ggml-cpu")]
    (folder / "ggml-version.h").write_text(re.sub(r"@\w+@", "1", (ggml / "src/ggml-version.h.in").read_text()))
    (folder / "main.c").write_text(MAIN)
    run("clang-19", *flags, "-c", "main.c", *(ggml / "src" / name for name in SOURCES.split()))
    linking = "-static", "-Wl,--gc-sections", "-Wl,--unresolved-symbols=ignore-all"
    run("aarch64-linux-gnu-g++", *linking, *folder.glob("*.o"), "-o", "main")


def executed(type_id: int, tokens: int, heads: int, keys: int) -> list[str]:
    """The instructions of llama.cpp's attention, for one key head."""
    text, ranges = {}, []
    for function in run("llvm-objdump-22", "-d", "--no-show-raw-insn", "main").split("\n\n"):
        if re.search(TRACED, function.partition("\n")[0]):
            lines = {int(address, 16): line for address, line in re.findall(r"^ +(\w+): +(\t.*)", function, re.M)}
            text |= {at: re.sub(r"0x\w+ <.*", ".", line.partition("//")[0]) for at, line in lines.items()}
            ranges.append(f"{min(lines):#x}..{max(lines):#x}")
    tracing = "-d", "exec,nochain", "-dfilter", ",".join(ranges), "-D", "trace"
    run(*STEPPING, "qemu-aarch64", *tracing, "main", type_id, tokens, heads, SIZE, keys)
    lines = [text[int(found, 16)] for found in re.findall(r"\[\w+/(\w+)/", (folder / "trace").read_text())]
    return [line for line in lines if line.split()[0] not in ("bl", "blr", "ret")]  # which llvm-mca overcharges


def theirs(type_id: int, tokens: int) -> list[float]:
    """For each row and key. The difference between two lengths leaves out what a call costs anyway."""
    heads = SHARING if tokens == 1 else 1  # it takes a prompt a head at a time
    short, long = (executed(type_id, tokens, heads, keys) for keys in (KEYS // 2, KEYS))
    targets = (replace(TARGET, core=core) for core in CORES)
    return [(cycles(long, each, 1) - cycles(short, each, 1)) / (tokens * heads * KEYS // 2) for each in targets]


def ours(type_name: str, tokens: int) -> list[float]:
    problem, found = AttentionProblem(Attention.parse(f"attention:{SHARING}/1:{SIZE}:{type_name}"), tokens), []
    for target in (replace(TARGET, core=core) for core in CORES):
        choice = attention_lineup(target, problem.workload.cache).choose(problem, [])
        kernels = kernels_of(target, problem.workload.cache, choice.schedule, choice.knobs)
        rows = {
            "attend": choice.knobs["rows"],
            "prepare": min(problem.rows, choice.knobs["panel"]),
        }  # that share a call
        found.append(sum(kernel.cycles() / rows[part] for part, kernel in kernels.items()) / choice.knobs["keys"])
    return found


if __name__ == "__main__":
    scratch = tempfile.TemporaryDirectory()
    folder = Path(scratch.name)
    build(Path(sys.argv[1]).resolve() / "ggml")
    print("| Cache | One token: cycles | Ratio | On Oryon | Prompt: cycles | Ratio | On Oryon |\n" + "|---" * 7 + "|")
    for name, number in (("F16", 1), ("Q8_0", 8)):
        row = [name]
        for batch in (1, 64):
            own, peer = ours(name, batch), theirs(number, batch)
            row += [f"{own[0]:.1f}", *(f"{b / a:.2f}" for a, b in zip(own, peer, strict=True))]
        print(f"| {' | '.join(row)} |", flush=True)
