import struct
import tracemalloc
from dataclasses import replace

import gguf
import ml_dtypes
import numpy as np
import pytest
from model_files import check_layer, random_blocks, stream, write_gguf

from tmac_codegen import Format, TmacError, quantize
from tmac_codegen.models import Uncovered, read_model
from tmac_codegen.models.ggml_blocks import decode, join, split
from tmac_codegen.models.ggml_types import TYPES
from tmac_codegen.planning.selection import select
from tmac_codegen.targets import TARGETS

RANDOM = np.random.default_rng(0)


def quantised(type_name, *shape):
    return TYPES[type_name].id, shape, random_blocks(type_name, int(np.prod(shape[:-1])), shape[-1])


def dequantised(tensor):
    return gguf.dequantize(tensor[2], gguf.GGMLQuantizationType(tensor[0])).reshape(tensor[1])


@pytest.mark.parametrize("type_name", sorted(TYPES.keys() - {"Q1_0", "Q2_0", "PQ2_0", "PTQ1_0"}))
def test_types_match_the_gguf_package(tmp_path, type_name):
    tensor = quantised(type_name, 70, 512)
    model = read_model(write_gguf(tmp_path / "m.gguf", {"w": tensor}))
    check_layer(model, "w", dequantised(tensor), str(Format.parse(type_name)))
    assert model.layers["w"].nbytes == tensor[2].nbytes


