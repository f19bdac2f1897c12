"""Whole checkpoints of one small block, with a tokenizer. Each comes with the dense weights that it stands for."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

TEMPLATE = "{% for message in messages %}<|user|>{{ message.content }}{% endfor %}"
TOKENS = 288
_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 64}  # all three, or rounding could tip a router's choice
_LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
CONFIGS = {
    "Llama": {"model_type": "llama", "rope_scaling": _LLAMA3 | {"original_max_position_embeddings": 16}},
    "Mistral": {"model_type": "mistral", "head_dim": 32, "sliding_window": 128, "tie_word_embeddings": False},
    "Mixtral": {"model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 3},
    "Qwen2": {
        "model_type": "qwen2",
        "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    },
    "Qwen2Moe": {"model_type": "qwen2_moe", "num_experts": 3, "shared_expert_intermediate_size": 128} | _EXPERTS,
    "Qwen3": {"model_type": "qwen3", "head_dim": 32, "rope_scaling": {"type": "linear", "factor": 2.0}},
    "Qwen3Moe": {"model_type": "qwen3_moe", "head_dim": 32, "num_experts": 3, "norm_topk_prob": True} | _EXPERTS,
    "BitNet": {"model_type": "bitnet", "intermediate_size": 256},
}
_COMMON = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
_COMMON |= {"num_hidden_layers": 1, "vocab_size": TOKENS, "max_position_embeddings": 256, "rms_norm_eps": 1e-5}
_COMMON |= {"hidden_act": "silu", "rope_theta": 500, "tie_word_embeddings": True, "bos_token_id": 0, "eos_token_id": 1}


@dataclass
class Tiny:
    config: dict
    tokenizer: dict
    quantization: dict
    tensors: dict = field(default_factory=dict)
    dense: dict = field(default_factory=dict)

    def write(self, folder: Path, dense: bool = False) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        tensors = self.dense if dense else self.tensors
        save_file(
            {name: np.ascontiguousarray(values) for name, values in tensors.items()}, folder / "model.safetensors"
        )
        config = self.config | ({} if dense or not self.quantization else {"quantization_config": self.quantization})
        settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
        for name, value in (("config", config), ("tokenizer", self.tokenizer), ("tokenizer_config", settings)):
            (folder / f"{name}.json").write_text(json.dumps(value))
        return folder


def tiny(kind="Llama", method=None, spelled=False, **changes):
    """`method` is one of the quantisers below. A `spelled` tokenizer is of SentencePiece's kind."""
    config = {"architectures": [f"{kind}ForCausalLM"]} | _COMMON | CONFIGS[kind] | changes
    quantization, quantise = method or gptq(4)
    model, random = Tiny(config, _tokenizer(spelled), quantization), np.random.default_rng(0)
    linear, others = _shapes(kind, config)
    for name, shape in others.items():
        values = random.normal(name.endswith("norm.weight"), 0.2, shape).astype(ml_dtypes.bfloat16)
        model.tensors[name], model.dense[name] = values, values.astype(np.float32)
    for name, shape in linear.items():
        parts, dense = quantise(random, *shape)
        model.tensors |= {f"{name}.{part}": values for part, values in parts.items()}
        model.dense[f"{name}.weight"] = dense.astype(np.float32)
    return model


