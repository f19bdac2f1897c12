"""Attention in float64, and sample operands to ask it of."""

from typing import Any

import gguf
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..runtime.attention import Call
from ..runtime.caches import Rows
from .attention import Attention
from .reference import Verdict, nmse

TOLERANCE = 1e-5
_PLAIN: dict[str, Any] = {"F16": np.float16, "BF16": ml_dtypes.bfloat16}


def stored(values: NDArray[Any], type: str) -> NDArray[Any]:
    """As llama.cpp would put them in a cache of that type."""
    if type in _PLAIN:
        return values.astype(_PLAIN[type])
    return gguf.quantize(values.astype(np.float32), gguf.GGMLQuantizationType[type])


def _values(array: NDArray[Any], rows: Rows) -> NDArray[np.float64]:
    if rows.type in _PLAIN:
        return np.asarray(np.ascontiguousarray(array).view(_PLAIN[rows.type]), np.float64)
    return np.asarray(gguf.dequantize(np.ascontiguousarray(array), gguf.GGMLQuantizationType[rows.type]), np.float64)


def slopes(heads: int, max_bias: float) -> NDArray[np.float64]:
    """ALiBi's. The first power of two of the heads take whole steps, and the rest the half steps between."""
    whole, head = 1 << heads.bit_length() - 1, np.arange(heads)
    return 2.0 ** (-max_bias * np.where(head < whole, head + 1, head - whole + 0.5) / whole)


def exact(call: Call) -> NDArray[np.float64]:
    sequences, tokens, heads, _ = call.q.shape
    y, sharing = np.zeros((sequences, tokens, heads, call.cache.values.size)), heads // call.k.shape[2]
    for sequence, key_head in np.ndindex(sequences, call.k.shape[2] if call.k.size else 0):
        keys = _values(call.k[sequence, :, key_head], call.cache.keys)
        values = _values(call.v[sequence, :, key_head], call.cache.values)
        for head in range(key_head * sharing, (key_head + 1) * sharing):
            logits = call.q[sequence, :, head].astype(np.float64) @ keys.T * call.scale
            if call.soft_cap:
                logits = call.soft_cap * np.tanh(logits / call.soft_cap)
            if call.mask is not None:
                mask = call.mask[sequence % len(call.mask), :, head % call.mask.shape[2]].astype(np.float64)
                logits = np.where(mask == -np.inf, mask, logits + mask * slopes(heads, call.max_bias)[head])
            sink = -np.inf if call.sinks is None else float(call.sinks[head])
            top = logits.max(1, keepdims=True, initial=max(sink, -1e300))
            weights = np.exp(logits - top)
            total = weights.sum(1, keepdims=True) + np.exp(sink - top)
            y[sequence, :, head] = weights @ values / np.where(total, total, 1)
    return y.reshape(call.shape)


def judge(y: NDArray[np.float32], right: NDArray[np.float64]) -> Verdict:
    error = nmse(y.reshape(right.shape), right)
    return Verdict(error, error <= TOLERANCE)


def causal(tokens: int, keys: int) -> NDArray[np.bool_]:
    """For the last tokens of a sequence."""
    return np.tri(tokens, keys, keys - tokens, bool)


def sample(workload: Attention, tokens: int, keys: int, loudness: float = 2, **options: Any) -> Call:
    """Gaussian operands under a causal mask. Scores have a standard deviation of `loudness`."""
    random, cache = np.random.default_rng([tokens, keys]), workload.cache
    q = loudness * random.standard_normal((tokens, workload.heads, cache.keys.size), np.float32)
    k, v = (
        stored(random.standard_normal((keys, workload.key_heads, rows.size), np.float32), rows.type)
        for rows in (cache.keys, cache.values)
    )
    return Call.of(q, k, v, causal(tokens, keys), key_type=cache.keys.type, value_type=cache.values.type, **options)
