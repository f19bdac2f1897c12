import json
import re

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
    stream,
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


SUBTRACTED = {2: [0x55555555], 3: [0x24924924, 0x92492492, 0x49249249], 4: [0x11111111], 8: [0x01010101]}


def gptqmodel_tensors(layer, subtracted_for):
    """GPTQModel's version 1, with its constant for words of `subtracted_for` bits taken from each word."""
    words = stream(layer.zeros.T, layer.bits, "<u4")
    words -= np.resize(np.uint32(SUBTRACTED[subtracted_for]), words.shape[1])
    return gptq_tensors(layer) | {"proj.qzeros": words.view(np.int32)}


@pytest.mark.parametrize(
    ("writer", "model_bits", "bits", "subtracted_for"),
    [
        *((["gptqmodel:5.6.12"], bits, bits, bits) for bits in (2, 3, 4, 8)),
        ("gptqmodel:0.9.0", 4, 4, 4),
        (["optimum:1.24.0", "GPTQModel:1.8.0-dev"], 2, 2, 2),
        (["gptqmodel:7.0.0"], 4, 4, 4),
        (["gptqmodel:7.0.0"], 3, 3, None),  # from here on, 3-bit zero points wrap within their fields
        (["gptqmodel:7.3.1"], 4, 8, 4),  # until here, a layer with bits of its own has the model's constant
        (["gptqmodel:5.6.12"], 3, 4, 3),
        (["gptqmodel:7.3.2"], 4, 8, 8),
        (["gptqmodel:10.0.0"], 4, 3, None),
        (["optimum:1.24.0"], 4, 4, None),
    ],
)
@pytest.mark.parametrize("symmetric", [False, True])
def test_gptqmodel_subtracts_from_whole_words(tmp_path, writer, model_bits, bits, subtracted_for, symmetric):
    layer = known(bits, 32, zero=1 << bits - 1 if symmetric else None)
    if not symmetric:
        layer.zeros[[0, 1, 2, 10, 21, 31, 47]] = 0  # a run of borrows, fields across words, and words' last fields
    config = GPTQ | {"bits": model_bits, "sym": symmetric, "meta": {"quantizer": writer}}
    config["dynamic"] = {"+:proj": {"bits": bits}}
    tensors = gptqmodel_tensors(layer, subtracted_for) if subtracted_for else gptq_tensors(layer)
    check_layer(read_model(write_checkpoint(tmp_path, tensors, config)), "proj.weight", layer.dense)


def test_gptqmodel_version_2_is_stored_as_it_is(tmp_path):
    layer, config = known(4, 32), GPTQ | {"checkpoint_format": "gptq_v2", "meta": {"quantizer": ["gptqmodel:5.6.12"]}}
    check_layer(read_model(write_checkpoint(tmp_path, gptq_tensors(layer, 2), config)), "proj.weight", layer.dense)


def test_zero_points_that_a_development_version_stored_in_two_ways_are_refused(tmp_path):
    config = GPTQ | {"bits": 3, "sym": False, "meta": {"quantizer": ["gptqmodel:6.1.0-dev"]}}
    with pytest.raises(TmacError, match="save it as gptq_v2"):
        read_model(write_checkpoint(tmp_path, gptq_tensors(known(3, 32)), config))


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("stored", [1, 2, "by GPTQModel"])
@pytest.mark.parametrize("declared", [{}, {"checkpoint_format": "gptq"}, {"checkpoint_format": "gptq_v2"}])
def test_symmetric_gptq_is_read_whichever_version_its_config_names(tmp_path, bits, stored, declared):
    layer = known(bits, 32, zero=1 << bits - 1)
    tensors = gptqmodel_tensors(layer, bits) if stored == "by GPTQModel" else gptq_tensors(layer, stored)
    model = read_model(write_checkpoint(tmp_path, tensors, GPTQ | {"bits": bits, "sym": True} | declared))
    check_layer(model, "proj.weight", layer.dense, f"w{bits}g32")


def transforms(location, **use):
    return {
        "transform_config": {"config_groups": {"R4": {"type": "hadamard", "apply": [{"location": location} | use]}}}
    }


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"rotation": None, "transform_config": {}}, []),
        ({"rotation": "hadamard"}, ["down"]),
        ({"rotation_config": {"block_size": 32}}, ["up", "down"]),
        ({"spinquant_config": {"r4": True}}, ["down"]),
        (transforms("input", targets=["re:.*down_proj$"]), ["down"]),
        (transforms("output", targets=["Linear"], ignore=["mlp.down_proj"]), ["up"]),
        (transforms("input", targets=["re:renamed.*down_proj$"]), ["up", "down"]),
        (transforms("weight_input", targets=["Linear"]), []),
    ],
)
def test_layers_whose_runtime_rotates_their_input_are_uncovered(tmp_path, settings, expected):
    layer = known(4, 32)
    tensors = gptq_tensors(layer, name="mlp.up_proj") | gptq_tensors(layer, name="mlp.down_proj")
    tensors["mlp.down_proj.spinquant_r4_type"] = np.int32([0])
    model = read_model(write_checkpoint(tmp_path, tensors, GPTQ | settings))
    assert set(model.uncovered) == {f"mlp.{name}_proj.weight" for name in expected} and len(model) == 2 - len(expected)
    check_layer(model.as_stored(), "mlp.down_proj.weight", layer.dense)


