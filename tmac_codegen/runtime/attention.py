"""Attention, called on numpy arrays."""

import ctypes
import math
from collections.abc import Mapping
from ctypes import c_char_p, c_float, c_int64, c_void_p
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .abi import Code
from .caches import CACHE_TYPES, Cache, Rows
from .errors import TmacError
from .layer import workspace_of
from .pool import shared_pool, thread_count
from .weights import as_floats

_NAMES = {"float16": "F16", "bfloat16": "BF16"}


class CAttention(ctypes.Structure):
    _fields_ = (("target", c_char_p), ("internal", c_void_p))


class CRows(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("row", c_int64), ("head", c_int64), ("sequence", c_int64))


class CHeads(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("sequences", "tokens", "keys", "heads", "key_heads")),
        *((name, CRows) for name in ("q", "k", "v", "mask")),
        *((name, c_int64) for name in ("mask_heads", "mask_sequences")),
        *((name, c_void_p) for name in ("key_rows", "sinks", "y")),
        *((name, c_float) for name in ("scale", "soft_cap", "max_bias")),
    )


class Call(NamedTuple):
    """Checked operands. All but `sinks` are [sequence][token or key][head][...], and dense along their last axis."""

    cache: Cache
    q: NDArray[np.float32]
    k: NDArray[Any]
    v: NDArray[Any]
    mask: NDArray[np.float16] | None
    sinks: NDArray[np.float32] | None
    scale: float
    soft_cap: float
    max_bias: float
    shape: tuple[int, ...]  # of the result

    @staticmethod
    def of(
        q: ArrayLike,
        k: ArrayLike,
        v: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        scale: float | None = None,
        soft_cap: float = 0.0,
        max_bias: float = 0.0,
        sinks: ArrayLike | None = None,
        key_type: str | None = None,
        value_type: str | None = None,
    ) -> "Call":
        """docs/attention.md describes the arguments."""
        q, k, v = as_floats("q", q), np.asarray(k), np.asarray(v)
        if q.ndim not in (3, 4) or k.ndim != q.ndim or k.shape[:-1] != v.shape[:-1] or k.shape[:-3] != q.shape[:-3]:
            raise TmacError(
                f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}, and must be (tokens, heads, size) and "
                "twice (keys, key heads, size), all with or all without an axis of sequences in front"
            )
        cache = Cache(_rows_in("k", k, key_type), _rows_in("v", v, value_type or (v.dtype == np.uint8 and key_type)))
        (tokens, heads, size), (keys, key_heads, _) = q.shape[-3:], k.shape[-3:]
        if size != cache.keys.size:
            raise TmacError(f"the queries have {size} channels, and the keys {cache.keys.size}")
        if not (heads and key_heads) or heads % key_heads:
            raise TmacError(f"{heads} query heads can't be shared equally among {key_heads} key heads")
        sinks = None if sinks is None else as_floats("sinks", sinks)
        if sinks is not None and sinks.shape != (heads,):
            raise TmacError(f"sinks has shape {sinks.shape}, and must have one logit for each of {heads} heads")
        scale, shape = size**-0.5 if scale is None else scale, (*q.shape[:-1], cache.values.size)
        if not (math.isfinite(scale) and 0 <= soft_cap < math.inf and 0 <= max_bias < math.inf):
            raise TmacError("scale, soft_cap and max_bias must be finite, and the last two not negative")
        if max_bias and mask is None:
            raise TmacError("ALiBi's slopes multiply the mask, so max_bias needs a mask of distances")
        q, k, v = (_dense_rows(each if each.ndim == 4 else each[None]) for each in (q, k, v))
        mask = None if mask is None else _dense_rows(_as_mask(mask, (len(q), heads, tokens, keys)))
        return Call(cache, q, k, v, mask, sinks, scale, soft_cap, max_bias, shape)

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        named = {"q": self.q, "k": self.k, "v": self.v, "mask": self.mask, "sinks": self.sinks}
        return {name: array for name, array in named.items() if array is not None}

    def dense(self) -> "Call":
        """With arrays that can be copied to another process as plain bytes."""
        copies: dict[str, Any] = {name: array.copy(order="C") for name, array in self.arrays.items()}
        return self._replace(**copies)

    def described(self, places: Mapping[str, SupportsIndex]) -> CHeads:
        """For C, given the addresses of its `arrays` and of `y`."""
        (sequences, tokens, heads, _), (_, keys, key_heads, _) = self.q.shape, self.k.shape
        described = CHeads(sequences, tokens, keys, heads, key_heads)
        described.scale, described.soft_cap, described.max_bias = self.scale, self.soft_cap, self.max_bias
        described.y, described.sinks = int(places["y"]), int(places.get("sinks", 0))
        for name, array in self.arrays.items():
            if array.ndim == 4:
                setattr(described, name, CRows(int(places[name]), *array.strides[1:3], array.strides[0]))
        if self.mask is not None:
            described.mask_sequences, _, described.mask_heads, _ = self.mask.shape
        return described


