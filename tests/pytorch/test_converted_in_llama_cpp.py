"""Converted checkpoints in a real llama.cpp, whose prefix is $LLAMA_CPP, beside their dense twins in transformers."""

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tiny_checkpoints import bitnet, floats4, gptq, mlx, tiny
from tools import path_from, run

import tmac_codegen as tmac

pytestmark = pytest.mark.oracle
TEXT = "ther a her 12, there; é and 1212 other things that a model may read"
CASES = {
    "Llama, 2 bits": lambda: tiny("Llama", gptq(2)),
    "Llama, ternary": lambda: tiny("Llama", bitnet()),
    "Mistral": lambda: tiny("Mistral", gptq(3), spelled=True),
    "Mixtral": lambda: tiny("Mixtral", gptq(4, symmetric=True), spelled=True),
    "Qwen2": lambda: tiny("Qwen2", floats4("mxfp4")),
    "Qwen2Moe": lambda: tiny("Qwen2Moe", gptq(4)),
    "Qwen3": lambda: tiny("Qwen3", floats4("nvfp4")),
    "Qwen3Moe": lambda: tiny("Qwen3Moe", mlx(4)),
    "BitNet": lambda: tiny("BitNet", bitnet("autobitlinear", "online")),
}


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_gives_the_tokens_and_logits_that_transformers_does(case, tmp_path):
    program, model = path_from("LLAMA_CPP") / "bin/llama-debug", CASES[case]()
    file = tmac.convert(model.write(tmp_path / "checkpoint"), tmp_path / "model.gguf").path
    options = ["--save-logits", "--logits-output-dir", tmp_path, "--threads", "1", "--device", "none"]
    run(program, "--model", file, "--prompt", TEXT, *options, errors="replace")  # it prints tokens of one byte

    tokens = tokenizers.Tokenizer.from_file(str(tmp_path / "checkpoint/tokenizer.json")).encode(TEXT).ids
    assert np.fromfile(tmp_path / "llamacpp-model-tokens.bin", np.int32).tolist() == tokens
    dense = transformers.AutoModelForCausalLM.from_pretrained(model.write(tmp_path / "dense", dense=True))
    with torch.no_grad():
        expected = dense(torch.tensor([tokens])).logits[0, -1].numpy()
    error = np.fromfile(tmp_path / "llamacpp-model.bin", np.float32) - expected
    assert np.square(error).sum() < 1e-3 * np.square(expected).sum()  # llama.cpp rounds activations to 8 bits
