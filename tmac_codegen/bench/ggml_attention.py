"""FLASH_ATTN_EXT in either peer's libggml, on a cache that lies as llama.cpp's does."""

import ctypes
import weakref
from ctypes import POINTER, c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from ..runtime.attention import Call
from .contender import Contender

_ROOM = 1 << 22  # in a context, for what describes its tensors and its graph
_MASK_TOKENS = 64  # some versions want a mask of whole multiples of this


class ContextParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Plan(ctypes.Structure):
    """Its later fields vary from version to version, and are left as ggml set them."""

    _fields_ = (("work_size", c_size_t), ("work_data", c_void_p), ("rest", c_size_t * 16))


# Each function's result type, then its arguments' types.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "init": (c_void_p, ContextParams),
    "free": (None, c_void_p),
    "new_tensor_3d": (c_void_p, c_void_p, c_int, *[c_int64] * 3),
    "get_data": (c_void_p, c_void_p),
    "permute": (c_void_p, c_void_p, c_void_p, *[c_int] * 4),
    "flash_attn_ext": (c_void_p, *[c_void_p] * 5, *[c_float] * 3),
    "new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "graph_plan": (Plan, c_void_p, c_int, c_void_p),  # only llama.cpp reads the last, a thread pool
    "graph_compute": (c_int, c_void_p, POINTER(Plan)),
}


def contender(name: str, library: ctypes.CDLL, call: Call, threads: int, copies: int) -> Contender:
    graph = _Graph(library, call, threads, copies)
    return Contender(name, graph.run, copies, call.k.nbytes + call.v.nbytes, graph.output)


class _Graph:
    """One node for each copy of the cache, of one sequence with a mask."""

    def __init__(self, library: ctypes.CDLL, call: Call, threads: int, copies: int) -> None:
        assert call.mask is not None
        ggml = {name: ctypes.CFUNCTYPE(*types)((f"ggml_{name}", library)) for name, types in _SIGNATURES.items()}
        mask = np.pad(call.mask[0, :, 0], ((0, -call.shape[0] % _MASK_TOKENS), (0, 0)), constant_values=-np.inf)
        room = copies * (call.k.nbytes + call.v.nbytes + 4 * int(np.prod(call.shape)) + 4096) + call.q.nbytes
        context = ggml["init"](ContextParams(room + mask.nbytes + _ROOM, None, False))
        weakref.finalize(self, ggml["free"], context)

        def tensor(type: str, size: int, array: NDArray[Any]) -> Any:
            made = ggml["new_tensor_3d"](context, GGMLQuantizationType[type], size, array.shape[1], len(array))
            ctypes.memmove(ggml["get_data"](made), array.tobytes(), array.nbytes)
            return made

        def by_heads(type: str, size: int, array: NDArray[Any]) -> Any:
            return ggml["permute"](context, tensor(type, size, array[0]), 0, 2, 1, 3)

        keys, values = call.cache.keys, call.cache.values
        q, bias = by_heads("F32", keys.size, call.q), tensor("F16", mask.shape[1], mask[None])
        self._graph = ggml["new_graph_custom"](context, 4 * copies + 8, False)
        for _ in range(copies):
            k, v = by_heads(keys.type, keys.size, call.k), by_heads(values.type, values.size, call.v)
            result = ggml["flash_attn_ext"](context, q, k, v, bias, call.scale, 0, 0)
            ggml["build_forward_expand"](self._graph, result)
        self._plan = ggml["graph_plan"](self._graph, threads, None)
        self._work = np.zeros(self._plan.work_size + 1, np.uint8)
        self._plan.work_data = self._work.ctypes.data
        self._compute, self._result, self._shape = ggml["graph_compute"], ggml["get_data"](result), call.shape

    def run(self) -> None:
        if status := self._compute(self._graph, self._plan):
            raise RuntimeError(f"ggml failed to compute the graph, with status {status}")

    def output(self) -> NDArray[np.float32]:
        y = np.empty(self._shape, np.float32)
        ctypes.memmove(y.ctypes.data, self._result, y.nbytes)
        return y.reshape(len(y), -1)
