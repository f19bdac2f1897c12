"""The benchmark's peers multiply by exactly the weights that they are given, each copy from its own memory."""

import ctypes
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import gguf
import numpy as np
import pytest
from numpy.typing import NDArray
from tools import path_from

from tmac_codegen.bench import ik_llama_cpp, onnx_runtime
from tmac_codegen.bench.contender import Contender
from tmac_codegen.bench.ggml import TYPE_IDS
from tmac_codegen.bench.ggml_encoding import encode
from tmac_codegen.bench.llama_cpp import crash_advice, installed
from tmac_codegen.llama_cpp.baseline import Baseline
from tmac_codegen.models.ggml_types import TYPES
from tmac_codegen.quantizing import quantize
from tmac_codegen.runtime.errors import TmacError
from tmac_codegen.runtime.weights import QuantizedWeights
from tmac_codegen.workloads import Workload
from tmac_codegen.workloads.reference import Sample


class llama_cpp:
    """The native build of the extra `peers`. It is loaded when it is first used."""

    @staticmethod
    def contenders(*arguments):
        return installed().contenders(*arguments)


# Each format, and the ggml type that holds it. The last two use all four codes, with the zero point mirrored.
GGML_TYPES = {
    **{name: name for name in ("Q1_0", "Q2_0", "TQ2_0", "Q4_0", "Q4_1", "Q2_K", "Q3_K", "Q4_K")},
    **{name: name for name in ("Q5_0", "Q5_1", "Q5_K", "Q6_K", "Q8_0")},
    "w2g64": "Q2_0",
    "w2g256": "TQ2_0",
}
ONNX_FORMATS = ["w2g16", "w2g32", "w2g64", "w2g128z", "Q2_0", "TQ2_0", "w2growz", "w4g32", "w4g128z", "w4g64-f32"]
CASES = [(llama_cpp, name) for name in GGML_TYPES] + [(onnx_runtime, name) for name in ONNX_FORMATS]

with_avx2 = pytest.mark.skipif(
    not Path("/proc/cpuinfo").exists() or " avx2" not in Path("/proc/cpuinfo").read_text(),
    reason="which kernels a peer has depends on the CPU",
)


def gaussian(rows: int, columns: int) -> NDArray[np.float32]:
    return np.random.default_rng(rows).standard_normal((rows, columns), np.float32)


