"""A model's sizes, from its config, and the shapes and metadata that follow from them."""

from dataclasses import dataclass
from typing import Any

from gguf import GGUFWriter

from ..models.settings import positive, setting
from .architectures import Architecture


@dataclass(frozen=True)
class Dimensions:
    blocks: int
    context: int
    tokens: int
    hidden: int
    heads: int
    key_heads: int
    head_size: int
    feed_forward: int
    epsilon: float
    experts: int = 0
    experts_used: int = 0
    expert_size: int = 0
    shared_expert_size: int = 0

    def shape(self, kind: str) -> tuple[int, ...]:
        """Of a weight. A matrix is (outputs, inputs), after any axis of experts."""
        hidden, queries, keys = self.hidden, self.heads * self.head_size, self.key_heads * self.head_size
        shapes: dict[str, tuple[int, ...]] = {
            "token_embd": (self.tokens, hidden),
            "output": (self.tokens, hidden),
            "attn_q": (queries, hidden),
            "attn_k": (keys, hidden),
            "attn_v": (keys, hidden),
            "attn_output": (hidden, queries),
            "attn_q_norm": (self.head_size,),
            "attn_k_norm": (self.head_size,),
            "ffn_sub_norm": (self.feed_forward,),
            "ffn_gate_inp": (self.experts, hidden),
            "ffn_gate_inp_shexp": (1, hidden),
        }
        shapes |= dict.fromkeys(("output_norm", "attn_norm", "ffn_norm", "attn_sub_norm"), (hidden,))
        for suffix, stack, size in (
            ("", (), self.feed_forward),
            ("_exps", (self.experts,), self.expert_size),
            ("_shexp", (), self.shared_expert_size),
        ):
            shapes[f"ffn_gate{suffix}"] = shapes[f"ffn_up{suffix}"] = *stack, size, hidden
            shapes[f"ffn_down{suffix}"] = *stack, hidden, size
        return shapes[kind]

    def add_to(self, writer: GGUFWriter) -> None:
        writer.add_block_count(self.blocks)
        writer.add_context_length(self.context)
        writer.add_vocab_size(self.tokens)
        writer.add_embedding_length(self.hidden)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.key_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_feed_forward_length(self.feed_forward)
        writer.add_layer_norm_rms_eps(self.epsilon)
        if self.experts:
            writer.add_expert_count(self.experts)
            writer.add_expert_used_count(self.experts_used)
            writer.add_expert_feed_forward_length(self.expert_size)
        if self.shared_expert_size:
            writer.add_expert_shared_feed_forward_length(self.shared_expert_size)


def dimensions_of(config: dict[str, Any], architecture: Architecture) -> Dimensions:
    def count(key: str, default: int | None = None) -> int:
        return positive(config, key, int, default)

    hidden, heads, feed_forward = count("hidden_size"), count("num_attention_heads"), count("intermediate_size")
    context = count("max_position_embeddings")
    # These graphs have no sliding window, so they are right for as long as it would hide nothing.
    kind = setting(config, "model_type", str, "")
    if setting(config, "use_sliding_window", bool, kind in ("mistral", "mixtral")):
        context = min(context, count("sliding_window", context))
    experts = {}
    if "ffn_gate_inp" in architecture.block:
        experts["experts"] = count("num_experts" if "num_experts" in config else "num_local_experts")
        experts["experts_used"] = count("num_experts_per_tok")
        experts["expert_size"] = count("moe_intermediate_size", feed_forward)
    if "ffn_gate_inp_shexp" in architecture.block:
        experts["shared_expert_size"] = count("shared_expert_intermediate_size")
    return Dimensions(
        blocks=count("num_hidden_layers"),
        context=context,
        tokens=count("vocab_size"),
        hidden=hidden,
        heads=heads,
        key_heads=count("num_key_value_heads", heads),
        head_size=count("head_dim", hidden // heads),
        feed_forward=feed_forward,
        epsilon=positive(config, "rms_norm_eps", float),
        **experts,
    )
