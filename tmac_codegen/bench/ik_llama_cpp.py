"""ik_llama.cpp's matrix multiplication: the libggml of the build that $IK_LLAMA_CPP names, called through ctypes."""

import ctypes
import functools
import os
import weakref
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime.attention import Call
from ..runtime.errors import TmacError
from ..runtime.weights import QuantizedWeights
from .contender import Contender, activations
from .ggml import TYPE_IDS
from .ggml_attention import AttentionGraph
from .ggml_encoding import encode
from .llama_cpp import in_this_process

_ROOM = 1 << 20  # in a context, for what describes its tensors


class ContextParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Plan(ctypes.Structure):
    """Its later fields vary from version to version, and are left as ggml set them."""

    _fields_ = (("work_size", c_size_t), ("work_data", c_void_p), ("rest", c_size_t * 16))


# Each function's result type, then its arguments' types.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_type_name": (c_char_p, c_int),
    "ggml_init": (c_void_p, ContextParams),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "ggml_get_data": (c_void_p, c_void_p),
    "ggml_mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "ggml_new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_graph_plan": (Plan, c_void_p, c_int),
    "ggml_graph_compute": (c_int, c_void_p, POINTER(Plan)),
    "iqk_repack_tensor": (None, c_void_p),
}


def version() -> str:
    return f"the build in {os.environ.get('IK_LLAMA_CPP')}"


def contenders(weights: QuantizedWeights, x: NDArray[np.float32], threads: int, copies: int) -> list[Contender]:
    """One for the plain blocks, and one for them as `-rtr 1` repacks them."""
    ggml, x = library(), activations(weights, x, threads, copies)
    if (encoded := encode(weights)) is None:
        return []
    name, blocks = encoded
    if not (ggml.ggml_type_name(TYPE_IDS[name]) or b"").decode().upper().startswith(name):  # the fork has its own types
        return []
    graphs = {"": _Graph(TYPE_IDS[name], blocks, x, threads, copies, repack=False)}
    graphs[", repacked"] = _Graph(TYPE_IDS[name], blocks, x, threads, copies, repack=True)
    return [
        Contender(f"ik_llama.cpp {name}{suffix}", graph.run, copies, blocks.nbytes, graph.output)
        for suffix, graph in graphs.items()
    ]


def attending(call: Call, threads: int, copies: int) -> list[Contender]:
    graph = AttentionGraph(in_this_process(library()), call, copies)
    return [Contender("ik_llama.cpp", _Planned(graph.graph, threads), copies, graph.nbytes, graph.output)]


@functools.cache
def library() -> ctypes.CDLL:
    if not (folder := os.environ.get("IK_LLAMA_CPP")):
        raise TmacError("set IK_LLAMA_CPP to the folder of a build of https://github.com/ikawrakow/ik_llama.cpp")
    if not (path := next(Path(folder).glob("**/libggml.so"), None)):
        raise TmacError(f"IK_LLAMA_CPP is {folder}, which has no libggml.so: build it with BUILD_SHARED_LIBS=ON")
    try:
        ggml = ctypes.CDLL(str(path))
        for name, (result, *arguments) in _SIGNATURES.items():
            getattr(ggml, name).restype, getattr(ggml, name).argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise TmacError(f"{path} is not ik_llama.cpp's libggml: {error}") from None
    return ggml


class _Planned:
    """Calling it computes the graph."""

    def __init__(self, graph: int, threads: int) -> None:
        self._graph, self._plan = graph, library().ggml_graph_plan(graph, threads)
        self._work = np.zeros(self._plan.work_size + 1, np.uint8)
        self._plan.work_data = self._work.ctypes.data

    def __call__(self) -> None:
        if status := library().ggml_graph_compute(self._graph, self._plan):
            raise RuntimeError(f"ik_llama.cpp failed to compute the graph, with status {status}")


class _Graph:
    """One product for each copy of the weights."""

    def __init__(
        self, type_id: int, blocks: NDArray[np.uint8], x: NDArray[np.float32], threads: int, copies: int, repack: bool
    ) -> None:
        ggml, (batch, inputs), outputs = library(), x.shape, len(blocks)
        room = copies * (blocks.nbytes + 4 * batch * outputs + 4096) + 2 * x.nbytes + _ROOM
        context = ggml.ggml_init(ContextParams(room, None, False))
        weakref.finalize(self, ggml.ggml_free, context)

        def tensor(type_id: int, rows: NDArray[Any]) -> Any:
            made = ggml.ggml_new_tensor_2d(context, type_id, inputs, len(rows))
            ctypes.memmove(ggml.ggml_get_data(made), rows.ctypes.data, rows.nbytes)
            return made

        # Neighbouring products with one source would be fused, and round it only once.
        sources = [tensor(TYPE_IDS["F32"], x) for _ in range(2)]
        self._graph, self._shape = ggml.ggml_new_graph_custom(context, copies + 2, False), (batch, outputs)
        for number in range(copies):
            matrix = tensor(type_id, blocks)
            if repack:
                ggml.iqk_repack_tensor(matrix)
            self._product = ggml.ggml_mul_mat(context, matrix, sources[number % 2])
            ggml.ggml_build_forward_expand(self._graph, self._product)
        self.run = _Planned(self._graph, threads)

    def output(self) -> NDArray[np.float32]:
        y = np.empty(self._shape, np.float32)
        ctypes.memmove(y.ctypes.data, library().ggml_get_data(self._product), y.nbytes)
        return y
