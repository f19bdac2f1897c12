"""`from_pretrained`, and swapping a BitNet model that transformers has loaded."""

import numpy as np
import pytest
import torch
import transformers
from tiny_checkpoints import TOKENS, bitnet, first_bitnet, gptq, mlx, tiny
from tiny_models import assert_close, logits

import tmac_codegen as tmac
from tmac_codegen.pytorch import loading


def dense_twin(model, folder):
    return transformers.AutoModelForCausalLM.from_pretrained(model.write(folder / "dense", dense=True))


def with_quantised_embedding():
    model = tiny("Qwen3", mlx(4))
    parts, dense = mlx(4)[1](np.random.default_rng(0), TOKENS, 128)
    model.tensors |= {f"model.embed_tokens.{part}": values for part, values in parts.items()}
    model.dense["model.embed_tokens.weight"] = dense.astype(np.float32)
    return model


CASES = {
    "biases and act-order": lambda: tiny("Qwen2", gptq(4, act_order=True)),
    "experts": lambda: tiny("Mixtral", gptq(4)),
    "a quantised embedding": with_quantised_embedding,
    "squared ReLU": lambda: tiny("BitNet", bitnet(), hidden_act="relu2"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_loads_without_ever_being_dense(case, tmp_path, monkeypatch):
    def swap(model, *arguments):
        sizes.extend(values.untyped_storage().nbytes() for name, values in model.named_parameters() if is_matrix(name))
        return tmac.swap_linear_layers(model, *arguments)

    def is_matrix(name):
        return name.endswith(("proj", "proj.weight"))

    sizes, checkpoint = [], CASES[case]()
    monkeypatch.setattr(loading, "swap_linear_layers", swap)
    model = tmac.from_pretrained(checkpoint.write(tmp_path / "checkpoint"))
    assert set(sizes) == {4}
    assert not model.training
    assert_close(logits(model), logits(dense_twin(checkpoint, tmp_path)), 2e-3)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), logits(model))


def test_the_first_bitnet_models_load_without_their_own_code(tmp_path):
    folder = first_bitnet().write(tmp_path / "checkpoint")
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3, "eos_token_id": 287}')
    model = tmac.from_pretrained(folder, torch.bfloat16)
    expected = logits(dense_twin(tiny("BitNet", bitnet("autobitlinear", "online")), tmp_path))
    assert_close(logits(model), expected.bfloat16(), 2e-3)
    assert model.generate(torch.tensor([[5, 6]])).shape == (1, 5)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("model.norm.weight", None, "no tensor of the config's shape for model.norm.weight"),
        ("model.norm.weight", np.ones(3, np.float32), "no tensor of the config's shape for model.norm.weight"),
        ("model.layers.0.mlp.act.scales", np.ones(3, np.float32), "would use 'model.layers.0.mlp.act.scales'"),
    ],
)
def test_a_checkpoint_that_is_not_its_configs_model_is_refused(name, values, message, tmp_path):
    model = tiny()
    model.tensors = {key: each for key, each in (model.tensors | {name: values}).items() if each is not None}
    with pytest.raises(tmac.TmacError, match=message):
        tmac.from_pretrained(model.write(tmp_path))


@pytest.mark.filterwarnings("ignore:.*stay dense")
@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("method", [("bitlinear",), ("autobitlinear",), ("autobitlinear", "online")], ids="-".join)
def test_a_loaded_bitnet_model_is_swapped_with_its_own_weights(method, given, tmp_path):
    checkpoint = tiny("BitNet", bitnet(*method))
    # Whatever dtype is asked for, transformers leaves some of these models' tensors in their file's.
    checkpoint.tensors |= {name: values for name, values in checkpoint.dense.items() if "proj" not in name}
    folder = checkpoint.write(tmp_path / "checkpoint")
    with torch.compiler.set_stance("force_eager"):  # transformers would compile its unpacking
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert len(tmac.swap_linear_layers(model, tmac.read_model(folder) if given else "w4g32", skip="lm_head")) == 7
    expected = checkpoint.dense["model.layers.0.mlp.up_proj.weight"]
    np.testing.assert_allclose(model.model.layers[0].mlp.up_proj.weight + 0, expected, rtol=1e-6)
    assert_close(logits(model), logits(dense_twin(checkpoint, tmp_path)), 2e-3)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), logits(model))
