"""`convert`, judged by the gguf package. tests/pytorch runs the files in llama.cpp, beside transformers."""

import errno
import json
import re

import gguf
import numpy as np
import pytest
from tiny_checkpoints import TEMPLATE, TOKENS, bitnet, first_bitnet, floats4, gptq, mlx, tiny

import tmac_codegen as tmac
from tmac_codegen.cli import main

BLOCK = "model.layers.0"
DOWN = f"{BLOCK}.mlp.down_proj"


def converted(model, folder, **options):
    result = tmac.convert(model.write(folder / "in"), folder / "out.gguf", **options)
    return gguf.GGUFReader(result.path)


def tensor(file, name):
    return next(each for each in file.tensors if each.name == name)


def values(file, name):
    found = tensor(file, name)
    return gguf.dequantize(found.data, found.tensor_type)


@pytest.mark.parametrize(
    ("method", "type_name"),
    [
        (gptq(2), "Q4_0"),
        (gptq(2, symmetric=True), "Q4_0"),
        (gptq(3, 128), "Q4_0"),
        (gptq(4, 32, symmetric=True), "Q4_0"),
        (gptq(4), "Q5_0"),
        (gptq(8, symmetric=True), "Q8_0"),
        (mlx(3), "Q4_1"),
        (mlx(5), "Q5_1"),
        (floats4("mxfp4"), "MXFP4"),
        (bitnet("autobitlinear"), "TQ2_0"),
    ],
)
def test_every_weight_keeps_its_value(method, type_name, tmp_path):
    model = tiny("Llama", method, intermediate_size=256)
    file = converted(model, tmp_path)
    assert tensor(file, "blk.0.ffn_down.weight").tensor_type.name == type_name
    for ours, theirs in (
        ("blk.0.ffn_down", DOWN),
        ("blk.0.ffn_up", f"{BLOCK}.mlp.up_proj"),
        ("token_embd", "model.embed_tokens"),
    ):
        np.testing.assert_array_equal(values(file, f"{ours}.weight"), model.dense[f"{theirs}.weight"])


@pytest.mark.parametrize("model", [tiny("Llama", bitnet()), tiny("Qwen3", floats4("nvfp4")), first_bitnet()])
def test_a_scale_for_the_whole_matrix_has_a_tensor_of_its_own(model, tmp_path):
    file = converted(model, tmp_path)
    product = values(file, "blk.0.ffn_down.weight") * values(file, "blk.0.ffn_down.scale")
    np.testing.assert_allclose(product, model.dense[f"{DOWN}.weight"], rtol=2e-7)


def test_llamas_heads_are_interleaved_whatever_the_rows_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("tmac_codegen.converting.tensors._WEIGHTS_AT_ONCE", 1)
    model = tiny("Llama", head_dim=48, num_attention_heads=4, num_key_value_heads=2)
    bias = model.tensors[f"{BLOCK}.self_attn.q_proj.bias"] = np.arange(192, dtype=np.float16)
    file = converted(model, tmp_path)
    order = [48 * head + 24 * half + pair for head in range(4) for pair in range(24) for half in range(2)]
    np.testing.assert_array_equal(
        values(file, "blk.0.attn_q.weight"), model.dense[f"{BLOCK}.self_attn.q_proj.weight"][order]
    )
    np.testing.assert_array_equal(values(file, "blk.0.attn_q.bias"), bias[order])


def test_mlxs_stacked_experts_are_the_same_as_separate_ones(tmp_path):
    model = tiny("Qwen3Moe", mlx(4))
    separate = converted(model, tmp_path / "separate")
    for first in [name for name in model.tensors if ".experts.0." in name]:
        experts = [model.tensors.pop(first.replace("experts.0", f"experts.{expert}")) for expert in range(3)]
        model.tensors[first.replace("experts.0", "switch_mlp")] = np.stack(experts)
    stacked, name = converted(model, tmp_path / "stacked"), "blk.0.ffn_up_exps.weight"
    np.testing.assert_array_equal(values(stacked, name), values(separate, name))
    np.testing.assert_array_equal(values(stacked, name)[2], model.dense[f"{BLOCK}.mlp.experts.2.up_proj.weight"])


def test_tensors_that_change_nothing_are_left_out_and_floats_are_no_wider_than_they_need(tmp_path):
    model = tiny("Qwen3")
    model.tensors["lm_head.weight"] = model.tensors["model.embed_tokens.weight"] = model.dense[
        "model.embed_tokens.weight"
    ]
    model.tensors[f"{DOWN}.bias"] = np.zeros(128, np.float16)
    model.tensors[f"{BLOCK}.self_attn.rotary_emb.inv_freq"] = np.ones(16, np.float32)
    file = converted(model, tmp_path)
    assert not [each.name for each in file.tensors if re.search("^output.weight|bias|freq", each.name)]
    assert tensor(file, "token_embd.weight").n_bytes == 2 * TOKENS * 128
    np.testing.assert_array_equal(values(file, "token_embd.weight"), model.dense["model.embed_tokens.weight"])


