"""GGUF files of random weights, with Llama's architecture and a vocabulary that spells text in bytes.

    python examples/random_gguf.py OUTPUT.gguf MIX [LLAMA_QUANTIZE] [--experts | --like MODEL] [--layers N]

writes one with a 3B model's shapes, in a mix of types that llama-quantize knows, such as Q4_K_M. With --experts, it
has the shapes of four of Qwen3-30B-A3B's layers. --like gives a few layers of llama-2-7b or bitnet-3b.

MIX may also be a checkpoint's format, such as w2g128z, or `ternary`. The file is then what `tmac convert` would write.
"""

import argparse
import re
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import gguf
import numpy as np

import tmac_codegen as tmac
from tmac_codegen.converting.blocks import encode, exact_type


@dataclass(frozen=True)
class Shape:
    """By default, Llama 3.2 3B's."""

    layers: int = 28
    hidden: int = 3072
    feed_forward: int = 8192
    heads: int = 24
    key_heads: int = 8
    tokens: int = 128256  # at least 259
    experts: int = 0
    tied: bool = True  # the output head is the embedding
    experts_used: int = 2
    head_size: int = 0  # if it is not hidden / heads

    def tensors(self) -> dict[str, tuple[int, ...]]:
        hidden, stack = self.hidden, (self.experts,) * bool(self.experts)
        queries, keys = (count * (self.head_size or hidden // self.heads) for count in (self.heads, self.key_heads))
        block = {"attn_norm": (hidden,), "ffn_norm": (hidden,), "attn_k": (keys, hidden), "attn_v": (keys, hidden)}
        block |= {"attn_q": (queries, hidden), "attn_output": (hidden, queries)}
        for name, shape in (("gate", 1), ("up", 1), ("down", -1)):
            block[f"ffn_{name}{'_exps' * bool(stack)}"] = *stack, *(self.feed_forward, hidden)[::shape]
        if stack:
            block["ffn_gate_inp"] = self.experts, hidden
        named = {f"blk.{layer}.{name}": shape for layer in range(self.layers) for name, shape in block.items()}
        named |= {"token_embd": (self.tokens, hidden), "output_norm": (hidden,)}
        if not self.tied:
            named["output"] = self.tokens, hidden
        return {f"{name}.weight": shape for name, shape in named.items()}

    def writer(self, path: Path) -> gguf.GGUFWriter:
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_block_count(self.layers)
        writer.add_context_length(4096)
        writer.add_embedding_length(self.hidden)
        writer.add_feed_forward_length(self.feed_forward)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.key_heads)
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_vocab_size(self.tokens)
        self._add_vocabulary(writer)
        if self.experts:
            writer.add_expert_count(self.experts)
            writer.add_expert_used_count(self.experts_used)
        if self.head_size:
            writer.add_key_length(self.head_size)
            writer.add_value_length(self.head_size)
        return writer

    def _add_vocabulary(self, writer: gguf.GGUFWriter) -> None:
        kinds = {"<unk>": gguf.TokenType.UNKNOWN, "<s>": gguf.TokenType.CONTROL, "</s>": gguf.TokenType.CONTROL}
        kinds |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
        kinds |= {f"▁{number}": gguf.TokenType.NORMAL for number in range(self.tokens - len(kinds))}
        writer.add_tokenizer_model("llama")
        writer.add_token_list(list(kinds))
        writer.add_token_types(list(kinds.values()))
        writer.add_token_scores([0.0] * len(kinds))


# A twelfth of its 48 layers, and so of its vocabulary, which keeps the output head's share of the work.
QWEN3_30B = Shape(4, 2048, 768, 32, 4, 151936 // 12, experts=128, tied=False, experts_used=8, head_size=128)
LIKE = {  # likewise, of 32 and 26 layers
    "llama-2-7b": Shape(4, 4096, 11008, 32, 32, 32000 * 4 // 32, tied=False),
    "bitnet-3b": Shape(4, 3200, 8640, 32, 32, 32002 * 4 // 26),
}


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_dense(path: Path, shape: Shape) -> None:
    writer, random = shape.writer(path), np.random.default_rng(0)
    for name, size in shape.tensors().items():
        values = random.standard_normal(size, np.float32) * np.float32(0.02)
        writer.add_tensor(name, values + 1 if "norm" in name else values)
    finish(writer)


def random_weights(format: str, outputs: int, inputs: int, random: np.random.Generator) -> tmac.QuantizedWeights:
    if format == "ternary":
        codes = random.integers(3, size=(outputs, inputs), dtype=np.uint8)
        return tmac.QuantizedWeights(codes, np.full((outputs, 1), 1 / 64), 2, -1, 1)
    parsed = tmac.Format.parse(format)
    levels, per_group = 1 << parsed.bits, (outputs, parsed.groups(inputs))
    codes = random.integers(levels, size=(outputs, inputs), dtype=np.uint8)
    scales = (random.uniform(0.03, 0.06, per_group) / levels).astype(np.float16)
    zeros = random.integers(levels // 2 - 1, levels // 2 + 1, per_group) if parsed.zeros == "integer" else levels // 2
    return tmac.QuantizedWeights(codes, scales, parsed.bits, parsed.group or -1, zeros)


def write_converted(path: Path, shape: Shape, format: str) -> None:
    """As in a quantiser's checkpoint, the embedding and the head are dense."""
    writer, random = shape.writer(path), np.random.default_rng(0)
    for name, size in shape.tensors().items():
        if len(size) == 1 or "gate_inp" in name or not name.startswith("blk."):
            values = random.standard_normal(size, np.float32) * np.float32(0.02)
            writer.add_tensor(name, values + 1 if "norm" in name else values.astype(np.float16))
        else:
            weights = random_weights(format, int(np.prod(size[:-1])), size[-1], random)
            kind = exact_type([weights])
            blocks = encode(weights, kind, factor=1)[0].reshape(*size[:-1], -1)
            writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType[kind])
    finish(writer)


def write_importance(path: Path, shape: Shape) -> None:
    """An importance matrix in which all inputs count alike. llama-quantize makes no grid without one."""
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for name, size in shape.tensors().items():
        matrices = size[0] if len(size) == 3 else 1
        writer.add_tensor(f"{name}.in_sum2", np.ones((matrices, size[-1]), np.float32))
        writer.add_tensor(f"{name}.counts", np.ones((matrices, 1), np.float32))
    finish(writer)


def write_quantised(path: Path, shape: Shape, mix: str, llama_quantize: Path | str = "llama-quantize") -> None:
    """llama-quantize chooses the types for a narrow model with as many layers and heads, which lends its blocks."""
    dense, narrow, importance = (path.with_suffix(suffix) for suffix in (".dense", ".narrow", ".importance"))
    hidden, head_size = (256, 8) if shape.head_size else (32 * shape.heads, 0)
    experts = min(shape.experts, 16)
    # Where a width is no multiple of 256, llama-quantize falls back to other types, so it must be none here either.
    hidden += 2 * shape.heads * bool(shape.hidden % 256)
    inner = 288 if shape.feed_forward % 256 else 256
    smaller = replace(shape, hidden=hidden, head_size=head_size, experts=experts, feed_forward=inner, tokens=512)
    write_dense(dense, smaller)
    options = []
    if mix.upper().startswith(("IQ1", "IQ2", "IQ3")):
        write_importance(importance, smaller)
        options = ["--imatrix", importance]
    subprocess.run([llama_quantize, *options, dense, narrow, mix], check=True, capture_output=True)
    writer, sizes, random = shape.writer(path), shape.tensors(), np.random.default_rng(0)
    for tensor in gguf.GGUFReader(narrow).tensors:
        in_bytes = gguf.quant_shape_to_byte_shape(sizes[tensor.name], tensor.tensor_type)
        block, block_bytes = gguf.GGML_QUANT_SIZES[tensor.tensor_type]
        pieces = tensor.data.view(np.uint8).reshape(-1, block_bytes * max(1, 32 // block))
        # Rows that repeated would send every token to the same experts.
        drawn = pieces.take(random.integers(len(pieces), size=np.prod(in_bytes) // pieces.shape[1]), axis=0)
        writer.add_tensor(tensor.name, drawn.reshape(in_bytes), raw_dtype=tensor.tensor_type)
    finish(writer)
    for scratch in (dense, narrow, importance):
        scratch.unlink(missing_ok=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("mix")
    parser.add_argument("llama_quantize", nargs="?", default="llama-quantize")
    parser.add_argument("--experts", action="store_true")
    parser.add_argument("--like", choices=LIKE)
    parser.add_argument("--layers", type=int)
    given = parser.parse_args()
    model = QWEN3_30B if given.experts else LIKE.get(given.like, Shape())
    model = replace(model, layers=given.layers or model.layers)
    if re.fullmatch(r"ternary|w[2-8]g[0-9]+z?", given.mix):
        write_converted(given.output, model, given.mix)
    else:
        write_quantised(given.output, model, given.mix, given.llama_quantize)
