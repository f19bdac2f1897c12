"""The plug-in in a real llama.cpp, against the same without it. LLAMA_CPP names the folder that it is installed in."""

import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
from tools import attempt, path_from, require_to_run, run, sme_cpu, wine_environment

import tmac_codegen as tmac
from tmac_codegen.llama_cpp import building, running
from tmac_codegen.llama_cpp.stored_tensors import stored_tensors
from tmac_codegen.llama_cpp.widening import widenings
from tmac_codegen.targets import find_target
from tmac_codegen.workloads.reference import nmse

pytestmark = pytest.mark.oracle

HERE = Path(__file__).parent
TMAC = sys.executable, "-m", "tmac_codegen"
ALL = "tmac: 100.0% of the bytes of the model's matrices run on its"
MB = 1e6


@dataclass
class Result:
    values: np.ndarray
    errors: str

    @property
    def said(self):
        return re.findall(r"tmac: (?!building|attention).*", self.errors)

    @property
    def said_of_attention(self):
        return re.findall(r"tmac: attention over (.*)", self.errors)

    def bytes(self, key):
        return int(re.search(rf"^{key}:\s+(\d+) kB", self.errors, re.MULTILINE)[1]) * 1024


class Llama:
    """tests/c/llama.cpp, linked with one installation."""

    def __init__(self, scratch, prefix, compiler="g++", emulator=(), name="llama"):
        self.command = [*emulator, scratch / name]
        flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", f'-DBACKENDS="{prefix}/bin"']
        flags += ["-DHAS_LOAD_MODE"] * ("LLAMA_LOAD_MODE_MMAP" in (prefix / "include/llama.h").read_text())
        flags += ["-lllama", "-lggml", "-lggml-base", "-pthread"]
        run(compiler, HERE / "c/llama.cpp", *flags, "-o", scratch / name)

    def __call__(self, *arguments, environment=None):
        done = subprocess.run([*self.command, *map(str, arguments)], capture_output=True, env=environment)
        assert done.returncode == 0, done.stderr[-2000:]
        return Result(np.frombuffer(done.stdout, np.float32), done.stderr.decode(errors="replace"))

    def compare(self, model, *options, threads=2, environment=None):
        """Stock's run and ours, whose logits differ, by no more than rounding does."""
        stock = self("logits", model, threads, *options)
        ours = self("logits", model, threads, *options, environment=environment or running.environment())
        assert 0 < nmse(ours.values, stock.values.astype(float)) < 2e-3
        assert len(ours.said) == 1
        return stock, ours


@pytest.fixture(scope="module")
def prefix():
    return path_from("LLAMA_CPP").absolute()


@pytest.fixture(scope="module")
def llama(prefix, tmp_path_factory):
    return Llama(tmp_path_factory.mktemp("llama"), prefix)


@pytest.fixture(scope="module")
def making():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(HERE.parent / "examples")
        return importlib.import_module("random_gguf")


@pytest.fixture(scope="module")
def model(making, prefix, tmp_path_factory):
    def write(mix, *options, tokens=303, **shape):
        scratch = tmp_path_factory.mktemp("model")
        making.write_dense(scratch / "dense.gguf", making.Shape(2, 256, 512, 4, 2, tokens=tokens, **shape))
        done = attempt(prefix / "bin/llama-quantize", *options, scratch / "dense.gguf", scratch / "model.gguf", mix)
        if "invalid ftype" in done.stderr:
            pytest.skip(f"this llama.cpp has no {mix}")
        assert done.returncode == 0, done.stderr
        return scratch / "model.gguf"

    return write


@pytest.fixture(scope="module")
def small(model):
    return model("Q4_0", "--pure")


@pytest.fixture(scope="module")
def large(making, prefix, tmp_path_factory):
    """200 MB, of which the tied embedding is a third. Stock repacks no Q8_0 on x86, so it maps them all."""
    path = tmp_path_factory.mktemp("large") / "model.gguf"
    making.write_quantised(path, making.Shape(8, 1024, 4096, 8, 8, 60_000), "Q8_0", prefix / "bin/llama-quantize")
    return path


def loading(bundle):
    return os.environ | {"GGML_BACKEND_PATH": str(bundle.path / "libggml-tmac.so")}


# ---- The same results ----


@pytest.mark.parametrize(
    "mix",
    ["Q4_K_M", "Q2_K", "Q8_0", "TQ2_0"]
    + [pytest.param(mix, marks=pytest.mark.slow) for mix in ("Q4_1", "Q5_0", "Q5_K_M", "IQ4_XS", "TQ1_0", "Q1_0")],
)
def test_logits(llama, model, mix):
    path = model(mix)
    assert llama.compare(path, "mmap", threads=1)[1].said[0].startswith(ALL)
    assert llama.compare(path)[1].said[0].startswith(ALL)


