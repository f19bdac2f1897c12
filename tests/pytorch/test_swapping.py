"""A swapped model computes what its dequantised weights do."""

import copy
import weakref

import numpy as np
import pytest
import torch
from tiny_models import (
    FORMAT,
    SETTINGS,
    TOKENS,
    assert_close,
    dequantised,
    logits,
    pair,
    rounded,
    swapped,
    swapped_pair,
    tiny,
)

import tmac_codegen as tmac
from tmac_codegen.pytorch import operators

pytestmark = pytest.mark.filterwarnings("error:.*stay dense")


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_swapped_model_agrees_with_its_dequantised_weights_and_generates(kind):
    model = tiny(kind)
    expected, names = rounded(model)
    dense = logits(model)
    assert tmac.swap_linear_layers(model, FORMAT) == names
    assert_close(logits(model), logits(expected))
    with pytest.raises(AssertionError):
        assert_close(logits(model), dense)
    assert model.generate(TOKENS, min_new_tokens=3, max_new_tokens=3, do_sample=False).shape[1] in (4, 10)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_each_token_meets_only_its_own_experts(kind):
    model = tiny(kind)
    model.model.layers[0].mlp.experts.down_proj[7] *= 1e-19  # one that training never used
    theirs = rounded(model)[0].model.layers[0].mlp.experts
    tmac.swap_linear_layers(model, FORMAT)
    ours = model.model.layers[0].mlp.experts
    routed = torch.randn(5, 64), torch.tensor([[11, 0], [3, 11], [0, 3], [7, 0], [11, 7]]), torch.rand(5, 2)
    assert_close(ours(*routed), theirs(*routed))


@pytest.mark.parametrize("kind", ["llama", "t5"])
@pytest.mark.parametrize("converted", ["before", "after"])
def test_bfloat16(kind, converted):
    model = tiny(kind).bfloat16()
    expected = logits(rounded(model)[0])
    tmac.swap_linear_layers(model if converted == "before" else model.float(), FORMAT)
    assert model.bfloat16().lm_head.weight.dtype == torch.bfloat16
    assert_close(logits(model), expected, 2e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
def test_autocast_gives_the_type_that_a_dense_layer_would(dtype, autocast):
    model, expected = swapped_pair().to(dtype), rounded(pair())[0].to(dtype)
    x = torch.randn(3, 64, dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", autocast):
        ours, theirs = model(x), expected(x)
        assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(x), ours)
    assert_close(ours, theirs)
    assert torch.autograd.grad(ours.sum(), x)[0].dtype == dtype


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "llama4_text", "jetmoe"])
def test_experts_under_autocast(kind):
    model, expected = swapped(kind), rounded(tiny(kind))[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(logits(model), logits(expected), 2e-3)


def test_a_tied_head_stays_swapped_and_its_embedding_dense():
    model, embedding = swapped("llama"), tiny("llama").model.embed_tokens.weight
    expected = logits(model)
    model.tie_weights()
    assert torch.equal(model.model.embed_tokens.weight, embedding)
    assert torch.equal(logits(model), expected)


def test_reading_a_weights_type_dequantises_nothing(monkeypatch):
    model = swapped("t5")
    monkeypatch.delattr(operators.Stack, "dequantize")
    assert logits(model).isfinite().all()


@pytest.mark.parametrize("padded", [False, True])
def test_pytorchs_own_encoder_runs_on_the_kernels(padded, monkeypatch):
    torch.manual_seed(0)
    model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), 1).eval()
    expected, x = rounded(model)[0], torch.randn(2, 5, 64)
    mask = torch.arange(5).expand(2, 5) > 3 if padded else None
    with pytest.warns(UserWarning, match="67% .* stay dense.*in_proj_weight"):
        tmac.swap_linear_layers(model, FORMAT)
    monkeypatch.delattr(operators.Stack, "dequantize")
    with torch.no_grad():
        assert_close(model(x, src_key_padding_mask=mask)[:, :4], expected(x, src_key_padding_mask=mask)[:, :4], 1e-5)


def test_a_weight_reads_as_its_dequantised_values():
    layer, expected = swapped_pair()[0], dequantised(pair()[0].weight)
    for _ in range(3):  # from the second read it is kept, and a result's owner may write to it
        assert torch.equal(layer.weight.clone().zero_() + layer.weight, expected)
    assert torch.equal(layer.weight.T[3], expected.T[3])
    assert torch.equal(layer.weight.data.reshape(-1)[5:9], expected.reshape(-1)[5:9])
    assert torch.equal(copy.deepcopy(layer.weight), expected)
    np.testing.assert_array_equal(layer.weight.detach().numpy(), expected.numpy())
    assert "weight=w4g32:128x64" in repr(layer)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight.data.zero_(),
        lambda weight: weight[0].copy_(torch.ones(64)),
        lambda weight: weight.chunk(2)[0].zero_(),
        lambda weight: weight.__setitem__(0, 1),
        lambda weight: setattr(weight, "data", torch.ones(128, 64)),
        torch.nn.init.normal_,
    ],
)
def test_a_write_to_a_weight_is_refused_rather_than_lost(write):
    with pytest.raises(tmac.TmacError, match="read-only"):
        write(swapped_pair()[0].weight)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_gradients_pass_through(kind):
    def gradient(model):
        embedding = model.get_input_embeddings().weight.requires_grad_()
        return torch.autograd.grad(logits(model).square().sum(), embedding)[0]

    assert_close(gradient(swapped(kind)), gradient(rounded(tiny(kind))[0]))


def test_hooks_and_sharing_survive_and_the_original_module_is_untouched():
    layer, x, calls = torch.nn.Linear(64, 64), torch.ones(64), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    model, dense = torch.nn.Sequential(layer, layer), layer(x)
    assert tmac.swap_linear_layers(model, FORMAT) == ["0", "1"]
    assert model[0] is model[1]
    assert model(x).numpy().shape == (64,)
    assert len(calls) == 3
    assert torch.equal(layer(x), dense)


def test_a_dropped_model_frees_its_weights():
    model = swapped_pair()
    stack = weakref.ref(operators.stack_of(model[0].weight_packed))
    del model
    assert stack() is None


def test_skipping_a_module_skips_all_inside_it():
    model = torch.nn.ModuleDict({"block": pair(), "block2": pair()})
    with pytest.raises(tmac.TmacError, match="no module 'blok'"):
        tmac.swap_linear_layers(model, FORMAT, skip=["blok"])
    assert tmac.swap_linear_layers(model, FORMAT, skip="block") == ["block2.0", "block2.2"]
    assert tmac.swap_linear_layers(model, FORMAT) == ["block.0", "block.2"]


def test_a_subclass_that_computes_something_else_stays_dense():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    with pytest.warns(UserWarning, match="50% .*'1.weight'"):
        assert tmac.swap_linear_layers(torch.nn.Sequential(torch.nn.Linear(64, 64), Doubled(64, 64)), FORMAT) == ["0"]


def test_weights_that_cannot_be_rounded_are_named_and_leave_the_model_unchanged():
    model = pair().requires_grad_(False)
    model[2].weight[0, 0] = torch.nan
    with pytest.raises(tmac.TmacError, match=r"2\.weight: there is a NaN"):
        tmac.swap_linear_layers(model, FORMAT)
    assert type(model[0]) is torch.nn.Linear


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_quantize_takes_tensors(dtype):
    weight = pair().to(dtype)[0].weight.T
    expected = tmac.quantize(weight.detach().double().numpy(), FORMAT)
    np.testing.assert_array_equal(tmac.quantize(weight, FORMAT).dequantize(), expected.dequantize())
