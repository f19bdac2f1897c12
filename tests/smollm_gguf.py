"""SmolLM2-135M-Instruct as an F16 GGUF file, written with numpy alone."""

import json

import gguf
import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)
import numpy as np
from safetensors.numpy import load_file


def write(folder, path, making):
    """`making` is examples/random_gguf.py. Returns the model's shape."""
    config = json.loads((folder / "config.json").read_bytes())
    keys = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    shape = making.Shape(*(config[key] for key in keys.split()))
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.feed_forward)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.key_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    _add_vocabulary(writer, folder, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.layers)
    for name, values in load_file(folder / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = _with_pairs_side_by_side(values, shape.hidden // shape.heads)
        writer.add_tensor(names.get_name(name, [".weight"]), values.astype("f2" if values.ndim == 2 else "f4"))
    making.finish(writer)
    return shape


def _with_pairs_side_by_side(rows, head_size):
    """The checkpoint rotates a head's row i with row i + head_size / 2, and llama.cpp each row with the next."""
    place = np.arange(len(rows))
    within = place % head_size
    return rows[place - within + within // 2 + within % 2 * (head_size // 2)]


def _add_vocabulary(writer, folder, config):
    numbers = json.loads((folder / "vocab.json").read_bytes())
    _version, *merges = (folder / "merges.txt").read_text(encoding="utf-8").splitlines()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(numbers, key=numbers.get))
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
