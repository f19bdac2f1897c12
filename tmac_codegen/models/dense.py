"""The tensors that no quantised format claimed: linear layers are rounded on request, and the rest are listed."""

import re
from collections.abc import Collection, Iterator
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from ..quantizing import quantize
from ..runtime import Format, QuantizedWeights, TmacError
from .model import Entry, Layer, LayerInfo, Uncovered, Vector
from .tensors import REALS, Tensor, blame, take_bias

# Files don't record which matrices are multiplied by, so their names have to tell.
_TOKENS = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|shared|word_embeddings|tok_embeddings|token_embd)\.weight$")
_TABLES = re.compile(
    r"(^|\.)(\w*(embeddings?|embd|emb|embed)|embed_(positions|tokens\w+)|wpe|token_types|\w*rel\w*_b(ias)?)\.weight$"
)
_HEADS = re.compile(r"(^|\.)lm_head\.|^(embed_out|output)\.weight$")
_NOT_LINEAR = re.compile(r"(norm|conv|conv1d)\.weight$")
_ROWS_AT_ONCE = 1024


def is_embedding(name: str) -> bool:
    return bool(_TOKENS.search(name) or _TABLES.search(name))


def is_head(name: str) -> bool:
    return bool(_HEADS.search(name))


def is_linear(tensor: Tensor) -> bool:
    name = tensor.name
    return len(tensor.shape) == 2 and name.endswith("weight") and not (is_embedding(name) or _NOT_LINEAR.search(name))


def read(
    tensors: dict[str, Tensor],
    format: str | Format | None,
    may_tie_head: bool,
    transposed: Collection[str] = (),
) -> Iterator[Entry]:
    tied = may_tie_head and not any(map(is_head, tensors))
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
        elif f"{name}_scale" in tensors or f"{name}_scale_inv" in tensors:
            left[name] = "it has a weight_scale, and the config doesn't say how that applies"
        elif is_embedding(name) and not (tied and _TOKENS.search(name)):
            left[name] = "an embedding: looked up, not multiplied"
        elif not (experts or (len(tensor.shape) == 2 and (loose or is_linear(tensor) or is_embedding(name)))):
            left[name] = "not a linear layer's matrix"
        elif format is None:
            left[name] = f"dense {tensor.dtype}: give a format to quantise it"
        else:
            with blame(tensor.file, name):
                entries = list(_layers(tensors, tensor, format, name in transposed))
            yield from entries
    # Some of those were experts' biases, and have been taken since.
    yield from ((name, Uncovered(reason, tensors[name].nbytes)) for name, reason in left.items() if name in tensors)
    yield from ((name, Vector()) for name, tensor in tensors.items() if len(tensor.shape) < 2)


def _layers(tensors: dict[str, Tensor], tensor: Tensor, format: str | Format, transposed: bool) -> Iterator[Entry]:
    *experts, outputs, inputs = tensor.shape[::-1] if transposed else tensor.shape
    bias = take_bias(tensors, tensor.name, (*experts, outputs))

    def rows(expert: int, start: int, stop: int) -> NDArray[np.float32]:
        if transposed:
            return tensor.columns(start, stop)
        return tensor.floats(*[slice(expert, expert + 1)] * len(experts), slice(start, stop)).reshape(-1, inputs)

    @cache
    def largest_row() -> NDArray[np.float32]:
        largest = np.zeros((1, inputs), np.float32)
        for expert in range(count):
            for start in range(0, outputs, _ROWS_AT_ONCE):
                some = np.vstack([largest, rows(expert, start, min(start + _ROWS_AT_ONCE, outputs))])
                largest = some[[np.abs(some).max(1).argmax()]]
        return largest

    def decode(expert: int, start: int, stop: int) -> QuantizedWeights:
        some = rows(expert, start, stop)
        try:
            return quantize(some, format)
        except TmacError:
            # `quantize` refuses a matrix that is too small for the format's scales. But unused tokens and experts
            # are often almost 0, and beside the rest of their tensor, rounding them to 0 loses nothing.
            return quantize(np.vstack([some, largest_row()]), format).take(slice(-1))

    count = experts[0] if experts else 1
    info = LayerInfo(Format.parse(format), outputs, inputs, tensor.nbytes // count)
    for expert in range(count):
        name = f"{tensor.name}.{expert}" if experts else tensor.name
        yield name, Layer(info, tensor.file, partial(decode, expert), bias(expert))
