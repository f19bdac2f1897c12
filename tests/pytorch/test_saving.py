"""Copying, saving and loading a swapped model."""

import copy
import io
import re
from pathlib import Path

import pytest
import tiny_checkpoints
import torch
import transformers
from safetensors.torch import load_file
from tiny_models import FORMAT, TOKENS, assert_close, logits, pair, swapped, swapped_pair, tiny
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING

import tmac_codegen as tmac
from tmac_codegen import pytorch
from tmac_codegen.pytorch import operators

X = torch.linspace(-1, 1, 3 * 64).view(3, 64)
STORED = sorted(Path(__file__).parents[1].glob("stored/state_dicts/*"))  # frozen: add one, and never edit one


def through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda model: through_a_file(model, weights_only=False)])
def test_a_copy_outlives_its_original(copier):
    model = swapped("mixtral")
    expected, copied = logits(model), copier(model)
    model.lm_head.weight_packed.zero_()
    del model
    assert torch.equal(logits(copied), expected)


def test_a_state_dict_replaces_weights_of_another_format():
    saved, model = swapped_pair(1), swapped_pair(2, "w2g64z")
    model.load_state_dict(through_a_file(saved.state_dict()))
    assert torch.equal(model(X), saved(X))


def test_dense_weights_are_refused_unless_they_are_the_ones_that_were_swapped():
    model = swapped_pair(1)
    model.load_state_dict(pair(1).state_dict(), strict=False)
    assert torch.equal(model(X), swapped_pair(1)(X))
    for other in (pair(2)[0].weight, torch.ones(3, 64)):
        with pytest.raises(tmac.TmacError, match=r"0\.weight is swapped"):
            model.load_state_dict({"0.weight": other}, strict=False)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_state_dict_loads_into_a_dense_model(device):
    saved = swapped_pair(1)
    with torch.device(device):
        model = pair(2)
    pytorch.load_state_dict(model, through_a_file(saved.state_dict()), assign=device == "meta")
    assert torch.equal(model(X), saved(X))


def test_a_loaded_model_shares_no_memory_with_the_state_dict():
    state, model = swapped_pair(1).state_dict(), pair(2)
    pytorch.load_state_dict(model, state)
    for values in state.values():
        values.zero_()
    assert torch.equal(model(X), swapped_pair(1)(X))


def test_weights_overwritten_in_place_are_the_ones_used():
    model, other = swapped_pair(1), swapped_pair(2)
    for name, values in model.state_dict().items():
        values.copy_(other.state_dict()[name])
    assert torch.equal(model(X), other(X))


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.stem)
def test_a_state_dict_from_an_earlier_release_and_another_cpu(path):
    """Its layers were packed for ARM, and one has its inputs in another order."""
    state, model = load_file(path), pair()
    x, y, weight = (state.pop(name) for name in ("x", "y", "dense"))
    pytorch.load_state_dict(model, state)
    assert torch.equal(model[0].weight, weight)
    assert_close(model(x), y)
    assert operators.stack_of(model[0].weight_packed).in_place
    as_saved = torch.ops.tmac.product(x, state["0.weight_packed"], None, 128)  # as an exported graph would have it
    assert torch.equal(as_saved + model[0].bias, model[0](x))


def changed(packed, place, value):
    packed = packed.clone()
    packed[place] = value
    return packed


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda packed: packed[:-1], "truncated or damaged"),
        (lambda packed: changed(packed, -9, ~packed[-9]), "truncated or damaged"),
        (lambda packed: changed(packed, 16, 3), "truncated or damaged"),
        (lambda packed: changed(packed, 8, 2), "format version 2.*upgrade"),
        (lambda packed: packed[:0], "not the packed weights"),
        (lambda packed: packed.half(), "not torch.float16"),
        (lambda _: swapped_pair()[2].weight_packed, r"is \(128, 64\)"),
    ],
)
def test_bad_weights_in_a_state_dict_are_named(damage, message):
    model = swapped_pair()
    expected, state = model(X), model.state_dict()
    with pytest.raises(tmac.TmacError, match=rf"0\.weight_packed.*{message}"):
        model.load_state_dict(state | {"0.weight_packed": damage(state["0.weight_packed"])})
    assert torch.equal(model(X), expected)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "mamba", "mixtral", "gpt_oss"])
def test_save_pretrained_and_from_pretrained(kind, tmp_path):
    tiny(kind).save_pretrained(tmp_path / "dense")
    model = type(tiny(kind)).from_pretrained(tmp_path / "dense")  # which remembers how it renamed the tensors
    tmac.swap_linear_layers(model, FORMAT)
    expected = logits(model)
    for folder in (tmp_path / "first", tmp_path / "again"):
        model.save_pretrained(folder, max_shard_size="30KB")
        model, report = type(model).from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        assert torch.equal(logits(model), expected)


def test_a_saved_model_loads_as_its_base_and_in_another_type(tmp_path):
    model = swapped("llama")
    model.save_pretrained(tmp_path)
    base = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert_close(base(TOKENS)[0], model.model(TOKENS)[0].bfloat16())


def test_a_module_with_two_names_is_saved(tmp_path):
    model = tiny("llama")
    model.model.layers[0].mlp.up_proj = model.model.layers[0].mlp.gate_proj
    tmac.swap_linear_layers(model, FORMAT)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path)), logits(model))


def test_without_our_import_transformers_stops_and_gives_no_random_model(tmp_path, monkeypatch):
    swapped("llama").save_pretrained(tmp_path)
    monkeypatch.delitem(AUTO_QUANTIZATION_CONFIG_MAPPING, "tmac")
    monkeypatch.delitem(AUTO_QUANTIZER_MAPPING, "tmac")
    with pytest.raises(RuntimeError, match="mismatched"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_the_manuals_snippets(tmp_path, monkeypatch):
    """On a tiny model, in a folder that has the real one's name."""
    monkeypatch.chdir(tmp_path)
    tiny("llama").save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tiny_checkpoints.tiny().write(tmp_path / "checkpoint")
    page, names = Path(__file__).parents[2] / "docs/pytorch.md", {}
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(code, names)
    assert torch.equal(logits(names["model"]), logits(names["loaded"]))
    assert "weight=" in repr(names["loaded"].lm_head)
