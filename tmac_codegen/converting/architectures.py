"""The architectures for which llama.cpp's graph computes what the checkpoint's own model does."""

from dataclasses import dataclass, field
from typing import Any

from gguf import MODEL_ARCH

from ..models.settings import setting, strings
from ..runtime import TmacError

_QKV = "attn_q", "attn_k", "attn_v"
_ATTENTION = "attn_norm", *_QKV, "attn_output", "ffn_norm"
_HEAD_NORMS = "attn_q_norm", "attn_k_norm"
_DENSE = "ffn_gate", "ffn_up", "ffn_down"
_EXPERTS = "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"
_SHARED_EXPERT = "ffn_gate_inp_shexp", "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"
_PRODUCTS = *_QKV, "attn_output", *_DENSE


@dataclass(frozen=True)
class Architecture:
    """Tensors are called by their kind, which is GGUF's name without its block or its suffix."""

    gguf: MODEL_ARCH
    block: tuple[str, ...]  # the weights of each block
    biases: tuple[str, ...] = ()  # the kinds that may have one
    factors: tuple[str, ...] = ()  # the kinds whose product the graph multiplies by a tensor NAME.scale
    fixed: dict[str, bool] = field(default_factory=dict)  # settings that the graph builds in
    pairs_neighbours: bool = False  # RoPE turns outputs 2i and 2i + 1 of a head together, and not i and i + half
    tied_head: bool | None = None  # whether the embedding is the head, where the graph leaves no choice
    rope_base: float = 10000  # if the config gives none


_LLAMA = Architecture(MODEL_ARCH.LLAMA, _ATTENTION + _DENSE, _PRODUCTS, _PRODUCTS, pairs_neighbours=True)
_BITNET = Architecture(
    MODEL_ARCH.BITNET, (*_ATTENTION, *_DENSE, "attn_sub_norm", "ffn_sub_norm"), factors=_PRODUCTS, tied_head=True
)
ARCHITECTURES = {
    "LlamaForCausalLM": _LLAMA,
    "LLaMAForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA,
    "MixtralForCausalLM": Architecture(MODEL_ARCH.LLAMA, _ATTENTION + _EXPERTS, pairs_neighbours=True, rope_base=1e6),
    # Some releases of llama.cpp load factors for Qwen2, and then ignore them.
    "Qwen2ForCausalLM": Architecture(MODEL_ARCH.QWEN2, _ATTENTION + _DENSE, _QKV),
    "Qwen2MoeForCausalLM": Architecture(
        MODEL_ARCH.QWEN2MOE,
        _ATTENTION + _EXPERTS + _SHARED_EXPERT,
        _QKV,
        fixed={"norm_topk_prob": False},
        tied_head=False,
    ),
    "Qwen3ForCausalLM": Architecture(MODEL_ARCH.QWEN3, _ATTENTION + _HEAD_NORMS + _DENSE, factors=_PRODUCTS),
    "Qwen3MoeForCausalLM": Architecture(
        MODEL_ARCH.QWEN3MOE, _ATTENTION + _HEAD_NORMS + _EXPERTS, fixed={"norm_topk_prob": True}
    ),
    "BitnetForCausalLM": _BITNET,
    "BitNetForCausalLM": _BITNET,
}


def architecture_of(config: dict[str, Any]) -> Architecture:
    name = next(iter(strings(config, "architectures")), None)
    if name not in ARCHITECTURES:
        raise TmacError(f"the architecture is {name}, and only these are converted: {', '.join(ARCHITECTURES)}")
    architecture = ARCHITECTURES[name]
    activation = setting(config, "hidden_act", str, "relu2" if name == "BitNetForCausalLM" else "silu")
    if activation not in ("silu", "swish"):
        raise TmacError(
            f"hidden_act is {activation!r}, but llama.cpp's graph for {name} always uses SiLU, so it would run another "
            "model. `tmac_codegen.from_pretrained` runs this one in PyTorch"
        )
    for key, value in architecture.fixed.items():
        if setting(config, key, bool, False) != value:
            raise TmacError(f"{key} is {not value}, but llama.cpp's graph for {name} always has it {value}")
    return architecture