def weights_of(format: str, outputs: int = 256, inputs: int = 768) -> QuantizedWeights:
    """Groups differ widely in size, so that a scale in the wrong place shows, and sub-scales use all their bits."""
    sizes = np.random.default_rng(0).uniform(0.02, 1, (outputs, inputs // 32)).repeat(32, 1)
    return quantize(gaussian(outputs, inputs) * sizes, format)


def checked(peer: ModuleType, weights: QuantizedWeights, batch: int = 1, threads: int = 1) -> list[Contender]:
    x = gaussian(batch, weights.inputs)
    expected = x.astype(np.float64) @ weights.dequantize().T
    found: list[Contender] = peer.contenders(weights, x, threads, 3)
    for contender in found * 2:
        contender.run()
        y = contender.output()
        assert (y.shape, y.dtype, contender.copies) == (expected.shape, np.dtype(np.float32), 3)
        assert np.square(y - expected).sum() / np.square(expected).sum() < 1e-3, contender.name
    return found


@pytest.mark.parametrize(("format", "name"), GGML_TYPES.items())
def test_blocks_waste_no_byte(format: str, name: str) -> None:
    weights = weights_of(format)
    encoded = encode(weights)
    assert encoded is not None
    assert (encoded[0], encoded[1].nbytes) == (name, weights.format.nbytes(*weights.shape))


@pytest.mark.parametrize("name", [name for name, kind in TYPES.items() if kind.format.version > 1 and name != "PTQ1_0"])
def test_a_benchmarks_sample_is_encoded_as_its_own_type(name: str) -> None:
    weights = Sample(Workload.parse(f"{name}:20x512")).weights
    encoded = encode(weights)
    assert encoded is not None and encoded[0] == name
    np.testing.assert_array_equal(gguf.dequantize(encoded[1], gguf.GGMLQuantizationType[name]), weights.dequantize())


def test_weights_that_no_type_holds_are_not_encoded() -> None:
    codes, scales = np.ones((2, 128), np.uint8), np.ones((2, 4))
    assert encode(QuantizedWeights(codes, scales, 4, 32, 8)) is not None
    assert encode(QuantizedWeights(codes, scales, 4, 32, 5)) is None
    assert encode(QuantizedWeights(codes, scales / 3, 4, 32, 8)) is None
    assert encode(QuantizedWeights(codes, scales, 4, 32, 8, order=np.arange(128)[::-1])) is None
    assert encode(QuantizedWeights(codes, scales[:, :1] * 2.0**-24, 1, 128, 0.5)) is None
    assert encode(weights_of("Q4_K", inputs=576)) is None
    assert encode(weights_of("w4g32z")) is None


def test_a_missing_onnxruntime_names_the_extra() -> None:
    code = (
        "import sys; sys.modules['onnxruntime'] = None; from tmac_codegen.bench.onnx_runtime import version; version()"
    )
    last = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "TmacError" in last
    assert 'pip install ".[peers]"' in last


def test_a_missing_or_static_llama_cpp_is_explained(tmp_path, monkeypatch) -> None:
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    with pytest.raises(TmacError, match="conda install"):
        installed.__wrapped__()
    with pytest.raises(TmacError, match="BUILD_SHARED_LIBS=ON"):
        installed(str(tmp_path))


class TypeTraits(ctypes.Structure):
    _fields_ = (
        ("type_name", ctypes.c_char_p),
        ("blck_size", ctypes.c_int64),
        ("blck_size_interleave", ctypes.c_int64),
        ("type_size", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
    )


@pytest.mark.oracle
@pytest.mark.parametrize("format", GGML_TYPES)
def test_libggml_dequantises_the_blocks_exactly(format: str) -> None:
    weights = weights_of(format)
    encoded = encode(weights)
    assert encoded is not None
    name, blocks = encoded
    traits = TypeTraits.from_address(installed().ggml("get_type_traits", TYPE_IDS[name]))
    assert traits.type_name.decode().upper() == name
    dense = np.empty(weights.shape, np.float32)
    traits.to_float(blocks.ctypes.data, dense.ctypes.data, dense.size)
    np.testing.assert_array_equal(dense, weights.dequantize())


@pytest.mark.oracle
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize(("peer", "format"), CASES)
def test_contenders_match_the_reference(peer: ModuleType, format: str, batch: int, threads: int) -> None:
    assert checked(peer, weights_of(format), batch, threads)


@pytest.mark.oracle
@pytest.mark.parametrize(("format", "count"), [("Q4_0", 2), ("Q3_K", 2), ("TQ2_0", 0), ("w2g128z", 0)])
def test_ik_llama_cpp_matches_the_reference_plain_and_repacked(format: str, count: int) -> None:
    path_from("IK_LLAMA_CPP")
    assert len(checked(ik_llama_cpp, weights_of(format), batch=5)) == count


def test_ik_llama_cpp_must_be_named(tmp_path, monkeypatch) -> None:
    monkeypatch.setenv("IK_LLAMA_CPP", str(tmp_path))
    with pytest.raises(TmacError, match=r"has no libggml\.so"):
        ik_llama_cpp.library.__wrapped__()


@pytest.mark.oracle
@with_avx2
@pytest.mark.parametrize(("outputs", "repacked"), [(256, True), (250, False)])
def test_llama_cpp_repacks_whole_tiles_only(outputs: int, repacked: bool) -> None:
    names = [contender.name for contender in checked(llama_cpp, weights_of("Q4_0", outputs))]
    assert names[0] == "llama.cpp Q4_0"
    assert ("llama.cpp Q4_0, repacked" in names) == repacked


@pytest.mark.oracle
@with_avx2
@pytest.mark.parametrize(
    ("format", "outputs", "inputs", "lookup"),
    [
        ("w2g128z", 256, 768, ["onnxruntime, lookup"]),
        ("w2g128z", 256, 576, ["onnxruntime, lookup, groups of 64"]),
        ("w2g128z", 160, 576, []),
        ("w2g16", 256, 768, []),
        ("w4g128z", 256, 576, []),
    ],
)
def test_lookup_is_offered_only_where_it_runs(format: str, outputs: int, inputs: int, lookup: list[str]) -> None:
    names = [contender.name for contender in checked(onnx_runtime, weights_of(format, outputs, inputs))]
    assert names
    assert [name for name in names if "lookup" in name] == lookup


@pytest.mark.oracle
@pytest.mark.parametrize(
    ("peer", "format"),
    [(llama_cpp, "w2g128z"), *((onnx_runtime, name) for name in ("w1g128", "w3g64", "Q4_1", "w4g24", "w2g64r"))],
)
def test_a_format_that_the_peer_lacks_has_no_contender(peer: ModuleType, format: str) -> None:
    assert checked(peer, weights_of(format)) == []


@pytest.mark.oracle
@pytest.mark.parametrize("peer", [llama_cpp, onnx_runtime])
def test_activations_of_the_wrong_width_are_refused(peer: ModuleType) -> None:
    with pytest.raises(TmacError, match=r"\(batch, 768\)"):
        peer.contenders(weights_of("Q4_0"), gaussian(1, 512), 1, 1)


@pytest.mark.parametrize(
    ("has", "batch", "advised"), [("AMX_INT8", 16, True), ("AMX_INT8", 1, False), ("AVX2", 16, False)]
)
def test_a_crash_of_amx_batches_names_the_compiler(has, batch, advised) -> None:
    assert ("GCC 12" in crash_advice(Baseline("any", [has], []), batch)) == advised


class HeapInfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def allocated_bytes() -> int:
    """From glibc's own count: resident memory would include what it has kept for reuse."""
    mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo2 is None:
        pytest.skip("needs glibc 2.33")
    mallinfo2.restype = HeapInfo
    _, _, _, _, mapped, _, _, in_heap, _, _ = mallinfo2().fields
    return int(mapped + in_heap)


@pytest.mark.oracle
@pytest.mark.parametrize(("peer", "format"), [(llama_cpp, "Q4_0"), (onnx_runtime, "w2g128"), (onnx_runtime, "w4g128")])
def test_copies_are_separate_and_freed(peer: ModuleType, format: str) -> None:
    weights, x = weights_of(format, 1024, 2048), gaussian(1, 2048)
    peer.contenders(weights, x, 1, 1)  # loads the peer
    start = allocated_bytes()
    found = peer.contenders(weights, x, 1, 64)
    assert found
    while found:
        ring, before = found[-1].copies * found[-1].nbytes, allocated_bytes()
        found.pop()
        assert before - allocated_bytes() > 0.95 * ring
    assert allocated_bytes() - start < 0.1 * ring
