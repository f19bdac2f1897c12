import copy

import pytest

import tmac_codegen as tmac

pytestmark = pytest.mark.oracle
FORMAT = "w2g128z"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["llama", "qwen2", "gpt2"])
def model(request, torch):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 200, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {} if request.param == "gpt2" else {"intermediate_size": 192, "num_key_value_heads": 1}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(request.param, **sizes, **tokens, tie_word_embeddings=True)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.3)
    return model


def rounded(torch, model):
    """A copy whose linear layers hold the dequantised weights, and their names. The embedding stays as it was."""
    model, names = copy.deepcopy(model), []
    for name, module in model.named_modules():
        if (kind := type(module).__name__) in ("Linear", "Conv1D"):
            dense = module.weight.T if kind == "Conv1D" else module.weight
            values = torch.from_numpy(tmac.quantize(dense.float().numpy(), FORMAT).dequantize()).to(dense.dtype)
            module.weight = torch.nn.Parameter(values.T if kind == "Conv1D" else values, requires_grad=False)
            names.append(name)
    return model, names


@pytest.mark.parametrize("source", ["float32", "bfloat16", "file"])
def test_a_swapped_model_agrees_with_its_dequantised_weights_and_generates(torch, model, tmp_path, source):
    weights = FORMAT
    if source == "file":
        model.save_pretrained(tmp_path)
        weights = tmac.read_model(tmp_path, FORMAT)
    else:
        model.to(getattr(torch, source))
    expected, names = rounded(torch, model)
    assert tmac.swap_linear_layers(model, weights) == names
    tokens = torch.arange(1, 15).reshape(2, 7)
    ours, theirs = model(tokens).logits, expected(tokens).logits
    assert ours.dtype == theirs.dtype
    assert (ours - theirs).float().square().sum() < 1e-3 * theirs.float().square().sum()
    assert model.generate(tokens, min_new_tokens=4, max_new_tokens=4, do_sample=False).shape == (2, 11)


def test_skipping_a_module_skips_all_inside_it(torch):
    def pair():
        return torch.nn.Sequential(torch.nn.Linear(128, 8), torch.nn.Linear(8, 8))

    model = torch.nn.ModuleDict({"block": pair(), "block2": pair()})
    with pytest.raises(tmac.TmacError, match="no module 'blok'"):
        tmac.swap_linear_layers(model, FORMAT, skip=["blok"])
    assert tmac.swap_linear_layers(model, FORMAT, skip="block") == ["block2.0", "block2.1"]


def test_weights_of_the_wrong_shape_leave_the_model_unchanged(torch):
    model = torch.nn.Sequential(torch.nn.Linear(128, 8), torch.nn.Linear(8, 8))
    weights = tmac.quantize(model[0].weight.detach().numpy(), FORMAT)
    with pytest.raises(tmac.TmacError, match=r"1 is \(8, 8\)"):
        tmac.swap_linear_layers(model, {"0.weight": weights, "1.weight": weights})
    assert type(model[0]) is torch.nn.Linear
