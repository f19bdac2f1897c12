"""The tensors that no quantised format claimed: linear layers are rounded on request, and other matrices listed."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from ..runtime import Format, QuantizedWeights, quantize
from .model import Entry, Layer, LayerInfo, Uncovered
from .tensors import REALS, Tensor, blame, take_bias

# Files don't record which matrices are multiplied by, so their names have to tell.
_TOKENS = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|shared|word_embeddings|tok_embeddings|token_embd)\.weight$")
_TABLES = re.compile(
    r"(^|\.)(\w*(embeddings?|embd|emb|embed)|embed_(positions|tokens\w+)|wpe|token_types|\w*rel\w*_b(ias)?)\.weight$"
)
_HEADS = re.compile(r"(^|\.)lm_head\.|^(embed_out|output)\.weight$")
_NOT_LINEAR = re.compile(r"(norm|conv|conv1d)\.weight$")


def is_embedding(name: str) -> bool:
    return bool(_TOKENS.search(name) or _TABLES.search(name))


def is_linear(tensor: Tensor) -> bool:
    name = tensor.name
    return len(tensor.shape) == 2 and name.endswith("weight") and not (is_embedding(name) or _NOT_LINEAR.search(name))


def read(
    tensors: dict[str, Tensor],
    format: str | Format | None,
    may_tie_head: bool,
    is_transposed: Callable[[str], bool] = lambda name: False,
) -> Iterator[Entry]:
    tied = may_tie_head and not any(map(_HEADS.search, tensors))
    # In a file of loose arrays, every matrix is a layer. In a model, only a module's weight is.
    loose = not any(name.endswith(".weight") for name in tensors)
    left: dict[str, str] = {}
    for name, tensor in list(tensors.items()):
        if len(tensor.shape) < 2 or name not in tensors:
            continue
        experts = len(tensor.shape) == 3 and name.endswith("_exps.weight")  # GGUF's; elsewhere the axes' order varies
        if not tensor.nbytes:
            left[name] = "empty"
        elif tensor.dtype not in REALS:
            left[name] = f"type {tensor.dtype} is not read"
        elif is_embedding(name) and not (tied and _TOKENS.search(name)):
            left[name] = "an embedding: looked up, not multiplied"
        elif not (experts or (len(tensor.shape) == 2 and (loose or is_linear(tensor) or is_embedding(name)))):
            left[name] = "not a linear layer's matrix"
        elif format is None:
            left[name] = f"dense {tensor.dtype}: give a format to quantise it"
        else:
            with blame(tensor.file, name):
                entries = list(_layers(tensors, tensor, format, is_transposed(name)))
            yield from entries
    # Some of those were experts' biases, and have been taken since.
    yield from ((name, Uncovered(reason, tensors[name].nbytes)) for name, reason in left.items() if name in tensors)


def _layers(tensors: dict[str, Tensor], tensor: Tensor, format: str | Format, transposed: bool) -> Iterator[Entry]:
    *experts, outputs, inputs = tensor.shape[::-1] if transposed else tensor.shape
    bias = take_bias(tensors, tensor.name, (*experts, outputs))

    def decode(expert: int, start: int, stop: int) -> QuantizedWeights:
        if transposed:
            return quantize(tensor.floats(slice(None), slice(start, stop)).T, format)
        index = [slice(expert, expert + 1)] * len(experts)
        return quantize(tensor.floats(*index, slice(start, stop)).reshape(-1, inputs), format)

    count = experts[0] if experts else 1
    info = LayerInfo(Format.parse(format), outputs, inputs, tensor.nbytes // count)
    for expert in range(count):
        name = f"{tensor.name}.{expert}" if experts else tensor.name
        yield name, Layer(info, tensor.file, partial(decode, expert), bias(expert))