def gptq(bits, group=64, symmetric=False, act_order=False, real=np.float16, size=0.3):
    def quantise(random, outputs, inputs):
        codes = random.integers(1 << bits, size=(outputs, inputs))
        scales = (random.uniform(size / 2, size, (outputs, inputs // group)) / 2**bits).astype(real)
        zeros = np.full(scales.shape, 1 << bits - 1) if symmetric else random.integers(1 << bits, size=scales.shape)
        of_input = (random.permutation(inputs) if act_order else np.arange(inputs)) // group
        parts = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T, bits), "scales": scales.T}
        dense = (codes - zeros[:, of_input]) * scales.astype(np.float64)[:, of_input]
        return parts | {"g_idx": of_input.astype(np.int32)}, dense

    return {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": bits, "group_size": group}, quantise


def mlx(bits):
    def quantise(random, outputs, inputs):
        codes = random.integers(1 << bits, size=(outputs, inputs))
        scales = (random.uniform(0.15, 0.3, (outputs, inputs // 64)) / 2**bits).astype(np.float16)
        offsets = random.uniform(-0.15, -0.08, scales.shape).astype(np.float16)
        dense = codes * scales.astype(np.float64).repeat(64, 1) + offsets.repeat(64, 1)
        return {"weight": _words(codes, bits).view(np.uint32), "scales": scales, "biases": offsets}, dense

    return {"quant_method": "mlx", "bits": bits, "group_size": 64}, quantise


def floats4(name):
    """compressed-tensors' nvfp4 or mxfp4."""
    group = 16 if name == "nvfp4" else 32

    def quantise(random, outputs, inputs):
        codes = random.integers(16, size=(outputs, inputs))
        exponents = random.integers(-6, -3, (outputs, inputs // group))
        dense = codes.astype(np.uint8).view(ml_dtypes.float4_e2m1fn).astype(float) * (2.0**exponents).repeat(group, 1)
        parts = {"weight_packed": _words(codes, 4).view(np.uint8), "weight_scale": (exponents + 127).astype(np.uint8)}
        if name == "nvfp4":
            parts["weight_scale"] = (2.0**exponents * 96).astype(ml_dtypes.float8_e4m3fn)
            parts["weight_global_scale"] = np.array([96], np.float32)
        return parts, dense

    weights = {"num_bits": 4, "type": "float", "group_size": group, "symmetric": True}
    weights["strategy"] = "tensor_group" if name == "nvfp4" else "group"
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": f"{name}-pack-quantized", "config_groups": groups}, quantise


def bitnet(linear_class="bitlinear", mode="offline"):
    def quantise(random, outputs, inputs):
        if mode == "online":
            latent = random.normal(0, 0.1, (outputs, inputs)).astype(np.float32)
            size = np.abs(latent).mean(dtype=np.float64)
            return {"weight": latent}, np.rint(latent / size).clip(-1, 1) * size
        codes = random.integers(3, size=(outputs, inputs))
        packed = sum(quarter << 2 * place for place, quarter in enumerate(np.split(codes, 4)))
        stored, scale = (11, 1 / 11) if linear_class == "bitlinear" else (0.09375, 0.09375)
        return {"weight": packed.astype(np.uint8), "weight_scale": np.float32([stored])}, (codes - 1) * scale

    return {"quant_method": "bitnet", "linear_class": linear_class, "quantization_mode": mode}, quantise


def first_bitnet():
    """As 1bitLLM's are: training weights, no quantization_config, and other names for the inner norms."""
    model = tiny("BitNet", bitnet("autobitlinear", "online"))
    model.config |= {"architectures": ["BitnetForCausalLM"], "model_type": "llama"}
    model.quantization = {}
    for ours, theirs in (
        ("self_attn.attn_sub_norm", "self_attn.inner_attn_ln"),
        ("mlp.ffn_sub_norm", "mlp.ffn_layernorm"),
    ):
        model.tensors[f"model.layers.0.{theirs}.weight"] = model.tensors.pop(f"model.layers.0.{ours}.weight")
    return model


def _words(fields, bits):
    planes = (fields[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(len(fields), -1)
    return np.ascontiguousarray(np.packbits(planes, 1, bitorder="little")).view(np.int32)


def _shapes(kind, config):
    """Of the quantised modules, and of the other tensors."""
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config.get("head_dim", 64)
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    linear = {
        f"self_attn.{letter}_proj": (size, hidden) for letter, size in zip("qkv", (queries, keys, keys), strict=True)
    }
    others = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    if kind.startswith("Qwen2"):
        others |= {f"{name}.bias": shape[:1] for name, shape in linear.items()}
    if kind.startswith("Qwen3"):
        others |= {"self_attn.q_norm.weight": (head,), "self_attn.k_norm.weight": (head,)}
    if kind == "BitNet":
        others |= {"self_attn.attn_sub_norm.weight": (hidden,), "mlp.ffn_sub_norm.weight": (inner,)}
    linear["self_attn.o_proj"] = hidden, queries

    mlp, names = (
        ("block_sparse_moe", ("w1", "w3", "w2"))
        if kind == "Mixtral"
        else ("mlp", ("gate_proj", "up_proj", "down_proj"))
    )
    sizes = {mlp: inner}
    if "num_experts_per_tok" in config:
        sizes = {f"{mlp}.experts.{expert}": config.get("moe_intermediate_size", inner) for expert in range(3)}
        others[f"{mlp}.gate.weight"] = 3, hidden
    if kind == "Qwen2Moe":
        sizes["mlp.shared_expert"] = config["shared_expert_intermediate_size"]
        others["mlp.shared_expert_gate.weight"] = 1, hidden
    for module, size in sizes.items():
        gate, up, down = (f"{module}.{name}" for name in names)
        linear |= {gate: (size, hidden), up: (size, hidden), down: (hidden, size)}

    linear, others = ({f"model.layers.0.{name}": shape for name, shape in each.items()} for each in (linear, others))
    others |= {"model.embed_tokens.weight": (TOKENS, hidden), "model.norm.weight": (hidden,)}
    return linear, others | ({} if config["tie_word_embeddings"] else {"lm_head.weight": (TOKENS, hidden)})


def _tokenizer(spelled):
    space = "▁" if spelled else "Ġ"
    # "ther" is t+her by the order of the merges, and would be th+er by the order of the ids.
    merges = [["e", "r"], ["h", "er"], ["t", "h"], [space, "a"], ["1", "2"]]
    if spelled:
        letters = [*(f"<0x{byte:02X}>" for byte in range(256)), space, *"aehrt12"]
        cuts = {"type": "Metaspace", "replacement": space, "prepend_scheme": "first", "split": False}
    else:
        letters = list(gguf.vocab.bytes_to_unicode().values())
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
        cuts = {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, as_bytes]}
    special = ["<s>", "</s>", "<|user|>"]
    vocab = {text: number for number, text in enumerate([*special, *letters, *map("".join, merges[::-1])])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": vocab[text], "content": text, "special": True} | flags for text in special],
        "pre_tokenizer": cuts,
        "model": {"type": "BPE", "byte_fallback": spelled, "vocab": vocab, "merges": merges},
    }
