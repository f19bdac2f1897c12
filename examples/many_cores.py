"""How well a transformer layer's products share out over many cores, as far as a machine with few can tell.

    python examples/many_cores.py [--llama-cpp PREFIX] [--prompt TOKENS] [--rounds N]

prints Markdown tables, for Q4_K weights that come from memory:

- Measured: the CPU time of a prompt on 32 threads that sleep while they wait, against that on one. With --llama-cpp,
  also that of a model of two layers in llama-bench, with our plug-in.
- Simulated: how much later the layer ends on other machines than if its tasks' times were spread perfectly. In
  brackets, than if one thread's time were, which also counts the cost of cutting the work up. Every task really runs
  and is timed. It leaves out barriers, and cores competing for memory.
"""

import argparse
import ctypes
import itertools
import re
import resource
import subprocess
import tempfile
import time
from ctypes import c_int, c_int64, c_size_t, c_void_p
from dataclasses import replace
from pathlib import Path

import numpy as np
from random_gguf import QWEN3_30B, Shape, write_quantised

import tmac_codegen as tmac
from tmac_codegen.compiler import toolchain
from tmac_codegen.llama_cpp import running
from tmac_codegen.models.ggml_types import TYPES
from tmac_codegen.runtime import Library
from tmac_codegen.runtime.abi import PRODUCT, aligned_bytes, load_library
from tmac_codegen.runtime.manifest import shared_name
from tmac_codegen.targets import find_target

MODELS = {"Llama 2 7B": Shape(2, 4096, 11008, 32, 32, 512), "Qwen3-30B-A3B": replace(QWEN3_30B, layers=2, tokens=512)}
MACHINES = {"16 equal cores": [1.0] * 16, "4 fast and 4 slow": [1.0] * 4 + [1 / 3] * 4, "64 equal cores": [1.0] * 64}
# The matrices that go to one call.
CALLS = {
    "grouped": [["attn_q", "attn_k", "attn_v"], ["attn_output"], ["ffn_gate", "ffn_up"], ["ffn_down"]],
    "one by one": [["attn_q"], ["attn_k"], ["attn_v"], ["attn_output"], ["ffn_gate"], ["ffn_up"], ["ffn_down"]],
}
KIND, MANY_THREADS = TYPES["Q4_K"], 32
RING_BYTES = 128 << 20  # of each shape's matrices, which are used in turn so that none stays in a cache


def matrices_of(model):
    """Each name's (outputs, inputs), after the number of experts if it has them."""
    named = {name.split(".")[-2].removesuffix("_exps"): shape for name, shape in model.tensors().items()}
    return {name: named[name] for (name,) in CALLS["one by one"]}


