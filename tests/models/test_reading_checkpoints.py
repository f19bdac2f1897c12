import json

import ml_dtypes
import numpy as np
import pytest
from model_files import (
    awq_tensors,
    bitnet_tensors,
    check_layer,
    compressed_config,
    compressed_tensors,
    gptq_tensors,
    known,
    mlx_tensors,
    write_checkpoint,
)

from tmac_codegen import TmacError, quantize
from tmac_codegen.models import read_model

RANDOM = np.random.default_rng(0)
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = GPTQ | {"quant_method": "awq"}


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("group", "shuffle"), [(32, False), (64, True), (-1, False)])
def test_gptq(tmp_path, bits, version, group, shuffle):
    layer = known(bits, group, shuffle=shuffle)
    layer.zeros[0, 0], layer.zeros[1, 0] = 0, (1 << bits) - 1
    config = GPTQ | {"bits": bits, "group_size": group, "checkpoint_format": "gptq" if version == 1 else "gptq_v2"}
    tensors = gptq_tensors(layer, version)
    model = read_model(write_checkpoint(tmp_path, tensors | {"proj.bias": layer.scales[:, 0]}, config))
    check_layer(model, "proj.weight", layer.dense, f"w{bits}g{'row' if group == -1 else group}z")
    assert (model["proj.weight"].order is not None) == shuffle and not model.uncovered
    assert model.layers["proj.weight"].nbytes == sum(tensor.nbytes for tensor in tensors.values())
    np.testing.assert_array_equal(model.bias("proj.weight"), layer.scales[:, 0].astype(np.float32), strict=True)


@pytest.mark.parametrize(
    "exceptions",
    [
        {"dynamic": {"-:.*head": {}, r"+:.*\.down": {"bits": 2, "group_size": 64}}},
        {"quant_method": "auto-round", "extra_config": {"mlp.down": {"bits": 2, "group_size": 64}}},
    ],
)
def test_symmetric_gptq_with_settings_by_layer(tmp_path, exceptions):
    up, down = known(4, 32, zero=8), known(2, 64, zero=2)
    tensors = gptq_tensors(up, name="mlp.up") | gptq_tensors(down, name="mlp.down")
    model = read_model(write_checkpoint(tmp_path, tensors, GPTQ | exceptions))
    check_layer(model, "mlp.up.weight", up.dense, "w4g32")
    check_layer(model, "mlp.down.weight", down.dense, "w2g64")


@pytest.mark.parametrize(
    ("file", "config", "pack"),
    [
        ("quantize_config.json", {"bits": 4, "group_size": 32}, gptq_tensors),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}, awq_tensors),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_in_a_file_of_their_own(tmp_path, file, config, pack, encoding):
    layer = known(4, 32)
    (tmp_path / file).write_text(json.dumps(config, indent=1), encoding, newline="\r\n")
    check_layer(read_model(write_checkpoint(tmp_path, pack(layer))), "proj.weight", layer.dense, "w4g32z")


def test_awq(tmp_path):
    layer = known(4, 32, outputs=104)
    check_layer(read_model(write_checkpoint(tmp_path, awq_tensors(layer), AWQ)), "proj.weight", layer.dense, "w4g32z")


@pytest.mark.parametrize(("bits", "padded"), [(2, False), (3, False), (3, True), (4, False), (6, True), (8, False)])
def test_compressed_tensors_packed(tmp_path, bits, padded):
    layer = known(bits, 64, outputs=101, shuffle=True)
    model = read_model(write_checkpoint(tmp_path, compressed_tensors(layer, padded), compressed_config(bits, 64)))
    check_layer(model, "proj.weight", layer.dense, f"w{bits}g64z")


def test_compressed_tensors_groups_unpacked_codes_and_floats(tmp_path):
    codes = RANDOM.integers(-8, 8, (40, 64)).astype(np.int8)
    config = compressed_config(4, 0, strategy="tensor", symmetric=True)
    config["config_groups"]["other"] = {"targets": ["re:.*fp8"], "weights": {"num_bits": 8, "type": "float"}}
    tensors = {"proj.weight": codes, "proj.weight_scale": np.float32([0.1])}
    tensors |= {"a.fp8.weight": codes.astype(ml_dtypes.float8_e4m3fn), "a.fp8.weight_scale": np.float32([1])}
    model = read_model(write_checkpoint(tmp_path, tensors, config))
    check_layer(model, "proj.weight", codes * np.float32(0.1), "w4grow-f32")
    assert {name: left.nbytes for name, left in model.uncovered.items()} == {"a.fp8.weight": codes.size + 4}


