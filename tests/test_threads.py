"""Groups of layers, and how threads share them."""

from pathlib import Path

import numpy as np
import pytest
from kernel_cases import gaussian
from tools import run

import tmac_codegen as tmac
from tmac_codegen.exporting.jit import library_for
from tmac_codegen.library.sources import c_sources
from tmac_codegen.planning.registry import lineup
from tmac_codegen.runtime import Library, cpu
from tmac_codegen.targets import TARGETS
from tmac_codegen.workloads import Workload
from tmac_codegen.workloads.reference import nmse

TESTS = Path(__file__).parent
INPUTS = 256


def quantized(outputs, seed=0, inputs=INPUTS):
    return tmac.quantize(np.random.default_rng(seed).standard_normal((outputs, inputs)), "w2g128z", search=False)


@pytest.fixture(scope="module")
def library():
    return library_for(Workload(tmac.Format.parse("w2g128z"), 256, INPUTS))


@pytest.fixture(scope="module")
def experts(library):
    weights = [quantized(333, seed) for seed in range(24)]
    biases = gaussian(len(weights), 333)
    return tmac.Group(map(library.pack, weights, biases)), np.stack([each.dequantize() for each in weights]), biases


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 37)])
def test_a_group_gives_each_layers_answer(library, shape, threads):
    layers = [library.pack(quantized(outputs, outputs)) for outputs in (2048, 100, 512)]
    layers.insert(1, tmac.linear(quantized(1000, inputs=INPUTS)))  # from another library
    x = gaussian(*shape, INPUTS)
    for y, layer in zip(tmac.Group(layers)(x, threads), layers, strict=True):
        np.testing.assert_allclose(y, layer(x, 1), atol=1e-3, strict=True)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("own_inputs", [False, True])
@pytest.mark.parametrize(("tokens", "popular"), [(1, 24), (5, 24), (200, 24), (200, 2)])
def test_tokens_go_through_the_experts_that_they_chose(experts, tokens, popular, own_inputs, threads):
    group, dense, biases = experts
    chosen = np.random.default_rng(0).integers(0, popular, (tokens, 3), np.uint8)
    x = gaussian(tokens, 3, INPUTS) if own_inputs else gaussian(tokens, INPUTS)
    y, each = group.routed(x, chosen, threads), np.broadcast_to(x.reshape(tokens, -1, INPUTS), (tokens, 3, INPUTS))
    for expert in np.unique(chosen):
        assert nmse(y[chosen == expert] - biases[expert], each[chosen == expert] @ dense[expert].T) < 5e-4
    np.testing.assert_array_equal(group.routed(x, chosen, threads), y)


def test_no_tokens_are_routed(experts):
    assert experts[0].routed(np.zeros((0, INPUTS)), np.zeros((0, 2), int)).shape == (0, 2, 333)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda group, _: group(np.zeros(255)), r"\(255,\).*256"),
        (lambda group, _: group(np.zeros(256), threads=0), "threads"),
        (lambda group, _: group.routed(np.zeros((1, 256)), [[24]]), "0 to 23"),
        (lambda group, _: group.routed(np.zeros((1, 256)), [[-1]]), "0 to 23"),
        (lambda group, _: group.routed(np.zeros((1, 256)), [[0.5]]), "integers"),
        (lambda group, _: group.routed(np.zeros((2, 256)), [[1, 2]]), r"\(1, 256\) or \(1, 2, 256\)"),
        (lambda _, __: tmac.Group([]), "one or more layers"),
        (lambda group, library: tmac.Group([group.layers[0], library.pack(quantized(8, inputs=128))]), "inputs"),
        (lambda group, library: tmac.Group([*group.layers, library.pack(quantized(8))]).routed([], [[]]), "outputs"),
    ],
)
def test_a_mistake_gets_one_clear_error(experts, library, call, cause):
    with pytest.raises(tmac.TmacError, match=cause):
        call(experts[0], library)


@pytest.mark.skipif(not TARGETS["avx2"].runs_here, reason="the bundle is for AVX2")
def test_a_bundle_from_before_groups_says_so():
    folder = TESTS / "stored/version1"
    layer = Library(folder).load(folder / "Q4_K.safetensors")
    with pytest.raises(tmac.TmacError, match="export it again"):
        tmac.Group([layer])(np.zeros(layer.inputs))


@pytest.mark.parametrize("target", TARGETS)
def test_the_kernel_for_slivers_prefetches(target):
    for name in ("w2g128z", "Q4_K"):
        assert all(each.plainest()["prefetch"] for each in lineup(TARGETS[target], tmac.Format.parse(name)).schedules)


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_more_workers_than_cores_under_a_sanitizer(tmp_path, sanitizer):
    for name, text in c_sources(cpu.ARCH, "tmac").items():
        (tmp_path / name).write_bytes(text)
    flags = "-O1", "-g", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all", "-pthread", "-I."
    flags += ("-Werror=incompatible-pointer-types",)  # the stand-in kernels must follow the real ones' signature
    run("cc", *flags, TESTS / "c/threads.c", "layer.c", "multiply.c", "group.c", "pool.c", "-o", "test", cwd=tmp_path)
    run(tmp_path / "test", timeout=300)