class Kernels:
    def __init__(self, folder):
        shapes = {shape[-2:] for model in MODELS.values() for shape in matrices_of(model).values()}
        tmac.export([f"Q4_K:{outputs}x{inputs}" for outputs, inputs in sorted(shapes)], folder)
        self.library = Library(folder)
        self.c = load_library((folder / shared_name(self.library.manifest)).read_bytes())
        self.c.tmac_group_start.argtypes = c_void_p, c_int64, c_void_p, c_int64, c_void_p, c_size_t
        self.c.tmac_group_steps.argtypes, self.c.tmac_group_steps.restype = (c_void_p,), c_int64
        source, host = Path(__file__).with_suffix(".c"), find_target("host")
        built = toolchain.compile_c(source.name, {source.name: source.read_bytes()}, host, hosted=True)
        self.harness = load_library(toolchain.link_shared([built], host, "many_cores.so"))
        self.harness.run_on_threads.argtypes = c_void_p, c_void_p, c_int64, c_int64
        self.harness.replay.argtypes = c_void_p, c_void_p, c_int64, c_int64, c_void_p, c_int, c_void_p, c_void_p

    def ring(self, shape, least):
        code, layer = self.library.code, self.library.find(KIND.format, shape, shape, 1)
        size = code.packed_size(ctypes.byref(layer))
        count, stride = max(least, -(-RING_BYTES // size)), -(-size // 64) * 64
        copies = aligned_bytes(count * stride).reshape(count, stride)
        blocks = np.random.default_rng(0).integers(0, 0x40, shape[0] * shape[1] // KIND.inputs * KIND.bytes, np.uint8)
        arguments = blocks.ctypes.data, blocks.size, copies.ctypes.data, size, None
        code.check(code.pack_gguf(ctypes.byref(layer), KIND.id, *arguments), "packing")
        copies[1:] = copies[0]
        return itertools.cycle(list(copies))


class TransformerLayer:
    def __init__(self, kernels, model, most_tokens):
        self.kernels, self.model, self.matrices = kernels, model, matrices_of(model)
        shapes = {shape[-2:] for shape in self.matrices.values()}
        self.rings = {shape: kernels.ring(shape, model.experts * (model.feed_forward in shape)) for shape in shapes}
        floats = most_tokens * model.experts_used * max(map(max, shapes))
        self.x = np.random.default_rng(0).standard_normal(floats, np.float32)
        self.y, self.workspace = np.ones((3, floats), np.float32), aligned_bytes(0)

    def tokens_of(self, name, tokens):
        """For each of the name's matrices that is used, its rows of x and of y. Experts are chosen at random."""
        if len(self.matrices[name]) == 2:
            return [(np.arange(tokens), None)]
        experts, used = self.model.experts, self.model.experts_used
        chosen = np.random.default_rng(0).random((tokens, experts)).argsort()[:, :used].ravel()
        rows = [np.flatnonzero(chosen == expert) for expert in np.unique(chosen)]
        return [(each if name == "ffn_down" else each // used, each) for each in rows]

    def started_groups(self, calls, tokens, threads):
        """Starts each call in turn, and yields the arguments that the harness takes."""
        library, c, code = self.kernels.library, self.kernels.c, self.kernels.library.code
        for names in calls:
            products, layers = [], []
            routes = [self.tokens_of(name, tokens) for name in names]
            for same_tokens in zip(*routes, strict=True):  # neighbours in the list share their tables
                for name, (x_rows, y_rows), y in zip(names, same_tokens, self.y, strict=False):
                    shape = self.matrices[name][-2:]
                    layers.append(layer := library.find(KIND.format, shape, shape, threads))
                    packed = next(self.rings[shape])
                    code.check(code.bind(ctypes.byref(layer), packed.ctypes.data, packed.size, None, None), name)
                    rows = (0, 0) if y_rows is None else (x_rows.ctypes.data, y_rows.ctypes.data)
                    products.append((ctypes.addressof(layer), len(x_rows), y.ctypes.data, shape[0], *rows, 0, 0))
            listed = np.array(products, PRODUCT)
            counts = len(listed), int(listed["batch"].sum())
            size = max(code.group_workspace_size(ctypes.byref(layer), *counts) for layer in layers)
            if size > self.workspace.size:
                self.workspace = aligned_bytes(size)
                self.workspace[:] = 0
            room = self.workspace.ctypes.data
            code.check(
                c.tmac_group_start(listed.ctypes.data, len(listed), self.x.ctypes.data, shape[1], room, size), names
            )
            yield c.tmac_group_task, room, c.tmac_group_steps(room), threads

    def cpu_seconds(self, tokens, threads):
        total = 0
        for group in self.started_groups(CALLS["one by one"], tokens, threads):
            start = time.process_time()
            self.kernels.harness.run_on_threads(*group)
            total += time.process_time() - start
        return total

    def replayed_seconds(self, calls, tokens, speeds):
        """For each call, when it ends and the sum of its tasks' times."""
        speeds, seconds = np.array(speeds), np.zeros((len(calls), 2))
        for group, own in zip(self.started_groups(calls, tokens, len(speeds)), seconds, strict=True):
            self.kernels.harness.replay(*group, speeds.ctypes.data, tokens == 1, own.ctypes.data, own[1:].ctypes.data)
        return seconds


def in_turn(measure, cases, rounds):
    """The cases take turns. Other programs only ever add time, so this is the lower quartile."""
    return np.quantile([[measure(case) for case in cases] for _ in range(rounds)], 0.25, axis=0)


def cpu_row(name, where, one, many):
    return f"| {name} | {where} | {one:.3f} s | {many:.3f} s | {many / one:.2f} |"


def measured_row(name, layer, prompt, rounds):
    times = in_turn(lambda threads: layer.cpu_seconds(prompt, threads), (1, MANY_THREADS), rounds)
    return cpu_row(name, "one layer's products", *times)


def simulated_row(name, layer, tokens, calls, rounds):
    machines, rounds = [[1.0], *MACHINES.values()], rounds * (15 if tokens == 1 else 1)
    each_call = in_turn(lambda speeds: layer.replayed_seconds(CALLS[calls], tokens, speeds), machines, rounds)
    (alone, _), *others = each_call.sum(axis=1)
    cells = [
        f"{end * sum(speeds) / work - 1:.0%} ({end * sum(speeds) / alone - 1:.0%})"
        for (end, work), speeds in zip(others, MACHINES.values(), strict=True)
    ]
    return f"| {name} | {tokens} | {calls} | {alone * 1e3:.3g} ms | {' | '.join(cells)} |"


def llama_cpp_row(name, model, prefix, prompt, folder):
    path, environment = folder / "model.gguf", running.environment() | {"OMP_WAIT_POLICY": "passive"}
    write_quantised(path, model, "Q4_K_S", prefix / "bin/llama-quantize")

    def cpu_seconds(threads, prompts):
        options = f"-p {prompt} -n 0 -t {threads} -r {prompts} --poll 0 --no-warmup".split()
        command = [prefix / "bin/llama-bench", "-m", path, *options]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        said = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stderr
        if not re.search(r"tmac: (9\d|100)\.", said):
            raise SystemExit(f"the plug-in did not take the model:\n{said}")
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    cpu_seconds(1, 1)  # builds the kernels
    # The difference between two runs leaves out loading.
    times = [(cpu_seconds(threads, 6) - cpu_seconds(threads, 1)) / 5 for threads in (1, MANY_THREADS)]
    return cpu_row(name, "llama.cpp, with the plug-in", *times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path, metavar="PREFIX")
    parser.add_argument("--prompt", type=int, default=512, metavar="TOKENS")
    parser.add_argument("--rounds", type=int, default=3, metavar="N")
    given = parser.parse_args()
    measured = [
        f"| Model | Prompt of {given.prompt} in | 1 thread | {MANY_THREADS} threads | Ratio |",
        "|---" * 5 + "|",
    ]
    simulated = [f"| Model | Tokens | Calls | 1 core | {' | '.join(MACHINES)} |", "|---" * (4 + len(MACHINES)) + "|"]
    with tempfile.TemporaryDirectory() as scratch:
        kernels = Kernels(Path(scratch, "bundle"))
        for name, model in MODELS.items():
            layer = TransformerLayer(kernels, model, given.prompt)
            measured.append(measured_row(name, layer, given.prompt, given.rounds))
            for tokens, calls in itertools.product((1, given.prompt), CALLS):
                simulated.append(simulated_row(name, layer, tokens, calls, given.rounds))
            if given.llama_cpp:
                measured.append(llama_cpp_row(name, model, given.llama_cpp, given.prompt, Path(scratch)))
    print("Measured CPU time:\n", *measured, "\nSimulated time beyond the ideal:\n", *simulated, sep="\n")


if __name__ == "__main__":
    main()