@pytest.mark.parametrize(("linear", "scale"), [("bitlinear", 1 / 3), ("autobitlinear", 3)])
def test_bitnet(tmp_path, linear, scale):
    codes = RANDOM.integers(0, 3, (100, 48))
    config = {"quant_method": "bitnet", "linear_class": linear}
    model = read_model(write_checkpoint(tmp_path, bitnet_tensors(codes, 3), config))
    check_layer(model, "proj.weight", np.float32(codes - 1) * np.float32(scale))


def test_bitnet_training_weights_are_rounded_as_the_model_does(tmp_path):
    latent = np.tile(np.float32([[3, -0.25], [0.125, -0.625]]), (20, 1))
    config = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
    model = read_model(write_checkpoint(tmp_path, {"proj.weight": latent, "lm_head.weight": latent}, config))
    check_layer(model, "proj.weight", np.tile([[1, 0], [0, -1]], (20, 1)))
    assert list(model.uncovered) == ["lm_head.weight"]


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_mlx_experts_with_their_own_settings(tmp_path, bits):
    layer = known(bits, 32)
    tensors = mlx_tensors(layer)
    expected = np.float32(layer.codes) * layer.scales.repeat(32, 1) + tensors["proj.biases"].repeat(32, 1)
    write_checkpoint(tmp_path, {name: tensor.reshape(2, 48, -1) for name, tensor in tensors.items()})
    settings = {"bits": 4, "group_size": 64, "proj": {"bits": bits, "group_size": 32}}
    (tmp_path / "config.json").write_text(json.dumps({"quantization": settings, "quantization_config": settings}))
    model = read_model(tmp_path)
    check_layer(model, "proj.weight.0", expected[:48], f"w{bits}g32o")
    check_layer(model, "proj.weight.1", expected[48:], f"w{bits}g32o")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize(("model_type", "tied"), [("gpt2", True), ("gpt_bigcode", False)])
def test_dense_models(tmp_path, dtype, model_type, tied):
    dense = RANDOM.normal(size=(64, 96)).astype(dtype)
    tensors = dict.fromkeys(["wte.weight", "wpe.weight", "h.0.mlp.c_fc.weight", "h.0.A_log"], dense)
    tensors |= {"h.0.attn.bias": dense[None, None], "h.0.ln_1.weight": dense[0]}
    config = {"model_type": model_type, "architectures": ["GPT2LMHeadModel"], "tie_word_embeddings": tied}
    write_checkpoint(tmp_path, tensors, **config)
    assert not read_model(tmp_path) and len(read_model(tmp_path).uncovered) == 5
    model = read_model(tmp_path, "TQ2_0")
    assert set(model) == {"h.0.mlp.c_fc.weight"} | ({"wte.weight"} if tied else set())
    assert model.uncovered.keys() == tensors.keys() - set(model) - {"h.0.ln_1.weight"}
    expected = quantize(dense.T if model_type == "gpt2" else dense, "TQ2_0").dequantize()
    check_layer(model, "h.0.mlp.c_fc.weight", expected, "w2g256")


@pytest.mark.parametrize(
    ("config", "changes", "cause"),
    [
        (GPTQ | {"bits": 2}, {}, "'proj.qweight' has shape"),
        (GPTQ | {"group_size": 64}, {}, "proj.qweight.*groups of 64"),
        (GPTQ | {"group_size": 64}, {"proj.g_idx": None}, "'proj.scales' has shape"),
        (GPTQ | {"bits": 5}, {}, "only at 2, 3, 4 and 8"),
        (GPTQ | {"bits": "4"}, {}, "'bits' is '4'"),
        (GPTQ | {"desc_act": True}, {"proj.g_idx": None}, "no g_idx"),
        (GPTQ | {"sym": True, "checkpoint_format": "gptq_v2"}, {}, "as in version 1"),
        (GPTQ | {"checkpoint_format": "marlin"}, {}, "config.json.*marlin"),
        (GPTQ | {"dynamic": {"(": {}}}, {}, "not a regular expression"),
        (GPTQ, {"proj.qzeros": None}, "'proj.qzeros', which is missing"),
        (GPTQ, {"proj.bias": np.ones(3, np.float16)}, "'proj.bias' has shape"),
        (GPTQ, {"proj.g_idx": np.zeros(160, np.int32)}, "g_idx"),
        (AWQ, {}, "'proj.scales' has shape"),
        (AWQ | {"version": "gemv"}, {}, "only gemm"),
        ({"quant_method": "hqq"}, {}, "config.json.*hqq"),
        (None, {}, "proj.qweight.*no config"),
    ],
)
def test_a_config_that_contradicts_its_tensors(tmp_path, config, changes, cause):
    tensors = gptq_tensors(known(4, 32, zero=8)) | changes
    write_checkpoint(tmp_path, {name: tensor for name, tensor in tensors.items() if tensor is not None}, config)
    with pytest.raises(TmacError, match=cause) as raised:
        read_model(tmp_path)
    assert str(raised.value).startswith(str(tmp_path))