@pytest.mark.parametrize(
    "exceptions",
    [
        {"dynamic": {"-:.*head": {}, r"+:.*\.down": {"bits": 2, "group_size": 64}}},
        {"quant_method": "auto-round", "extra_config": {"mlp.down": {"bits": 2, "group_size": 64}}},
        {"quant_method": "auto-round", "extra_config": {"(": {"a": 8}, "p": {}, "dow": {"bits": 2, "group_size": 64}}},
        {"quant_method": "auto-round", "extra_config": {"n$": {"bits": 8}, "mlp.down": {"bits": 2, "group_size": 64}}},
        {"quant_method": "auto-round", "extra_config": {r"\.(down|gate)$": {"bits": 2, "group_size": 64}}},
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


AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "sym": False}


@pytest.mark.parametrize("key", ["packing_format", "backend"])
@pytest.mark.parametrize(
    ("packing", "pack"),
    [
        *((packing, gptq_tensors) for packing in (None, "auto", "auto_round:gptq", "auto_round:auto_gptq")),
        *((packing, lambda layer: gptq_tensors(layer, 2)) for packing in ("auto_round", "auto_round:gptqmodel")),
        *((packing, awq_tensors) for packing in ("auto_round:awq", "auto_round:auto_awq")),
    ],
)
def test_auto_rounds_packings(tmp_path, key, packing, pack):
    layer = known(4, 32)
    model = read_model(write_checkpoint(tmp_path, pack(layer), AUTO_ROUND | {key: packing}))
    check_layer(model, "proj.weight", layer.dense)


@pytest.mark.parametrize("packing", ["mlx", "auto_round:mlx"])
def test_auto_round_packed_for_mlx(tmp_path, packing):
    layer = known(2, 32)
    tensors = mlx_tensors(layer)
    config = {
        "quantization_config": AUTO_ROUND | {"packing_format": packing},
        "quantization": {"bits": 4, "group_size": 32, "proj": {"bits": 2, "group_size": 32}},
    }
    (write_checkpoint(tmp_path, tensors) / "config.json").write_text(json.dumps(config))
    expected = np.float32(layer.codes) * layer.scales.repeat(32, 1) + tensors["proj.biases"].repeat(32, 1)
    check_layer(read_model(tmp_path), "proj.weight", expected, "w2g32o")


def test_a_layers_name_in_extra_config_is_never_used_as_a_pattern(tmp_path, monkeypatch):
    """As one, the router's would match gate_proj, and each would be tried on every layer."""
    layer, compiled, compile = known(4, 32), [], re.compile
    tensors = gptq_tensors(layer, name="mlp.gate_proj") | {"mlp.gate.weight": layer.dense}
    write_checkpoint(tmp_path, tensors, AUTO_ROUND | {"extra_config": {"mlp.gate": {"bits": 16}, "head$": {"bits": 8}}})
    monkeypatch.setattr(re, "compile", lambda pattern, *flags: compiled.append(pattern) or compile(pattern, *flags))
    check_layer(read_model(tmp_path), "mlp.gate_proj.weight", layer.dense)
    assert compiled == ["head$"]


def test_awq(tmp_path):
    layer = known(4, 32, outputs=104)
    check_layer(read_model(write_checkpoint(tmp_path, awq_tensors(layer), AWQ)), "proj.weight", layer.dense, "w4g32z")


@pytest.mark.parametrize(("bits", "padded"), [(2, False), (3, False), (3, True), (4, False), (6, True), (8, False)])
def test_compressed_tensors_packed(tmp_path, bits, padded):
    layer = known(bits, 64, outputs=101, shuffle=True)
    model = read_model(write_checkpoint(tmp_path, compressed_tensors(layer, padded), compressed_config(bits, 64)))
    check_layer(model, "proj.weight", layer.dense, f"w{bits}g64z")


def config_groups(*groups):
    """Each is a target, bits and a group size."""
    schemes = {
        target: compressed_config(bits, group)["config_groups"]["all"] | {"targets": [target]}
        for target, bits, group in groups
    }
    return {"quant_method": "compressed-tensors", "config_groups": schemes}


@pytest.mark.parametrize("others", [[], [("Linear", 8, 64)], [("re:a", 4, 32), ("b", 2, 64), ("c", 4, 64)]])
@pytest.mark.parametrize("target", ["model.proj", r"re:model\..*proj$"])
def test_compressed_tensors_targets_may_have_names_that_the_file_lacks(tmp_path, target, others):
    layer = known(4, 64)
    model = read_model(write_checkpoint(tmp_path, compressed_tensors(layer), config_groups(*others, (target, 4, 64))))
    check_layer(model, "proj.weight", layer.dense, "w4g64z")


@pytest.mark.parametrize(("groups", "fitting"), [([("a", 4, 96), ("b", 4, 128)], 2), ([("a", 2, 96), ("b", 8, 96)], 0)])
def test_compressed_tensors_group_is_never_guessed(tmp_path, groups, fitting):
    tensors = compressed_tensors(known(4, 96))
    del tensors["proj.weight_g_idx"]
    with pytest.raises(TmacError, match=f"proj.*fit {fitting} of the config_groups"):
        read_model(write_checkpoint(tmp_path, tensors, config_groups(*groups)))


def test_vectors_that_no_layer_takes_are_listed(tmp_path):
    layer = known(4, 64)
    names = "proj.bias", "proj.input_scale", "attn.k_scale", "norm.weight", "proj.smooth_scale"
    tensors = compressed_tensors(layer) | dict.fromkeys(names, layer.scales[:, 0])
    model = read_model(write_checkpoint(tmp_path, tensors, compressed_config(4, 64)))
    assert model.vectors == model.as_stored().vectors == ["norm.weight", "proj.smooth_scale"]


def test_compressed_tensors_groups_unpacked_codes_and_floats(tmp_path):
    codes = RANDOM.integers(-8, 8, (40, 64)).astype(np.int8)
    config = compressed_config(4, 0, strategy="tensor", symmetric=True)
    config["config_groups"]["other"] = {"targets": ["re:.*fp8"], "weights": {"num_bits": 8, "type": "float"}}
    tensors = {"proj.weight": codes, "proj.weight_scale": np.float32([0.1])}
    tensors |= {"a.fp8.weight": codes.astype(ml_dtypes.float8_e4m3fn), "a.fp8.weight_scale": np.float32([1])}
    model = read_model(write_checkpoint(tmp_path, tensors, config))
    check_layer(model, "proj.weight", codes * np.float32(0.1), "w4grow-f32")
    assert {name: left.nbytes for name, left in model.uncovered.items()} == {"a.fp8.weight": codes.size + 4}


@pytest.mark.parametrize(("group", "format"), [(16, "w4g16f-e4m3"), (32, "w4g32f-e8m0")])
def test_compressed_tensors_fp4(tmp_path, group, format):
    codes, scales = RANDOM.integers(0, 16, (70, 96)), RANDOM.integers(0, 127, (70, 96 // group), np.uint8)
    tensors = {"proj.weight_packed": np.uint8(codes[:, ::2] | codes[:, 1::2] << 4), "proj.weight_scale": scales + 60}
    reals = (scales + 60).view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    if group == 16:
        tensors["proj.weight_scale"] = scales.view(ml_dtypes.float8_e4m3fn)
        tensors["proj.weight_global_scale"] = tensors["proj.input_global_scale"] = np.float32([7001])
        reals = tensors["proj.weight_scale"].astype(np.float32) / np.float32(7001)
    config = compressed_config(
        4, group, type="float", strategy="tensor_group" if group == 16 else "group", symmetric=True
    )
    model = read_model(write_checkpoint(tmp_path, tensors, config))
    values = np.uint8(codes).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    check_layer(model, "proj.weight", values * reals.repeat(group, 1), format, tolerance=2**-22 * (group == 16))
    assert not model.uncovered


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


def test_bitnet_keeps_dense_only_the_modules_that_are_named_whole(tmp_path):
    config = {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
    tensors = dict.fromkeys(["layers.1.up.weight", "layers.11.up.weight"], np.ones((4, 4), np.float32))
    model = read_model(write_checkpoint(tmp_path, tensors, config | {"modules_to_not_convert": ["layers.1"]}))
    assert list(model) == ["layers.11.up.weight"]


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
    ("config", "transposed"),
    [
        ({"encoder": {"model_type": "gpt_neo"}, "decoder": {"model_type": "gpt2"}}, ["decoder"]),
        ({"encoder": {"model_type": "gpt2"}, "decoder": {"model_type": "gpt_bigcode"}}, ["encoder"]),
        ({"model_type": "llava", "text_config": {"model_type": "gpt2"}}, ["encoder", "decoder"]),
        ({"model_type": "gpt-sw3"}, ["encoder", "decoder"]),
    ],
)
def test_the_config_identifies_gpt2_inside_another_model(tmp_path, config, transposed):
    dense = RANDOM.normal(size=(64, 64)).astype(np.float32)
    names = {part: f"{part}.transformer.h.0.attn.c_proj.weight" for part in ("encoder", "decoder")}
    model = read_model(write_checkpoint(tmp_path, dict.fromkeys(names.values(), dense), **config), "w4g32")
    for part, name in names.items():
        check_layer(model, name, quantize(dense.T if part in transposed else dense, "w4g32").dequantize())


@pytest.mark.parametrize("config", [{}, {"model_type": "gpt2"}, {"model_type": "my-own-captioner"}])
def test_biases_identify_gpt2_whatever_the_config_says(tmp_path, config):
    wide, square = (RANDOM.normal(size=(outputs, 32)).astype(np.float32) for outputs in (96, 32))
    layers = {
        f"{block}.{name}": dense
        for block in ("h.0", "visual.0")
        for name, dense in [("mlp.c_fc", wide), ("attn.c_proj", square)]
    }
    tensors = {f"{name}.weight": dense.T if name.startswith("h.") else dense for name, dense in layers.items()}
    tensors |= {f"{name}.bias": dense[:, 0] for name, dense in layers.items()}
    model = read_model(write_checkpoint(tmp_path, tensors, **config), "w4g32")
    for name, dense in layers.items():
        check_layer(model, f"{name}.weight", quantize(dense, "w4g32").dequantize())


@pytest.mark.parametrize("quantization", [{"bits": 4, "group_size": 64}, {"quant_method": None}])
def test_dense_weights_under_a_quantization_config_with_no_method(tmp_path, quantization):
    dense = RANDOM.normal(size=(8, 32)).astype(np.float32)
    tensors = {"up.weight": dense, "down.weight": dense, "down.weight_scale": np.float32([3])}
    model = read_model(write_checkpoint(tmp_path, tensors, quantization), "w4g32")
    check_layer(model, "up.weight", quantize(dense, "w4g32").dequantize())
    assert "weight_scale" in model.uncovered["down.weight"].reason


@pytest.mark.parametrize("format", ["w4g32", "Q4_K"])
def test_unused_rows_near_zero_are_read_with_or_without_the_rest(tmp_path, format):
    dense = RANDOM.normal(size=(128, 256)).astype(np.float32)
    dense[:32] *= 1e-19
    dense[64:] *= 1e-19
    tensors = {"lm_head.weight": dense, "tiny.weight": dense[64:]}
    model = read_model(write_checkpoint(tmp_path, tensors), format)
    check_layer(model, "lm_head.weight", quantize(dense, format).dequantize())
    with pytest.raises(TmacError, match="-f32"):  # here nothing would be left
        model["tiny.weight"]


@pytest.mark.parametrize(
    ("config", "changes", "cause"),
    [
        (GPTQ | {"bits": 2}, {}, "'proj.qweight' has shape"),
        (GPTQ | {"group_size": 64}, {}, "proj.qweight.*groups of 64"),
        (GPTQ | {"group_size": 64}, {"proj.g_idx": None}, "'proj.scales' has shape"),
        (GPTQ | {"bits": 5}, {}, "only at 2, 3, 4 and 8"),
        (GPTQ | {"bits": "4"}, {}, "'bits' is '4'"),
        (GPTQ | {"desc_act": True}, {"proj.g_idx": None}, "no g_idx"),
        (GPTQ | {"checkpoint_format": "marlin"}, {}, "config.json.*marlin"),
        (GPTQ | {"dynamic": {"(": {}}}, {}, "not a regular expression"),
        (GPTQ, {"proj.qzeros": None}, "'proj.qzeros', which is missing"),
        (GPTQ, {"proj.bias": np.ones(3, np.float16)}, "'proj.bias' has shape"),
        (GPTQ, {"proj.g_idx": np.zeros(160, np.int32)}, "g_idx"),
        (AWQ, {}, "'proj.scales' has shape"),
        (AWQ | {"version": "gemv"}, {}, "only gemm"),
        ({"quant_method": "hqq"}, {}, "config.json.*hqq"),
        (None, {}, "proj.qweight.*no config"),
        ({"bits": 4}, {}, "proj.qweight.*no config beside it gives a quant_method"),
    ],
)
def test_a_config_that_contradicts_its_tensors(tmp_path, config, changes, cause):
    tensors = gptq_tensors(known(4, 32, zero=8)) | changes
    write_checkpoint(tmp_path, {name: tensor for name, tensor in tensors.items() if tensor is not None}, config)
    with pytest.raises(TmacError, match=cause) as raised:
        read_model(tmp_path)
    assert str(raised.value).startswith(str(tmp_path))