def test_the_command_writes_the_tokenizer_and_a_context_within_the_sliding_window(tmp_path, capsys):
    folder, output = tiny("Mistral").write(tmp_path / "a modèl"), tmp_path / "a modèl.gguf"
    assert main(["convert", str(folder), "-o", str(output)]) == 0
    assert "Every weight has the checkpoint's value" in capsys.readouterr().out
    fields = {name: field.contents() for name, field in gguf.GGUFReader(output).fields.items()}
    assert fields["tokenizer.chat_template"] == TEMPLATE
    assert (fields["tokenizer.ggml.pre"], fields["tokenizer.ggml.eos_token_id"]) == ("smollm", 1)
    assert len(fields["tokenizer.ggml.tokens"]) == TOKENS
    assert fields["llama.context_length"] == 128


def test_scales_are_rounded_only_on_request_and_the_error_is_the_true_one(tmp_path):
    model = tiny("Llama", gptq(4, real=np.float32))
    with pytest.raises(tmac.TmacError, match=r"q_proj.*float16.*NMSE of \d.\de-08.*--round-scales"):
        converted(model, tmp_path)
    result = tmac.convert(tmp_path / "in", tmp_path / "out.gguf", round_scales=True)
    exact = model.dense[f"{DOWN}.weight"].astype(float)
    error = np.square(values(gguf.GGUFReader(result.path), "blk.0.ffn_down.weight") - exact).sum()
    assert result.rounded["blk.0.ffn_down.weight"] == pytest.approx(error / np.square(exact).sum(), rel=0.01)


def changed(model, tensors=(), tokenizer=()):
    model.tensors = {name: value for name, value in (model.tensors | dict(tensors)).items() if value is not None}
    model.tokenizer |= dict(tokenizer)
    return model


ONES = np.ones(128, np.float16)
REFUSED = {
    r"act-order.*NMSE of \d": lambda: tiny("Llama", gptq(4, act_order=True)),
    r"no GGUF type holds w4g16z.*NMSE of \d": lambda: tiny("Llama", gptq(4, 16)),
    "no GGUF type holds w8g64z": lambda: tiny("Llama", gptq(8)),
    "no GGUF type holds w6g64o": lambda: tiny("Llama", mlx(6)),
    "float16 ends at 65504": lambda: tiny("Llama", gptq(4, real=np.float32, size=1e7)),
    "global scale": lambda: tiny("Qwen3Moe", floats4("nvfp4")),
    "architecture is GemmaForCausalLM": lambda: tiny(architectures=["GemmaForCausalLM"]),
    "hidden_act is 'relu2'": lambda: tiny("BitNet", bitnet(), hidden_act="relu2"),
    "norm_topk_prob is False": lambda: tiny("Qwen3Moe", norm_topk_prob=False),
    "RoPE's type is 'longrope'": lambda: tiny(rope_scaling={"type": "longrope"}),
    "partial_rotary_factor is 0.5": lambda: tiny(partial_rotary_factor=0.5),
    "'rms_norm_eps' is 'small'": lambda: tiny(rms_norm_eps="small"),
    "no tensor for blk.1.attn_norm": lambda: tiny(num_hidden_layers=2),
    r"has shape \(288, 128\), but the config needs \(300, 128\)": lambda: tiny(vocab_size=300),
    r"4 matrices, but it has those numbered \[0, 1, 2\]": lambda: changed(
        tiny("Qwen3Moe", num_experts=4), {f"{BLOCK}.mlp.gate.weight": np.ones((4, 128), np.float16)}
    ),
    "no place for '.*act.scales'": lambda: changed(tiny(), {f"{BLOCK}.mlp.act.scales": ONES}),
    "no place for '.*down_proj.bias'": lambda: changed(tiny("Qwen3"), {f"{DOWN}.bias": ONES}),
    "no place for 'lm_head.weight'": lambda: tiny("BitNet", bitnet(), tie_word_embeddings=False),
    "no lm_head.weight": lambda: changed(tiny("Mistral"), {"lm_head.weight": None}),
    "cuts text into words by .*Whitespace": lambda: changed(tiny(), (), {"pre_tokenizer": {"type": "Whitespace"}}),
    "through Lowercase": lambda: changed(tiny(), (), {"normalizer": {"type": "Lowercase"}}),
    "tokenizer's files are damaged": lambda: changed(tiny(), (), {"model": []}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_exact_is_refused_and_loses_nothing(message, tmp_path):
    (tmp_path / "out.gguf").write_text("earlier")
    with pytest.raises(tmac.TmacError, match=message):
        converted(REFUSED[message](), tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out.gguf"]
    assert (tmp_path / "out.gguf").read_text() == "earlier"


def test_a_rotated_checkpoint_is_refused(tmp_path):
    folder = tiny().write(tmp_path)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"]["rotation"] = "hadamard"
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(tmac.TmacError, match="stored rotated"):
        tmac.convert(folder, tmp_path / "out.gguf")


def test_a_full_disk_leaves_no_file(tmp_path):
    def fill(name, done, total):
        if 2 * done > total:
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match=r"No space.*out\.gguf"):
        converted(tiny(), tmp_path, progress=fill)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_the_checkpoint_cannot_be_the_output(tmp_path):
    with pytest.raises(tmac.TmacError, match=r"ends in \.gguf"):
        tmac.convert(tiny().write(tmp_path), tmp_path / "model.safetensors")
