"""ik_llama.cpp's matrix multiplication: the libggml of the build that $IK_LLAMA_CPP names."""

import ctypes
import functools
import os
from ctypes import POINTER, c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..runtime.attention import Call
from ..runtime.errors import TmacError
from ..runtime.weights import QuantizedWeights
from .contender import Contender, activations
from .ggml import TYPE_IDS, Ggml, Graph
from .ggml_attention import AttentionGraph
from .ggml_encoding import encode
from .llama_cpp import in_this_process

_ROOM = 1 << 20  # in a context, for what describes its tensors


class Plan(ctypes.Structure):
    """Its later fields vary from version to version, and are left as ggml set them."""

    _fields_ = (("work_size", c_size_t), ("work_data", c_void_p), ("rest", c_size_t * 16))


def version() -> str:
    return f"the build in {os.environ.get('IK_LLAMA_CPP')}"


def contenders(weights: QuantizedWeights, x: NDArray[np.float32], threads: int, copies: int) -> list[Contender]:
    """One for the plain blocks, and one for them as `-rtr 1` repacks them."""
    ggml, x = in_this_process(library()), activations(weights, x, threads, copies)
    if (encoded := encode(weights)) is None:
        return []
    name, blocks = encoded
    own_name = ggml("type_name", TYPE_IDS[name])  # the fork has types of its own
    if not (own_name and ggml.text(own_name).upper().startswith(name)):
        return []
    found = []
    for suffix in ("", ", repacked"):
        graph = _Products(ggml, TYPE_IDS[name], blocks, x, copies, repack=bool(suffix))
        run = _Planned(graph.graph, threads)
        found.append(Contender(f"ik_llama.cpp {name}{suffix}", run, copies, blocks.nbytes, graph.output))
    return found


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
        ggml.iqk_repack_tensor.argtypes = [c_void_p]
        ggml.ggml_graph_plan.argtypes, ggml.ggml_graph_plan.restype = [c_void_p, c_int], Plan
        ggml.ggml_graph_compute.argtypes = [c_void_p, POINTER(Plan)]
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


class _Products(Graph):
    """One for each copy of the weights."""

    def __init__(
        self, ggml: Ggml, type_id: int, blocks: NDArray[np.uint8], x: NDArray[np.float32], copies: int, repack: bool
    ) -> None:
        (batch, inputs), outputs = x.shape, len(blocks)
        super().__init__(ggml, (batch, outputs))
        room = copies * (blocks.nbytes + 4 * batch * outputs + 4096) + 2 * x.nbytes + _ROOM
        context, weights = self.context(room, with_data=True), ggml.process.holding(blocks)
        # Neighbouring products with one source would be fused, and round it only once.
        sources = [self.tensor(context, TYPE_IDS["F32"], (inputs, batch, 1), ggml.process.holding(x)) for _ in range(2)]
        self.graph = ggml("new_graph_custom", context, copies + 2, False)
        for number in range(copies):
            matrix = self.tensor(context, type_id, (inputs, outputs, 1), weights)
            if repack:
                library().iqk_repack_tensor(matrix)
            self.result = ggml("mul_mat", context, matrix, sources[number % 2])
            ggml("build_forward_expand", self.graph, self.result)