def write_grids(making, path, shape, type_of):
    """llama-quantize makes these only with an importance matrix, but any bytes after a block's scale are valid."""
    writer, random = shape.writer(path), np.random.default_rng(0)
    for tensor, size in shape.tensors().items():
        if len(size) == 1:
            writer.add_tensor(tensor, np.ones(size, np.float32))
            continue
        kind = gguf.GGMLQuantizationType[type_of(tensor)]
        blocks = random.integers(0, 256, (size[0] * size[1] // 256, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        scales = blocks[:, :2].view(np.float16)
        scales[:] = 1
        scales[:] = 0.02 / gguf.dequantize(blocks[:4096], kind).std()
        writer.add_tensor(tensor, blocks.reshape(size[0], -1), raw_dtype=kind)
    making.finish(writer)
    return path


@pytest.mark.parametrize("name", ["IQ2_XS", pytest.param("IQ1_S", marks=pytest.mark.slow)])
@pytest.mark.parametrize("memory", [None, 1.1])
def test_logits_of_a_grid(llama, making, tmp_path, name, memory):
    path = write_grids(making, tmp_path / "model.gguf", making.Shape(2, 256, 512, 4, 2, tokens=303), lambda _: name)
    (said,) = llama.compare(path, "mmap", environment=running.environment(memory=memory))[1].said
    assert said.startswith(ALL) and ("spend" in said) == (memory is None)


def test_128_experts_on_16_threads(llama, monkeypatch):
    """Products alone, since in a whole model the least rounding can send a token to another expert."""
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    stock = llama("experts", 2).values.reshape(-1, 200)
    for threads in (1, 16):
        ours = llama("experts", threads, environment=running.environment()).values.reshape(-1, 200)
        errors = np.square(ours - stock).sum(1) / np.square(stock).sum(1)
        assert len(errors) == 2 * 8 * (1 + 9 + 512)
        assert 0 < errors.max() < 1e-3


def test_experts(llama, model):
    _, ours = llama.compare(model("Q4_0", "--pure", experts=4), "mmap")
    assert re.fullmatch(r"tmac: 99\.\d% .* Left to llama.cpp: 0\.\d% in F32 \(no kernels\)", ours.said[0])


def test_lora(llama, making, small, tmp_path):
    writer, random = gguf.GGUFWriter(tmp_path / "lora.gguf", "llama"), np.random.default_rng(0)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    for part, shape in (("a", (4, 256)), ("b", (512, 4))):
        writer.add_tensor(f"blk.0.ffn_up.weight.lora_{part}", 0.1 * random.standard_normal(shape, np.float32))
    making.finish(writer)
    adapted, _ = llama.compare(small, "mmap", f"lora={tmp_path}/lora.gguf")
    assert nmse(adapted.values, llama("logits", small, 2).values.astype(float)) > 0.02


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_stacks_views_rows_edits_and_a_tensor_that_cannot_be_packed(llama, threads):
    stock, ours = (llama("products", threads, environment=each).values for each in (None, running.environment()))
    np.testing.assert_allclose(ours, stock, atol=0.05 * np.sqrt(256))
    first = 96 * 6 * 70  # the first product is also the last
    assert not np.array_equal(ours[:first], stock[:first])
    np.testing.assert_array_equal(ours[-first:], ours[:first])


@pytest.mark.parametrize("tied", [True, False])
def test_a_saved_model_has_the_bytes_that_were_loaded(llama, model, tmp_path, tied):
    path = model("Q4_K_M", tied=tied)
    ours = llama("logits", path, 1, "mmap", f"save={tmp_path}/saved.gguf", environment=running.environment())
    assert ours.said[0].startswith(ALL)
    loaded, saved = (
        {t.name: t.data.tobytes() for t in gguf.GGUFReader(p).tensors} for p in (path, tmp_path / "saved.gguf")
    )
    assert saved == loaded


# ---- True formats ----


@pytest.mark.parametrize(("format", "experts"), [("w2g128z", 0), ("w4g128z", 4)])
def test_a_converted_model_runs_reads_back_and_is_mapped_in_its_true_format(llama, making, tmp_path, format, experts):
    path = tmp_path / "model.gguf"
    making.write_converted(path, making.Shape(1, 256, 256, 4, 4, tokens=303, experts=experts), format)
    ours = llama.compare(path, "mmap", f"save={tmp_path}/saved.gguf")[1]
    loaded, saved = (
        {t.name: t.data.tobytes() for t in gguf.GGUFReader(p).tensors} for p in (path, tmp_path / "saved.gguf")
    )
    assert saved == loaded
    bundle = tmac.export(path, tmp_path / "bundle", weights=True, ggml=True)
    assert {str(layer.format) for layer in tmac.read_model(path).in_true_formats().layers.values()} == {format}
    mapped = llama("logits", path, 2, "mmap", environment=loading(bundle))
    served, share = re.findall(r"([\d.]+)%", mapped.said[0])[:2]
    assert served == share != "0.0"  # so the plug-in found the format in which `export` packed them
    np.testing.assert_array_equal(mapped.values, ours.values)


def test_a_converted_model_takes_the_memory_of_its_true_format(llama, making, small, tmp_path):
    path = tmp_path / "model.gguf"
    making.write_converted(path, making.Shape(6, 1024, 4096, 8, 1, tokens=303), "w2g128z")  # 50 MB, and truly 24
    least, ours = (llama("logits", each, 2, "mmap", environment=running.environment()) for each in (small, path))
    assert ours.bytes("RssAnon") < least.bytes("RssAnon") + 0.8 * path.stat().st_size


# ---- What it says ----


@pytest.mark.parametrize("options", [(), ("fit",)])
def test_the_share_is_true_and_names_what_is_left(llama, model, options):
    path = model(
        "Q4_0", "--token-embedding-type", "q4_0", "--tensor-type", "ffn_up=bf16", "--tensor-type", "attn_q=f16"
    )
    sizes = {}
    for tensor in gguf.GGUFReader(path).tensors:
        sizes[tensor.tensor_type.name] = sizes.get(tensor.tensor_type.name, 0) + tensor.n_bytes * (
            len(tensor.shape) > 1
        )
    share = {name: f"{size / sum(sizes.values()):.1%}" for name, size in sizes.items()}
    (said,) = llama.compare(path, "mmap", *options)[1].said
    assert said.startswith(f"tmac: {share['Q4_0']} of")
    assert said.endswith(f"{share['F16']} in F16 (no kernels), {share['BF16']} in BF16 (no kernels)")


@pytest.mark.parametrize(
    ("mix", "option", "reason"), [("F16", "mmap", "100.0% in F16 (no kernels)"), ("Q4_0", "no-repack", "--no-repack")]
)
def test_it_says_why_it_took_nothing(llama, model, mix, option, reason):
    path = model(mix)
    arguments = "logits", path, 2, option, "no-flash"  # so that attention is stock's too
    ours = llama(*arguments, environment=running.environment())
    assert [reason in line for line in ours.said] == [True]
    np.testing.assert_array_equal(ours.values, llama(*arguments).values)


def test_each_of_two_threads_loads_is_its_own(llama, model, small):
    mixed = model("Q8_0", "--tensor-type", "ffn_up=f16", tied=False)
    (first,), (second,) = (llama("logits", path, 1, environment=running.environment()).said for path in (small, mixed))
    assert first != second
    assert sorted(llama("loads", small, mixed, environment=running.environment()).said) == sorted([first, second] * 50)


def test_a_model_that_was_never_used_is_not_counted_with_the_next(llama, model, small):
    (said,) = llama("logits", small, 1, f"after={model('F16', tied=False)}", environment=running.environment()).said
    assert said.startswith(ALL)


def test_the_share_of_tensors_with_no_names(llama):
    """A row is 144 bytes in Q4_0 and 512 in F16: 800 * 144 is three times 75 * 512."""
    (said,) = llama("nameless", environment=running.environment()).said
    assert re.fullmatch(r"tmac: 75\.0% .* Left to llama.cpp: 25\.0% in F16 \(no kernels\)", said)


def test_it_says_that_a_projector_is_left(llama, small):
    first, second = llama("projector", small, environment=running.environment()).said
    assert first.startswith(ALL)
    assert second == "tmac: also left to llama.cpp: the projector's 2.1 MB (not offered)"


def test_it_says_nothing_where_no_model_is_loaded(prefix):
    stock, ours = (attempt(*way, prefix / "bin/llama-server", "--version") for way in (["env"], [*TMAC, "run"]))
    assert (ours.returncode, ours.stdout, ours.stderr) == (0, stock.stdout, stock.stderr)


def test_a_gpu_keeps_what_it_runs_prompts_with(llama, prefix, small, monkeypatch):
    """On Mesa's Vulkan driver for the CPU, which ggml takes for a GPU only when it is named."""
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    if not (prefix / "lib/libggml-vulkan.so").exists():
        pytest.skip("this llama.cpp has no Vulkan backend")
    if "Vulkan0" not in attempt(prefix / "bin/llama-bench", "--list-devices").stdout and not os.environ.get("CI"):
        pytest.skip("Vulkan has no driver")
    (said,) = llama("logits", small, 1, "mmap", environment=running.environment()).said
    assert re.match("tmac: not used: .*Vulkan0.*--no-host", said)
    assert llama.compare(small, "mmap", "no-host")[1].said[0].startswith("tmac: 100.0% of the bytes of the CPU's")


# ---- Memory ----


@pytest.mark.parametrize("options", [(), ("mmap",)])
def test_the_weights_are_held_once(llama, small, large, options):
    stock, ours = llama.compare(large, *options)
    assert ours.said[0].startswith(ALL)
    least = llama("logits", small, 2, *options, environment=running.environment())
    assert ours.bytes("RssFile") < least.bytes("RssFile") + 5 * MB
    assert ours.bytes("RssAnon") < least.bytes("RssAnon") + large.stat().st_size + 30 * MB
    staged = 0 if options else 66 * MB  # without mmap, llama.cpp reads each tensor into a buffer first
    assert ours.bytes("VmHWM") < stock.bytes("VmHWM") + 10 * MB + staged


@pytest.mark.parametrize("limit", ["room=640", "addresses=1030"])
def test_only_what_fits_is_packed(llama, large, limit, monkeypatch):
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")  # each takes 64 MB of addresses
    _, ours = llama.compare(large, "mmap", limit, threads=1)
    assert re.fullmatch(r"tmac: [1-6]\d\.\d% .* in Q8_0 \(too little free memory\)", ours.said[0])


def test_free_memory_goes_first_to_what_gains_most_and_leaves_room_for_the_context(llama, making, tmp_path):
    def type_of(tensor):
        return "IQ1_S" if "attn" in tensor else "IQ2_XS"

    shape, types = making.Shape(4, 1024, 4096, 8, 8, tokens=303), ("IQ1_S", "IQ2_XS")
    path, added = write_grids(making, tmp_path / "model.gguf", shape, type_of), dict.fromkeys(types, 0)
    sizes = {each.type: each.wide_size - each.size for each in widenings(types, find_target("host"))}
    for tensor in gguf.GGUFReader(path).tensors:
        if tensor.tensor_type.name in types:
            added[tensor.tensor_type.name] += tensor.n_bytes * sizes[tensor.tensor_type.name] / MB

    def spent(tokens, room=4000):
        """A token's keys and values take 16 KB."""
        environment = running.environment() | {"TMAC_RUN_CONTEXT": str(tokens)}
        (said,) = llama.compare(path, "mmap", f"room={room}", environment=environment)[1].said
        assert said.startswith(ALL)
        return sum(map(float, re.findall(r"spend (\S+) MB", said)))

    assert spent(4096) == pytest.approx(sum(added.values()), abs=0.1)
    assert spent(250_000) == spent("", room=800) == 0  # with no word on the context, 512 MB of one may have fitted
    least, most = 200_000, 250_000
    while not 0 < (some := spent(tokens := (least + most) // 2)) < added["IQ1_S"] + added["IQ2_XS"] - 1:
        least, most = (tokens, most) if some else (least, tokens)
        assert most - least > 1


def test_a_model_larger_than_free_memory_runs_from_its_file(llama, large):
    stock, ours = (
        llama("logits", large, 1, "mmap", "room=180", environment=each) for each in (None, running.environment())
    )
    assert ours.said[0].endswith("100.0% in Q8_0 (too little free memory)")
    assert nmse(ours.values, stock.values.astype(float)) < 2e-3


@pytest.mark.parametrize("options", [(), ("mmap",)])
def test_mlock_locks_the_packed_weights_and_not_the_file(llama, large, options):
    if llama("logits", large, 2, "mlock", *options).bytes("VmLck") < 100 * MB:
        pytest.skip("this process may not lock memory")
    stock, ours = llama.compare(large, "mlock", *options)
    assert abs(ours.bytes("VmLck") - large.stat().st_size) < 10 * MB
    assert ours.bytes("VmRSS") < stock.bytes("VmRSS") + 10 * MB


# ---- A bundle's plug-in ----


def test_what_a_bundle_lacks_stays_on_stock_kernels(llama, model, prefix, tmp_path):
    bundle = tmac.export("Q4_K:64x256", tmp_path, ggml=prefix / "bin/llama-bench")
    _, ours = llama.compare(model("Q4_K_M"), environment=loading(bundle))
    assert re.fullmatch(r"tmac: 7\d\.\d% .* in Q6_K \(no kernels\)", ours.said[0])


def test_exported_weights_are_mapped_only_where_they_are_the_models(llama, model, prefix, tmp_path):
    path = model("Q4_0", "--pure", experts=4)
    bundle = tmac.export(path, tmp_path / "a bundle", name="mine", weights=True, ggml=prefix)
    environment, packing = running.environment(bundle), running.environment()

    def mapped_share():
        ours = llama("logits", path, 2, "mmap", environment=environment)
        np.testing.assert_array_equal(ours.values, llama("logits", path, 2, "mmap", environment=packing).values)
        return float(re.search(r"mine: .* ([\d.]+)% are mapped", ours.errors)[1])

    whole = mapped_share()
    assert whole > 99
    tuned = next(tensor for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == "blk.1.attn_q.weight")
    tuned.data[100, 2:18] ^= 0x55
    fewer = mapped_share()
    assert fewer < whole
    damaged = np.memmap(bundle.path / "weights.safetensors", np.uint8)
    damaged[len(damaged) // 2] ^= 1
    assert mapped_share() < fewer


def test_a_stack_of_experts_is_found_and_checked_as_one_tensor(llama, model, tmp_path):
    """So the cost of finding weights doesn't grow with the experts, and no checksum stands for a matrix's name."""
    path = model("Q4_0", "--pure", experts=8)
    bundle = tmac.export(path, tmp_path, weights=True, ggml=True)
    tensors = {t.name: t for t in gguf.GGUFReader(path, "r+").tensors if t.tensor_type.name == "Q4_0"}
    assert len(list(stored_tensors(tmac.read_model(path), tmp_path / "weights.safetensors"))) == len(tensors)
    stack = tensors["blk.1.ffn_up_exps.weight"]
    stack.data[[2, 5]] = stack.data[[5, 2]]
    ours = llama("logits", path, 1, "mmap", environment=loading(bundle))
    np.testing.assert_array_equal(ours.values, llama("logits", path, 1, environment=running.environment()).values)
    served, mapped = map(float, re.findall(r"([\d.]+)%", ours.said[0])[:2])
    assert 1 - mapped / served == pytest.approx(stack.n_bytes / sum(t.n_bytes for t in tensors.values()), abs=0.002)


def test_a_type_whose_trial_product_differs_is_left_alone(llama, small, tmp_path, monkeypatch):
    """As with a fork that has other blocks under the same name: here, our Q4_0 gets another zero point."""
    from tmac_codegen.library import linking

    table = linking.gguf_table

    def shifted(prefix):
        changed, count = re.subn(rb'("w4g32",.*?zero = )8', rb"\g<1>7", table(prefix), count=1)
        assert count == 1
        return changed

    monkeypatch.setattr(linking, "gguf_table", shifted)
    bundle = tmac.export("Q4_0:64x256", tmp_path, ggml=True)
    ours, stock = llama("logits", small, 1, "mmap", environment=loading(bundle)), llama("logits", small, 1, "mmap")
    assert ours.said[0].endswith("100.0% in Q4_0 (a trial product differed)")
    assert nmse(ours.values, stock.values.astype(float)) < 2e-3


# ---- Races with stock ----


# Each call for one token first waits for a twentieth of a second.
DAWDLING = b"""
static void dawdle(int64_t tokens) {
  for (const int64_t end = ggml.time_us() + 50000; tokens == 1 && ggml.time_us() < end;) continue;
}
static int late_start(const slow_product *p, int64_t count, const float *x, int64_t stride, void *room, size_t size) {
  return dawdle(p->batch), slow_group_start(p, count, x, stride, room, size);
}
static int late_attend(const slow_attention *a, const slow_heads *h, int threads, void *room, size_t n, slow_pool *p) {
  return dawdle(h->tokens), slow_attend(a, h, threads, room, n, p);
}
#pragma clang diagnostic ignored "-Winitializer-overrides"
static const kernels LINKED = {KERNEL_CALLS(X) .slow_group_start = late_start, .slow_attend = late_attend};
"""


@pytest.fixture(scope="module")
def slow(small, tmp_path_factory):
    """Kernels that are slow on purpose. The bundle's own name keeps its code apart in the cache."""
    folder, source = tmp_path_factory.mktemp("slow"), building.with_prefix
    table = b"static const kernels LINKED = {KERNEL_CALLS(X)};"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(building, "with_prefix", lambda *file: source(*file).replace(table, DAWDLING))
        tmac.export(small, folder, name="slow", ggml=True)
    return lambda home: (
        os.environ
        | {
            "GGML_BACKEND_PATH": str(folder / "libggml-slow.so"),
            "TMAC_TAKE_ALL": "",
            "TMAC_HOME": str(home),
        }
    )


@pytest.mark.parametrize(("shape", "options"), [({"tied": False}, ["mmap"]), ({"tied": False, "experts": 4}, [])])
def test_slow_kernels_leave_everything_as_stock_has_it(llama, model, slow, tmp_path, shape, options):
    """Bit for bit, so the weights reached the buffer that stock would have repacked them in."""
    arguments = "logits", model("Q4_0", "--pure", **shape), 2, *options
    ours = llama(*arguments, environment=slow(tmp_path))
    assert re.search(r"slow: 0\.0% .* in Q4_0 \(it was faster for one token\)", ours.errors)
    assert re.search(r"slow: attention over 64/64:F16/F16 is left to llama.cpp \(it was faster for", ours.errors)
    np.testing.assert_array_equal(ours.values, llama(*arguments).values)


def test_a_verdict_is_kept_for_its_cpu_ggml_and_format_version(llama, model, slow, tmp_path):
    small = model("Q4_0", "--pure", tokens=320)  # stock repacks every matrix or none, so there is one race

    def run_it(environment=None):
        ours = llama("logits", small, 1, "mmap", "no-flash", environment=environment or slow(tmp_path))
        return ours.values, re.search(r"slow: (.*)", ours.errors)[1]

    stock = llama("logits", small, 1, "mmap", "no-flash").values
    assert nmse(run_it()[0], stock.astype(float)) < 2e-3  # this once, the tied embedding isn't repacked
    for _ in range(9):  # on a busy CPU, a race may end too unsure to be kept
        if not list(tmp_path.glob("cache/*/verdicts/*")):
            run_it()
    np.testing.assert_array_equal(run_it()[0], stock)
    (path,) = tmp_path.glob("cache/bundle-*/verdicts/*.txt")
    text = path.read_text()
    assert re.fullmatch(r"verdict: 1\ncpu: .+\nggml: .+\nrace: our Q4_0, .+\n.+: one token(, a prompt)?\n", text)
    heading = text.rpartition(": ")[0]
    won = f"{heading}: nothing\n"
    path.write_text(won)
    assert run_it()[1].startswith("100.0%")
    path.write_text(f"{heading}: a prompt\n")
    assert run_it()[1].endswith("100.0% in Q4_0 (it was faster for a prompt)")
    assert run_it(slow(tmp_path) | {"TMAC_TAKE_ALL": "1"})[1].startswith("100.0%")
    for other in (
        won.replace(": 1", ": 2", 1),
        won.replace("cpu: ", "cpu: a"),
        won.replace("ggml: ", "ggml: a"),
        won[:-3],
    ):
        path.write_text(other)
        assert run_it()[1].startswith("0.0%")
    assert run_it(slow(path))[1].startswith("0.0%")  # where nothing can be written


def test_kernels_that_win_their_races_are_used(llama, model, tmp_path):
    """They lead by about twice on every CPU that has been timed, and would have to trail by a tenth."""
    path = model("Q3_K_S", "--pure")
    environment = loading(tmac.export(path, tmp_path, ggml=True)) | {"TMAC_TAKE_ALL": "", "TMAC_HOME": str(tmp_path)}
    ours = llama.compare(path, "mmap", environment=environment)[1]
    assert ours.said[0].startswith(ALL)
    assert "runs on our" in ours.said_of_attention[0]


# As llama-cpp-python does, it keeps llama.cpp's names to itself. The parameters are a struct of some size.
LOADING_IN_PYTHON = """
import ctypes, sys
prefix, model, *others = sys.argv[1:]
others = [ctypes.CDLL(path) for path in others]
llama = ctypes.CDLL(prefix + "/lib/libllama.so")
llama.ggml_backend_load_all_from_path(prefix.encode() + b"/bin")
class Parameters(ctypes.Structure):
    _fields_ = [("words", ctypes.c_void_p * 32)]
llama.llama_model_default_params.restype = Parameters
llama.llama_model_load_from_file(model.encode(), llama.llama_model_default_params())
"""


def test_a_program_that_keeps_llama_cpp_to_itself(prefix, small):
    done = attempt(*TMAC, "run", sys.executable, "-c", LOADING_IN_PYTHON, prefix, small)
    assert done.returncode == 0
    assert ALL in done.stderr


def test_as_a_backend_it_joins_the_cpu_backend_that_is_in_use(prefix, small, tmp_path):
    """A build with a backend for each kind of CPU opens them all, and some systems never unload a library."""
    source = "void *ggml_backend_cpu_reg(void) { static int unused; return &unused; }"
    run("gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "variant.so", input=source)
    environment = loading(tmac.export("Q4_0:64x256", tmp_path / "out", ggml=True))
    done = attempt(sys.executable, "-c", LOADING_IN_PYTHON, prefix, small, tmp_path / "variant.so", env=environment)
    assert ALL in done.stderr


# ---- The commands ----


def test_run_builds_once_and_rebuilds_what_is_damaged(prefix, model):
    path = model("Q4_0", "--pure", experts=2, tied=False)
    program = prefix / "bin/llama-bench", "-m", path, *shlex.split("-p 8 -n 2 -r 1 -t 1 -o json")

    def builds():
        done = attempt(*TMAC, "run", "--memory=1.05", "sh", "-c", '"$@"; exit 7', "sh", *program)
        assert (done.returncode, len(json.loads(done.stdout))) == (7, 2)
        assert "tmac: 99." in done.stderr
        assert "not used" not in done.stderr
        return "tmac: building" in done.stderr

    # With a limit of its own, it has a folder that no test beside it is using.
    folder = Path(running.environment(memory=1.05)["TMAC_RUN_FOLDER"])
    shutil.rmtree(folder)
    assert [builds(), builds()] == [True, False]
    (library,) = folder.glob("[0-9a-f]*.so")
    library.write_bytes(library.read_bytes()[:9000])
    assert builds()


def test_a_model_that_the_command_names_is_built_for_once(llama, making, tmp_path):
    """With its true format and its attention, of which the plug-in learns only after it has asked for its types."""
    path = tmp_path / "model.gguf"
    making.write_converted(path, making.Shape(1, 256, 256, 4, 4, tokens=303), "w2g128z")
    shutil.rmtree(running.environment(memory=1.08)["TMAC_RUN_FOLDER"])
    command = *TMAC, "run", "--memory=1.08", *llama.command, "logits", "model.gguf", "2", "mmap", "missing.gguf"
    done = subprocess.run(command, capture_output=True, cwd=tmp_path)
    assert (done.stderr.count(b"tmac: building"), done.stderr.count(b"runs on our")) == (1, 1)
    piecemeal = llama("logits", path, 2, "mmap", environment=running.environment())
    np.testing.assert_array_equal(np.frombuffer(done.stdout, np.float32), piecemeal.values)


def test_the_builder_has_none_of_the_programs_variables(llama, small, tmp_path):
    (tmp_path / "gguf.py").write_text("raise SystemExit('the wrong module')")
    (tmp_path / "a home").symlink_to(os.environ["TMAC_HOME"])
    own = f"PYTHONPATH={tmp_path}", "PYTHONHOME=/nowhere", "LD_LIBRARY_PATH=/nowhere", "TMAC_HOME=/nowhere"
    command = *TMAC, "run", "--memory=1.06", "env", "-C", "/", *own, *llama.command, "loads", small, small
    done = attempt(*command, cwd=tmp_path, env=os.environ | {"TMAC_HOME": "a home", "XDG_CACHE_HOME": str(tmp_path)})
    assert (done.returncode, done.stderr.count("tmac: building"), done.stderr.count(ALL)) == (0, 1, 100)


@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_the_builder_ends_with_the_program(llama, small, stop):
    environment = running.environment(memory=1.07)
    with subprocess.Popen([*llama.command, "loads", small, small], env=environment, stderr=subprocess.PIPE) as program:
        assert any(line.startswith(b"tmac: building") for line in program.stderr)
        assert len(psutil.Process(program.pid).children()) == 1
        getattr(program, stop)()
        program.stderr.read()  # which ends when the builder does
    assert [path.name for path in Path(environment["TMAC_RUN_FOLDER"]).iterdir()] == ["libggml-tmac.so"]


def test_a_failed_build_leaves_the_model_running(llama, model):
    path, environment = model("Q5_1", "--pure"), running.environment() | {"TMAC_RUN_PYTHON": "/nowhere/python"}
    ours = llama("logits", path, 1, "mmap", environment=environment)
    assert [line[:17] for line in ours.said] == ["tmac: can't start", "tmac: 0.0% of the"]
    assert nmse(ours.values, llama("logits", path, 1, "mmap").values.astype(float)) < 2e-3


@pytest.mark.parametrize(("keys", "values"), [("F16", "F16"), ("Q8_0", "Q8_0"), ("BF16", "Q4_0")])
@pytest.mark.parametrize("threads", [1, 3])
def test_attention_gives_stock_logits_on_weights_that_we_leave(llama, model, keys, values, threads):
    types = {"keys": keys, "values": values}
    options = [f"{name}={gguf.GGMLQuantizationType[kind].value}" for name, kind in types.items()]
    stock, ours = llama.compare(model("F32"), *options, threads=threads)
    assert nmse(ours.values, stock.values.astype(float)) < (1e-5 if keys == "F16" else 1e-3)
    assert ours.said_of_attention == [f"64/64:{keys}/{values} runs on our {find_target('host').name} kernels"]


def test_a_cache_that_we_cannot_read_stays_with_stock(llama, model):
    arguments = "logits", model("F32"), 2, f"keys={gguf.GGMLQuantizationType.Q5_1.value}"
    ours = llama(*arguments, environment=running.environment())
    np.testing.assert_array_equal(ours.values, llama(*arguments).values)
    assert ours.said_of_attention == ["64/64:Q5_1/F16 is left to llama.cpp (no kernels)"]


def test_a_bundle_has_attention_for_each_type_of_cache(llama, small, tmp_path):
    environment = loading(tmac.export(small, tmp_path, ggml=True))
    for kind in map(gguf.GGMLQuantizationType.__getitem__, ("F16", "Q8_0")):
        _, ours = llama.compare(small, f"keys={kind.value}", f"values={kind.value}", environment=environment)
        assert ours.said_of_attention[0].startswith(f"64/64:{kind.name}/{kind.name} runs on our")


def test_attention_that_differs_from_stock_is_not_used(llama, small, tmp_path, monkeypatch, unverified):
    monkeypatch.setattr("tmac_codegen.definitions.attention.softmax.tanh", lambda x: x)
    _, ours = llama.compare(small, environment=loading(tmac.export(small, tmp_path, ggml=True)))
    assert ours.said_of_attention == ["64/64:F16/F16 is left to llama.cpp (a trial differed)"]


def test_compare(prefix, small):
    command = *TMAC, "compare", small, "--llama-cpp", prefix, "--rounds=1", "--prompt=8", "--tokens=2", "--threads=1"
    command += "--context=300", "--cache=q8_0"
    result = json.loads(run(*command, "--json"))
    stock, ours = result["columns"]["stock"], result["columns"]["tmac"]
    assert stock.pop("kl_divergence") is None
    assert 0 < ours.pop("kl_divergence") < 1e-3
    long = [column.pop("contexts")["300"] for column in (stock, ours)]
    assert min(*long[0].values(), *long[1].values()) > 0
    assert result["notes"][1].startswith("tmac: attention over 64/64:Q8_0/Q8_0 runs on our")
    assert [column.pop("joules_per_token") is None for column in (stock, ours)] == [not result["energy_source"]] * 2
    assert min(*stock.values(), *ours.values()) > 0
    assert result["notes"][0].startswith(ALL)
    assert re.search(r"^Decoding, tokens a second +[\d.]+ +[\d.]+ +[\d.]+x$", run(*command), re.MULTILINE)


@pytest.mark.parametrize("cpu", ["cortex-a53", "max,sve=off"])
def test_arm(model, tmp_path, cpu):
    emulator = "qemu-aarch64", "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu"
    arm = Llama(tmp_path, path_from("LLAMA_CPP_ARM").absolute(), "aarch64-linux-gnu-g++", emulator)
    for path in map(model, ("Q2_K", "Q4_K_M")):
        bundle = tmac.export(path, tmp_path / "out", "snapdragon-8-gen-3", ggml=True)
        assert arm.compare(path, "mmap", environment=loading(bundle))[1].said[0].startswith(ALL)


# Each reading is a millisecond after the last, so every race is a tie that is soon sure.
STEADY_CLOCK = """
#include <time.h>
int clock_gettime(clockid_t kind, struct timespec *now) {
  static long ticks;
  ticks++, now->tv_sec = ticks / 1000, now->tv_nsec = ticks % 1000 * 1000000;
  return 0;
}
"""


def test_sme_is_used_only_once_it_has_won_its_race(model, tmp_path):
    prefix, target = path_from("LLAMA_CPP_ARM").absolute(), find_target("snapdragon-8-elite-gen-5")
    require_to_run(target)
    run("aarch64-linux-gnu-gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "clock.so", input=STEADY_CLOCK)
    emulator = "qemu-aarch64", "-cpu", sme_cpu(512), "-L", "/usr/aarch64-linux-gnu", "-d", "in_asm"
    emulator += "-D", tmp_path / "code", "-E", f"LD_PRELOAD={tmp_path / 'clock.so'}"
    arm, path = Llama(tmp_path, prefix, "aarch64-linux-gnu-g++", emulator), model("Q4_0", "--pure", tokens=320)
    environment = loading(tmac.export(path, tmp_path / "out", target, ggml=True))
    environment |= {"TMAC_TAKE_ALL": "", "TMAC_HOME": str(tmp_path)}

    def run_it():
        result = arm("logits", path, 2, "mmap", "no-flash", environment=environment)
        assert result.said[-1].startswith(ALL)
        return result, bool(re.search(rb"smstart|d503477f|7f4703d5", (tmp_path / "code").read_bytes()))

    first, raced = run_it()
    assert raced and 0 < nmse(first.values, arm("logits", path, 2, "mmap", "no-flash").values.astype(float)) < 2e-3
    assert not run_it()[1]
    (verdict,) = (each for each in tmp_path.glob("cache/*/verdicts/*.txt") if "matrix unit" in each.read_text())
    verdict.write_text(verdict.read_text().replace("nothing", "a prompt"))
    won, streamed = run_it()
    assert streamed and "on the matrix unit" in won.said[0]
    np.testing.assert_array_equal(won.values, first.values)


# ---- Other systems ----


def test_an_android_app(llama, prefix, small, tmp_path):
    """With glibc standing in for Android's libc, and a log that is a file. test_systems.py checks what it imports."""
    source = """
        #include <errno.h>
        #include <stdio.h>
        int *__errno(void) { return &errno; }
        int __android_log_write(int priority, const char *tag, const char *text) { return printf("%s| %s", tag, text); }
    """
    run("gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "liblog.so", input=source)
    for name in ("libc.so", "libdl.so"):
        (tmp_path / name).symlink_to(run("gcc", "-print-file-name=libc.so.6").strip())
    bundle = tmac.export("Q4_0:64x256", tmp_path / "out", "avx2", system="android", ggml=True)
    places = f"-Dtmac_DIR={bundle.path}", f"-DCMAKE_PREFIX_PATH={prefix}", "-DWITH_LLAMA_CPP=ON"
    run("cmake", "-S", HERE.parent / "examples/android", "-B", tmp_path / "build", *places)
    run("cmake", "--build", tmp_path / "build", "--target", "next_token")
    code = """if True:
        import ctypes, os, sys
        app, folder, model = map(os.fsencode, sys.argv[1:])
        app, tokens = ctypes.CDLL(app), (ctypes.c_int32 * 77)(*(i * 37 % 200 for i in range(77)))
        assert app.start_llama_cpp(folder)
        print("token", app.next_token(model, tokens, 77))
    """
    arguments = tmp_path / "build/libnext_token.so", prefix / "bin", small
    found = os.environ | {"LD_LIBRARY_PATH": f"{tmp_path}:{bundle.path}"}
    printed = run(sys.executable, "-c", code, *arguments, env=found)
    assert f"tmac| {ALL}" in printed
    stock = llama("logits", small, 2).values[:303]
    assert stock[int(re.search(r"token (\d+)", printed)[1])] > stock.max() - 0.1 * stock.std()


@pytest.fixture(scope="module", params=["MinGW", "MSVC"])
def windows(request, tmp_path_factory):
    """A cross build under Wine. MinGW's DLLs export everything, so for MSVC's, the private names are spoilt."""
    prefix, scratch = path_from("LLAMA_CPP_WINDOWS").absolute(), tmp_path_factory.mktemp("windows")
    compiler = "x86_64-w64-mingw32-g++-posix"
    runtime = ("libstdc++-6.dll", "libgcc_s_seh-1.dll", "libwinpthread-1.dll")
    for path in [*prefix.glob("bin/*.dll"), *(run(compiler, f"-print-file-name={each}").strip() for each in runtime)]:
        shutil.copy(path, scratch)
    for name in (b"ggml_barrier", b"get_extra_buffer_typesv") if request.param == "MSVC" else ():
        data = (scratch / "ggml-cpu.dll").read_bytes()
        assert name + b"\0" in data
        (scratch / "ggml-cpu.dll").write_bytes(data.replace(name + b"\0", name[:-1] + b"_\0"))
    program = Llama(scratch, prefix, compiler, ["wine"], "llama.exe")
    yield lambda *arguments, **more: program(*arguments, environment=wine_environment() | more)
    attempt("wineserver", "--kill", env=wine_environment())  # this prefix's alone


def test_windows(windows, model, tmp_path):
    path = model("Q4_K_M")
    stock = windows("logits", path, 2, "mmap").values.astype(float)
    bundle = tmac.export(path, tmp_path / "a bundle", "avx2", system="windows", weights=True, ggml=True)
    plugin = {"GGML_BACKEND_PATH": f"Z:{bundle.path}/ggml-tmac.dll".replace("/", "\\")}
    mapped = windows("logits", path, 2, "mmap", **plugin)
    assert 0 < nmse(mapped.values, stock) < 2e-3
    assert mapped.said == [f"{ALL} avx2 kernels, and 100.0% are mapped from the bundle"]
    (bundle.path / "weights.safetensors").unlink()
    for options in ((3, "mmap"), (1,)):
        packed = windows("logits", path, *options, **plugin)
        assert packed.said == [f"{ALL} avx2 kernels"]
        assert nmse(packed.values, stock) < 2e-3


def test_windows_operations_and_an_embedding_that_stays_in_its_file(windows, model, tmp_path):
    bundle = tmac.export("Q4_0:64x256", tmp_path, "avx2", system="windows", ggml=True)
    plugin = {"GGML_BACKEND_PATH": f"Z:{bundle.path}/ggml-tmac.dll".replace("/", "\\")}
    stock, ours = (windows("products", 3, **each).values for each in ({}, plugin))
    np.testing.assert_allclose(ours, stock, atol=0.05 * np.sqrt(256))
    assert not np.array_equal(ours[:999], stock[:999])
    path = model("Q4_0", "--pure", tied=False)
    stock, ours = (windows("logits", path, 2, "mmap", **each).values for each in ({}, plugin))
    assert 0 < nmse(ours, stock.astype(float)) < 2e-3


def test_the_plug_in_needs_only_what_msvc_exports(prefix):
    calls = re.findall(r"^  X\([^,]+, (\w+),", (Path(running.__file__).parent / "c/ggml.h").read_text(), re.MULTILINE)
    headers = "".join(path.read_text() for path in prefix.glob("include/ggml*.h"))
    assert len(calls) > 40
    assert [name for name in calls if not re.search(rf"_API [^;(]*\bggml_{name} *\(", headers)] == []
