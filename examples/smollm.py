"""SmolLM2-135M-Instruct's linear layers, with the activations that each meets on a short text. It needs numpy alone."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "the river ran past the old mill and under a stone bridge where children came in summer to watch the fish "
    "and in winter the water was so hard that the farmers could drive their horses across it to market"
)


def download() -> Path:
    files = ["config.json", "vocab.json", "merges.txt", "model.safetensors"]
    return Path(snapshot_download(MODEL, allow_patterns=files))


def layers_with_activations(folder: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Runs the model, and returns each linear layer's dense weights and inputs by the weights' name."""
    config, vocabulary = (json.loads((folder / name).read_bytes()) for name in ("config.json", "vocab.json"))
    tensors = {name: values.astype(np.float32) for name, values in load_file(folder / "model.safetensors").items()}
    tokens = [vocabulary[f"Ġ{word}"] for word in TEXT.split()]  # each of these words is one token
    heads, count, seen = config["num_attention_heads"], len(tokens), {}
    width = config["hidden_size"] // heads
    turns = np.exp(1j * np.outer(np.arange(count), config["rope_theta"] ** -np.arange(0, 1, 2 / width)))

    def linear(name: str, x: np.ndarray) -> np.ndarray:
        seen[f"{name}.weight"] = tensors[f"{name}.weight"], x.astype(np.float32)
        return x @ tensors[f"{name}.weight"].T

    def norm(name: str, x: np.ndarray) -> np.ndarray:
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + config["rms_norm_eps"]) * tensors[f"{name}.weight"]

    def by_head(x: np.ndarray) -> np.ndarray:
        split = x.reshape(count, -1, width).transpose(1, 0, 2)
        return split.repeat(heads // len(split), 0)

    def rotated(x: np.ndarray) -> np.ndarray:
        return (x[..., : width // 2] + 1j * x[..., width // 2 :]) * turns

    state = tensors["model.embed_tokens.weight"][tokens]
    for block in (f"model.layers.{number}" for number in range(config["num_hidden_layers"])):
        x = norm(f"{block}.input_layernorm", state)
        q, k, v = (by_head(linear(f"{block}.self_attn.{part}_proj", x)) for part in "qkv")
        scores = (rotated(q) @ rotated(k).conj().transpose(0, 2, 1)).real / width**0.5
        scores = np.where(np.tri(count, dtype=bool), scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = shares / shares.sum(-1, keepdims=True) @ v
        state = state + linear(f"{block}.self_attn.o_proj", mixed.transpose(1, 0, 2).reshape(count, -1))
        x = norm(f"{block}.post_attention_layernorm", state)
        gate, up = (linear(f"{block}.mlp.{part}_proj", x) for part in ("gate", "up"))
        state = state + linear(f"{block}.mlp.down_proj", gate * (1 + np.tanh(gate / 2)) / 2 * up)
    linear("model.embed_tokens", norm("model.norm", state))  # the embedding is also the output head
    return seen


def as_int8(x: np.ndarray, span: int = 256) -> np.ndarray:
    """Activations as llama.cpp takes them: int8, with a scale for each 256 in its K-quants, and each 32 in Q8_0."""
    parts = np.split(x, range(span, x.shape[1], span), 1)
    units = [np.abs(part).max(1, keepdims=True) / 127 for part in parts]
    return np.hstack([np.rint(part / unit) * unit for part, unit in zip(parts, units, strict=True)])