def find(code: Code, cache: Cache) -> CAttention | None:
    found, keys, values = CAttention(), cache.keys, cache.values
    arguments = keys.type.encode(), keys.size, values.type.encode(), values.size, ctypes.byref(found)
    return None if code.find_attention(*arguments) else found


def attend(code: Code, attention: CAttention, call: Call, threads: int | None) -> NDArray[np.float32]:
    y, count = np.empty(call.shape, np.float32), thread_count(threads)
    places = {name: array.ctypes.data for name, array in (call.arrays | {"y": y}).items()}
    arguments = ctypes.byref(attention), ctypes.byref(call.described(places)), count
    _memory, workspace, size = workspace_of(code.attention_workspace_size(*arguments))
    code.check(code.attend(*arguments, workspace, size, shared_pool(code) if count > 1 else None), "attention")
    return y


def _rows_in(name: str, array: NDArray[Any], named: Any) -> Rows:
    """Quantised blocks are bytes, and need their type named."""
    own = _NAMES.get(array.dtype.name)
    kind = str(named).upper() if named else own
    if kind not in CACHE_TYPES or (kind != own and array.dtype != np.uint8):
        raise TmacError(
            f"{name} is {array.dtype}{f', named as {named}' if named else ''}: a cache is float16 or bfloat16, "
            "or the uint8 blocks of Q8_0 or Q4_0 with `key_type` or `value_type`"
        )
    blocks, over = divmod(array.shape[-1] * array.itemsize, CACHE_TYPES[kind].nbytes)
    if over:
        raise TmacError(f"{name} has rows of {array.shape[-1]} bytes, which is no whole number of {kind} blocks")
    return Rows(kind, blocks * CACHE_TYPES[kind].values)


def _as_mask(mask: ArrayLike, shape: tuple[int, int, int, int]) -> NDArray[np.float16]:
    """From any that broadcasts to (sequences, heads, tokens, keys). Its first two axes may stay at 1."""
    given = np.asarray(mask)
    if given.dtype == bool:
        given = np.where(given, np.float16(0), np.float16(-np.inf))
    if given.dtype != np.float16:
        with np.errstate(over="ignore"):  # a float32's lowest number is a usual way to write -inf
            given = as_floats("mask", given).astype(np.float16)
    sizes = (1,) * (4 - given.ndim) + given.shape
    if given.ndim > 4 or any(size not in (1, whole) for size, whole in zip(sizes, shape, strict=True)):
        raise TmacError(f"mask has shape {given.shape}, which doesn't broadcast to {shape}")
    return np.broadcast_to(given, (*sizes[:2], *shape[2:])).swapaxes(1, 2)


def _dense_rows(array: NDArray[Any]) -> NDArray[Any]:
    """A cache is read as it lies, unless its rows have gaps or odd addresses."""
    unit = max(2, array.itemsize)
    is_aligned = not any(each % unit for each in (array.ctypes.data, *array.strides[:-1]))
    return array if is_aligned and array.strides[-1] == array.itemsize else array.copy()