@pytest.mark.parametrize(("type_name", "bits", "values"), [("Q1_0", 1, [-1, 1]), ("Q2_0", 2, [-1, 0, 1, 2])])
def test_types_that_the_gguf_package_cannot_decode(tmp_path, type_name, bits, values):
    codes = RANDOM.integers(0, 1 << bits, (80, 128 // bits))
    scales = RANDOM.normal(size=(80, 1)).astype(np.float16)
    expected = (np.float32(values)[codes] * scales).reshape(40, -1)
    raw = np.hstack([scales.view(np.uint8), stream(codes, bits, "u1")])
    model = read_model(write_gguf(tmp_path / "m.gguf", {"w": (TYPES[type_name].id, expected.shape, raw)}))
    check_layer(model, "w", expected, str(Format.parse(type_name)))


@pytest.mark.parametrize("type_name", sorted(TYPES.keys() - {"PTQ1_0"}))
def test_blocks_are_put_together_as_they_were(type_name):
    kind = TYPES[type_name]
    blocks = random_blocks(type_name, 300, kind.inputs)
    if type_name == "TQ1_0":  # not every byte is one that a quantiser writes
        blocks = gguf.quantize(np.float32(RANDOM.integers(-1, 2, (300, 256))), gguf.GGMLQuantizationType.TQ1_0)
    if type_name == "NVFP4":
        blocks[:, :4] %= 0x7F
    np.testing.assert_array_equal(join(kind, split(kind, blocks)), blocks)


def trit_bytes(codes, digits):
    """Byte i has the codes i, i + size, i + 2 size and so on, as a fraction of 256 in base 3, rounded up."""
    number = (codes.reshape(len(codes), digits, -1) * 3 ** np.arange(4, 4 - digits, -1)[:, None]).sum(1)
    return np.uint8(-(-number * 256 // 243))


@pytest.mark.parametrize("type_id", [42, 142, 143])
@pytest.mark.parametrize("is_last", [False, True])
def test_ternary_bonsai_has_blocks_of_128(tmp_path, type_id, is_last):
    format = "w2g128-ternary" if type_id == 143 else "w2g128"
    codes, scales = RANDOM.integers(0, 3, (70, 128)), RANDOM.normal(size=(70, 1)).astype(np.float16)
    if type_id == 143:
        trits = trit_bytes(codes[:, :80], 5), trit_bytes(codes[:, 80:120], 5), trit_bytes(codes[:, 120:], 4)
        raw = np.hstack([*trits, scales.view(np.uint8)])
    else:
        raw = np.hstack([scales.view(np.uint8), stream(codes, 2, "u1")])
    tensors = {"w": (type_id, (35, 256), raw), "small": (type_id, (1, 128), raw[0])}
    tensors |= {} if is_last else {"norm.weight": np.ones(3, np.float32)}
    model, expected = read_model(write_gguf(tmp_path / "m.gguf", tensors)), np.float32(codes - 1) * scales
    check_layer(model, "w", expected.reshape(35, 256), format)
    check_layer(model, "small", expected[:1], format)  # which is padded enough to pass for Q2_0


def test_a_truncated_q2_0_file_is_not_taken_for_bonsai(tmp_path):
    file = write_gguf(tmp_path / "m.gguf", {"a": quantised("Q2_0", 64, 128), "b": quantised("Q2_0", 64, 128)})
    file.write_bytes(file.read_bytes()[: -64 * 2])
    with pytest.raises(TmacError, match="truncated"):
        read_model(file)


@pytest.mark.parametrize("type_name", ["TQ2_0", "Q4_1", "Q4_K", "Q6_K", "MXFP4", "NVFP4", "IQ2_XS"])
@pytest.mark.parametrize("factors", [[0.3], [0.3, -2, 1]])
def test_a_scale_tensor_multiplies_the_weights_and_not_the_bias(tmp_path, type_name, factors):
    experts = (3,) if len(factors) == 3 else ()
    tensor, bias = quantised(type_name, *experts, 40, 256), RANDOM.normal(size=(*experts, 40)).astype(np.float32)
    tensors = {"up.scale": np.float32(factors), "up.weight": tensor, "up.bias": bias, "up.input_scale": np.float32([7])}
    model = read_model(write_gguf(tmp_path / "m.gguf", tensors))
    format = replace(Format.parse(type_name), real="e4m3" if type_name == "NVFP4" else "float32")
    for name, factor, stored, own_bias in zip(
        model, factors, dequantised(tensor).reshape(-1, 40, 256), bias.reshape(-1, 40), strict=True
    ):
        check_layer(model, name, stored * np.float32(factor), str(format), tolerance=2**-21)
        check_layer(model.as_stored(), name, stored, str(Format.parse(type_name)))
        np.testing.assert_array_equal(model.bias(name), own_bias)
        assert not model.is_as_stored(name)
    if format.grid:
        return
    wanted = select(model, [TARGETS["avx2"]]).layers  # the second is for llama.cpp, which applies the factor itself
    assert [workload.format for workload in wanted] == list(dict.fromkeys([format, Format.parse(type_name)]))


def test_a_scale_tensor_multiplies_dense_weights_before_they_are_rounded(tmp_path):
    dense, factors = RANDOM.normal(size=(2, 40, 64)).astype(np.float16), np.float32([0.3, 5])
    model = read_model(write_gguf(tmp_path / "m.gguf", {"up_exps.weight": dense, "up_exps.scale": factors}), "w4g32")
    for expert, name in enumerate(["up_exps.weight.0", "up_exps.weight.1"]):
        check_layer(model, name, quantize(dense[expert] * factors[expert], "w4g32").dequantize(), "w4g32")


@pytest.mark.parametrize("scale", [[1], [2] * 64], ids=["one", "the norm's, as in Gemma 4"])
def test_a_scale_tensor_that_changes_nothing(tmp_path, scale):
    tensor = quantised("Q4_0", 8, 64)
    model = read_model(write_gguf(tmp_path / "m.gguf", {"gate.weight": tensor, "gate.scale": np.float32(scale)}))
    check_layer(model, "gate.weight", dequantised(tensor), "w4g32")


@pytest.mark.parametrize(("factor", "cause"), [(np.nan, "NaN or an infinity in 'up.scale'"), (3e38, "overflow")])
def test_a_bad_scale_tensor(tmp_path, factor, cause):
    tensors = {"up.weight": quantised("Q4_0", 8, 64), "up.scale": np.float32([factor])}
    with pytest.raises(TmacError, match=cause):
        read_model(write_gguf(tmp_path / "m.gguf", tensors))["up.weight"]


def test_rotated_weights_are_uncovered_but_get_kernels(tmp_path):
    tensors = {name: quantised("Q4_0", 8, 32) for name in ("k.weight", "q.weight", "token_embd.weight")}
    tensors["up_exps.weight"] = quantised("Q8_0", 2, 8, 32)
    arrays = {
        "prism.hadamard.weight_names": ["q.weight", "up_exps.weight"],
        "prism.hadamard.inverse_weight_names": ["token_embd.weight"],
    }
    write_gguf(tmp_path / "m.gguf", tensors, arrays, split_max_tensors=1)  # only the first part has the names
    model = read_model(tmp_path)
    assert list(model) == ["k.weight"] and len(model.uncovered) == 4
    assert all("rotated" in left.reason for left in model.uncovered.values())
    check_layer(model.as_stored(), "q.weight", dequantised(tensors["q.weight"]))
    selection = select(model, [TARGETS["avx2"]])
    assert {str(workload): count for workload, count in selection.layers.items()} == {"w4g32:8x32": 3, "w8g32:8x32": 2}
    assert selection.models == [(model, ["k.weight"])]


def write_i2_s(file, codes, block_bytes):
    packed = (codes.reshape(-1, 4, block_bytes) << np.array([[6], [4], [2], [0]])).sum(1).astype(np.uint8)
    raw = np.frombuffer(packed.tobytes() + struct.pack("<f28x", 0.3), np.uint8)
    return write_gguf(file, {"w": (36, codes.shape, raw)})


@pytest.mark.parametrize("inputs", [256, 192, 6])
@pytest.mark.parametrize(("order", "block_bytes"), [(None, 32), ("x86", 32), ("arm", 16)])
def test_i2_s_blocks_run_across_rows(tmp_path, caplog, inputs, order, block_bytes):
    codes = RANDOM.integers(0, 3, (64, inputs))
    model = read_model(write_i2_s(tmp_path / "m.gguf", codes, block_bytes), i2_s_order=order)
    check_layer(model, "w", np.float32(codes - 1) * np.float32(0.3), "w2grow-f32")
    assert ("x86 builds is assumed" in caplog.text) == (order is None)


def test_the_environment_names_i2_s_order(tmp_path, monkeypatch):
    codes = RANDOM.integers(0, 3, (64, 128))
    file = write_i2_s(tmp_path / "m.gguf", codes, 16)
    monkeypatch.setenv("TMAC_I2_S_ORDER", "arm")
    check_layer(read_model(file), "w", np.float32(codes - 1) * np.float32(0.3))
    with pytest.raises(TmacError, match="x86 or arm, not 'neon'"):
        read_model(file, i2_s_order="neon")


def test_experts_have_an_entry_and_a_bias_each(tmp_path):
    experts, bias = quantised("Q4_0", 3, 40, 64), RANDOM.normal(size=(3, 40)).astype(np.float32)
    model = read_model(write_gguf(tmp_path / "m.gguf", {"up_exps.bias": bias, "up_exps.weight": experts}))
    assert list(model) == [f"up_exps.weight.{expert}" for expert in range(3)] and not model.uncovered
    for expert, name in enumerate(model):
        check_layer(model, name, dequantised(experts)[expert])
        np.testing.assert_array_equal(model.bias(name), bias[expert])
    assert sum(info.nbytes for info in model.layers.values()) == experts[2].nbytes


def test_a_split_model_opens_from_any_part_and_needs_them_all(tmp_path):
    tensors = {"a": quantised("Q4_0", 2, 32), "b": quantised("Q8_0", 2, 32), "c": quantised("Q4_1", 2, 32)}
    write_gguf(tmp_path / "m.gguf", tensors, split_max_tensors=1)
    first, second, third = sorted(tmp_path.iterdir())
    for source in (tmp_path, first, third):
        model = read_model(source)
        for name, tensor in tensors.items():
            check_layer(model, name, dequantised(tensor))
    renamed = second.rename(tmp_path / "alone.gguf")
    with pytest.raises(TmacError, match=r"m-00002-of-00003\.gguf.*missing"):
        read_model(first)
    with pytest.raises(TmacError, match="part 2 of 3"):
        read_model(renamed)


def test_what_is_not_read_is_listed_and_dense_layers_are_quantised_on_request(tmp_path):
    dense = RANDOM.normal(size=(2, 40, 64)).astype(ml_dtypes.bfloat16)
    tensors = {
        "token_embd.weight": dense[0].astype(np.float16),
        "output.weight": dense[1].astype(np.float32),
        "up_exps.weight": (30, dense.shape, dense),
        "grid.weight": (15, (2, 256), np.zeros(584, np.uint8)),
        "norm.weight": np.ones(64, np.float32),
    }
    file = write_gguf(tmp_path / "m.gguf", tensors)
    model = read_model(file)
    assert not model and model.uncovered.keys() == tensors.keys() - {"norm.weight"}
    assert model.uncovered["grid.weight"] == Uncovered("type Q8_K is not read", 584)
    model = read_model(file, "w2g32z")
    assert model.uncovered.keys() == {"token_embd.weight", "grid.weight"}
    for name in ("output.weight", "up_exps.weight.1"):
        check_layer(model, name, quantize(dense[1], "w2g32z").dequantize(), "w2g32z")
    del tensors["output.weight"]
    assert "token_embd.weight" in read_model(write_gguf(tmp_path / "tied.gguf", tensors), "w2g32z")


def test_the_model_is_a_lazy_mapping(tmp_path):
    name, broken = 'a "b" */ ../é', quantised("Q4_0", 64, 32)
    broken[2][40, :2] = 0xFF
    model = read_model(write_gguf(tmp_path / "no suffix", {name: quantised("Q4_0", 64, 32), "broken": broken}))
    assert "broken" in model and len(model) == 2 and model.get("other") is None
    assert model[name] is not model[name] and model.bias(name) is None
    assert model.rows("broken", 0, 32).shape == (32, 32)
    with pytest.raises(TmacError, match=r"no suffix: tensor 'broken': .*NaN"):
        model["broken"]
    for start, stop in ((1, 32), (64, 96), (-32, 0), (32, 32)):
        with pytest.raises(TmacError, match="multiple of 32"):
            model.rows(name, start, stop)


def test_rows_take_memory_in_proportion(tmp_path):
    raw = np.tile(random_blocks("Q4_K", 32, 2048), (256, 1))
    file = write_gguf(tmp_path / "m.gguf", {"w": (12, (8192, 2048), raw)})
    tracemalloc.start()
    read_model(file).rows("w", 4096, 4160)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < raw.nbytes / 8


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        ((99, (2, 32), np.zeros(36, np.uint8)), "type, 99, is unknown"),
        ((2, (2, 48), np.zeros(54, np.uint8)), "blocks of 32"),
        ((2, (1 << 40, 1 << 40), np.zeros(36, np.uint8)), "truncated"),
        ((2, (4, 32), np.zeros(36, np.uint8)), "overlaps 'next'"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, tensor, cause):
    with pytest.raises(TmacError, match=rf"m\.gguf: tensor 'w': .*{cause}"):
        read_model(write_gguf(tmp_path / "m.gguf", {"w": tensor, "next": quantised("Q4_0", 2, 32)}))


def test_big_endian_files_are_refused(tmp_path):
    with pytest.raises(TmacError, match="big-endian"):
        read_model(write_gguf(tmp_path / "m.gguf", {"w": np.ones((2, 2), np.float32)}, endianess=gguf.GGUFEndian.BIG))


def test_decode_refuses_what_it_cannot_hold():
    with pytest.raises(TmacError, match="multiple of 18"):
        decode("Q4_0", np.zeros((2, 20), np.uint8))
    with pytest.raises(TmacError, match="too large"):
        decode("Q1_0", np.full((1, 9), 60000, np.float16).view(np.uint8))
