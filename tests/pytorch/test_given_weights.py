"""Weights from a checkpoint or a bundle find their modules as transformers would find them."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import FORMAT, TOKENS, assert_close, logits, pair, rounded, tiny
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import Chunk, PermuteForRope, Transpose, WeightConverter

import tmac_codegen as tmac
from tmac_codegen.pytorch import operators
from tmac_codegen.runtime import Library

pytestmark = pytest.mark.filterwarnings("error:.*stay dense")


def checkpoint(model, folder):
    model.save_pretrained(folder)
    return tmac.read_model(folder, FORMAT)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "t5", "mixtral"])
def test_a_checkpoints_weights(kind, tmp_path):
    model = tiny(kind)
    (expected, names), weights = rounded(model), checkpoint(model, tmp_path)
    for name in names:  # so that only the checkpoint can give the right answer
        for key, values in list((module := model.get_submodule(name)).named_parameters()):
            setattr(module, key, values if name == "lm_head" else torch.nn.Parameter(torch.zeros_like(values)))
    assert tmac.swap_linear_layers(model, weights) == names
    assert_close(logits(model), logits(expected))


def test_a_base_models_checkpoint_fits_a_model_with_a_head_and_the_other_way(tmp_path):
    model = tiny("gpt2")
    expected, names = rounded(model)
    assert tmac.swap_linear_layers(model, checkpoint(model.transformer, tmp_path / "base"), "lm_head") == names[:-1]
    base = tiny("gpt2").transformer
    assert len(tmac.swap_linear_layers(base, checkpoint(tiny("gpt2"), tmp_path / "whole"))) == len(names) - 1
    assert_close(base(TOKENS)[0], expected.transformer(TOKENS)[0])


def test_a_multimodal_checkpoint_whose_names_transformers_changes(tmp_path):
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision), text_config=tiny("llama").config
    )
    model = transformers.LlavaForConditionalGeneration(config).eval()
    (expected, names), weights = rounded(model), checkpoint(model, tmp_path)
    assert not set(weights) & set(model.state_dict())
    assert tmac.swap_linear_layers(model, weights) == names
    assert_close(logits(model), logits(expected))


def converted_llama(name, converter):
    register_checkpoint_conversion_mapping(name, [converter])
    model = tiny("llama")
    model.__class__ = type(name, (type(model),), {})
    return model


def test_a_matrix_that_transformers_splits_and_permutes(tmp_path):
    operations = [Chunk(0), PermuteForRope(permute_layer_names=["q_proj", "k_proj"])]
    targets = [f"self_attn.{part}_proj" for part in "qkv"]
    model = converted_llama("SplitLlamaForCausalLM", WeightConverter("self_attn.qkv", targets, operations))
    (expected, names), weights = rounded(model), checkpoint(model, tmp_path)
    assert weights.layers["model.layers.0.self_attn.qkv.weight"].outputs == 192
    assert tmac.swap_linear_layers(model, weights) == names
    assert_close(logits(model), logits(expected))


def test_a_square_matrix_that_transformers_transposes_is_refused(tmp_path):
    model = converted_llama("TurnedLlamaForCausalLM", WeightConverter("turned.weight", "o_proj.weight", [Transpose()]))
    with pytest.raises(tmac.TmacError, match=r"o_proj\.weight .* rearranges their inputs"):
        tmac.swap_linear_layers(model, checkpoint(model, tmp_path))


def test_the_halves_of_a_fused_expert_may_differ_in_order_and_zero_point(tmp_path):
    model = tiny("mixtral")
    expected, weights = rounded(model)[0], dict(checkpoint(model, tmp_path))
    order = np.r_[32:64, 0:32]
    for name, given in weights.items():
        if name.endswith("w3.weight"):  # the same values, written another way
            weights[name] = tmac.QuantizedWeights(
                15 - given.codes[:, order], -given.scales[:, ::-1], 4, 32, 7, order=order
            )
    tmac.swap_linear_layers(model, weights)
    assert_close(logits(model), logits(expected))


def test_stacked_experts_are_numbered():
    model = tiny("gpt_oss")
    expected, block = rounded(model)[0].model.layers[0].mlp, model.model.layers[0].mlp
    weights = {
        f"experts.{name}.{number}": tmac.quantize(matrix.T, FORMAT)
        for name in ("gate_up_proj", "down_proj")
        for number, matrix in enumerate(getattr(block.experts, name))
    }
    assert tmac.swap_linear_layers(block, weights) == ["experts"]
    x = torch.randn(1, 9, 64)
    assert_close(block(x)[0], expected(x)[0])


@pytest.mark.parametrize("lacking", [".3.w1.", ".3.w", ".w3.", ".w2."])
def test_missing_experts_are_an_error(lacking, tmp_path):
    model = tiny("mixtral")
    weights = {name: given for name, given in checkpoint(model, tmp_path).items() if lacking not in name}
    with pytest.raises(tmac.TmacError, match=r"model\.layers\.0\.mlp\.experts"):
        tmac.swap_linear_layers(model, weights)


def test_a_bundles_layers_run_on_its_kernels(tmp_path, monkeypatch):
    model = tiny("mixtral")
    expected, names = rounded(model)
    bundle = tmac.export(checkpoint(model, tmp_path / "model"), tmp_path / "out", weights=True)
    layers = Library(bundle).load_model(tmp_path / "out/weights.safetensors")
    monkeypatch.delattr(operators, "library_for")
    assert tmac.swap_linear_layers(model, layers) == names
    assert_close(logits(model), logits(expected))


def test_a_layer_brings_its_bias():
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False)), torch.randn(3, 64)
    layer = tmac.linear(tmac.quantize(model[0].weight, FORMAT), np.arange(64))
    tmac.swap_linear_layers(model, {"0.weight": layer})
    torch.testing.assert_close(model(x), torch.from_numpy(layer(x)))


def test_weights_that_match_nothing_are_an_error_unless_skipped():
    model = pair()
    weights = {f"{number}.weight": tmac.quantize(model[number].weight, FORMAT) for number in (0, 2)}
    weights["draft.head.weight"] = weights["0.weight"]
    with pytest.raises(tmac.TmacError, match=r"1 of the given weights match nothing .*'draft\.head\.weight'"):
        tmac.swap_linear_layers(model, weights)
    assert tmac.swap_linear_layers(model, weights, skip="draft") == ["0", "2"]


def checkpoint_with(model, folder, name):
    model.save_pretrained(folder)
    save_file(load_file(folder / "model.safetensors") | {name: torch.ones(64)}, folder / "model.safetensors")
    return tmac.read_model(folder, FORMAT)


@pytest.mark.parametrize("name", ["mlp.act.scales", "mlp.up_proj.rms_norm.weight", "mlp.up_proj.pre_quant_scale"])
def test_a_tensor_that_nothing_would_use_is_an_error_unless_skipped(name, tmp_path):
    model, name = tiny("llama"), f"model.layers.0.{name}"
    (expected, names), weights = rounded(model), checkpoint_with(model, tmp_path, name)
    with pytest.raises(tmac.TmacError, match=f"nothing in the swapped model would use '{name}', so"):
        tmac.swap_linear_layers(model, weights)
    assert tmac.swap_linear_layers(model, weights, skip=name) == names
    assert_close(logits(model), logits(expected))


@pytest.mark.parametrize("name", ["attention.rotary_emb.inv_freq", "attention.masked_bias", "attention.bias"])
def test_constants_that_transformers_once_saved_are_ignored(name, tmp_path):
    model = tiny("gpt_neox")
    names, weights = rounded(model)[1], checkpoint_with(model, tmp_path, f"gpt_neox.layers.0.{name}")
    assert tmac.swap_linear_layers(model, weights) == names


def ternary_checkpoint(model, folder, **settings):
    """Its head is dense, and so uncovered."""
    model.save_pretrained(folder)
    settings |= {"quant_method": "bitnet", "linear_class": "autobitlinear", "quantization_mode": "online"}
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return tmac.read_model(folder)


def test_a_base_model_needs_no_dense_head(tmp_path):
    model = tiny("llama")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight + 1)
    weights = ternary_checkpoint(model, tmp_path)
    assert "lm_head.weight" in weights.uncovered
    assert len(tmac.swap_linear_layers(model.model, weights)) == 7


def test_a_checkpoint_with_rotated_layers_is_refused(tmp_path):
    model = tiny("llama")
    with pytest.raises(tmac.TmacError, match=r"would use 'model\.layers\.0\.mlp\.down_proj\.weight', so"):
        tmac.swap_linear_layers(model, ternary_checkpoint(model, tmp_path, rotation="hadamard"))


def test_much_left_dense_is_said():
    model = pair()
    with pytest.warns(UserWarning, match="50% .* stay dense.*'2.weight'"):
        tmac.swap_linear_layers(model, {"0.weight": tmac.quantize(model[0].weight, FORMAT)})


def test_weights_of_the_wrong_shape_leave_the_model_unchanged():
    model = pair()
    weights = tmac.quantize(model[0].weight, FORMAT)
    with pytest.raises(tmac.TmacError, match=r"2 is \(64, 128\), but .* \(128, 64\)"):
        tmac.swap_linear_layers(model, {"0.weight": weights, "2.weight": weights})
    assert type(model[0]) is torch.nn.Linear
