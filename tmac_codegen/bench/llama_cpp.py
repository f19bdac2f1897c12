"""llama.cpp's kernels: the CPU backend of an installed libggml, reached through its registry, here or on a device.

Built with OpenMP, ggml leaves its workers spinning after a pass. Let them fall asleep before timing anything else.
"""

import ctypes
import functools
import importlib.util
import shutil
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..devices.harness import harness
from ..devices.process import Block
from ..llama_cpp.baseline import Baseline
from ..llama_cpp.places import BENCH, INSTALLING
from ..runtime import cpu
from ..runtime.abi import address_of
from ..runtime.attention import Call
from ..runtime.errors import TmacError
from ..runtime.weights import QuantizedWeights
from ..targets import Target, find_target
from .contender import Contender, activations
from .ggml import TYPE_IDS, Ggml, Graph
from .ggml_attention import AttentionGraph
from .ggml_encoding import encode

_POOL_PARAMS_BYTES, _POLL_OFFSET = 1024, 520  # room for a ggml_threadpool_params, and where its `poll` is
_LIBRARY_FOLDERS = ".", "lib", "lib64", "bin", "build/bin", "../lib", "Library/bin"


class LlamaCpp:
    def __init__(self, ggml: Ggml, backends: str) -> None:
        """`backends` is the folder of those that ggml loads by name, if it was built so."""
        self.ggml = ggml
        ggml("log_set", ggml.adapter("be_quiet"), 0)  # or it prints a line for every tensor that it repacks
        if not ggml("backend_reg_by_name", "CPU"):
            ggml("backend_load_all_from_path", backends)
        if not (registry := ggml("backend_reg_by_name", "CPU")):
            raise TmacError(f"the ggml in {backends} has no backend for this CPU")
        self._registry, self._device = registry, ggml("backend_reg_dev_get", registry, 0)

    @functools.cached_property
    def features(self) -> list[str]:
        listed = self.ggml.process.call(self._offered("backend_get_features"), self._registry)  # names and values
        return [self.ggml.text(name) for name in self.ggml.pointers(listed, 2)]

    def baseline(self, target: Target) -> Baseline:
        version, commit = (self.ggml.text(self.ggml(name)) for name in ("version", "commit"))
        return Baseline.of(f"ggml {version} ({commit})", self.features, target)

    def contenders(
        self, weights: QuantizedWeights, x: NDArray[np.float32], threads: int, copies: int
    ) -> list[Contender]:
        """One for the plain blocks, and one for each of ggml's rearranged layouts that takes this type and shape."""
        ggml, x = self.ggml, activations(weights, x, threads, copies)
        if (encoded := encode(weights)) is None:
            return []
        name, blocks = encoded
        lower = name.lower().replace("_k", "_K")
        if not ggml.find(f"dequantize_row_{lower}"):  # it is too old, and would abort on the type's id
            return []
        found, data = [], ggml.process.holding(blocks)
        for suffix, buffer_type in self._buffer_types().items():
            graph = _Products(ggml, buffer_type, TYPE_IDS[name], weights.outputs, x, copies)
            # Loading crashes on a type or a shape that the buffer can't rearrange.
            if ggml("backend_dev_supports_op", self._device, graph.result) & 0xFF:
                graph.load(data)
                found.append(self._contender(f"llama.cpp {name}{suffix}", graph, threads, copies))
            else:
                graph.owned.close()
        return found

    def attending(self, call: Call, threads: int, copies: int) -> list[Contender]:
        return [self._contender("llama.cpp", AttentionGraph(self.ggml, call, copies), threads, copies)]

    def _offered(self, name: str) -> int:
        if not (address := self.ggml("backend_reg_get_proc_address", self._registry, f"ggml_{name}")):
            raise TmacError(f"this ggml's CPU backend lacks ggml_{name}: it is too old")
        return address

    def _buffer_types(self) -> dict[str, int]:
        """Where ggml can keep weights, by what each adds to a contender's name."""
        ggml = self.ggml
        found = {"": ggml("backend_cpu_buffer_type")}
        for extra in ggml.pointers(ggml.process.call(self._offered("backend_dev_get_extra_bufts"), self._device)):
            name = ggml.text(ggml("backend_buft_name", extra)).removeprefix("CPU_")
            found[", repacked" if name == "REPACK" else f", repacked for {name}"] = extra
        return found

    def _contender(self, name: str, graph: "_Products | AttentionGraph", threads: int, copies: int) -> Contender:
        ggml, process = self.ggml, self.ggml.process
        ggml("threadpool_params_init", params := process.allocate(_POOL_PARAMS_BYTES), threads)
        process.call(process.memcpy, int(params) + _POLL_OFFSET, process.holding(bytes(4)), 4)  # idle workers sleep
        pool = graph.own(process.call(self._offered("threadpool_new"), params), self._offered("threadpool_free"))
        backend = graph.own(ggml("backend_dev_init", self._device, 0), ggml.address("backend_free"))
        process.call(self._offered("backend_set_n_threads"), backend, threads)
        process.call(self._offered("backend_cpu_set_threadpool"), backend, pool)
        call = ggml.address("backend_graph_compute"), backend, graph.graph

        def run() -> None:
            if status := process.call(*call) & 0xFF:
                raise TmacError(f"ggml failed to compute the graph, with status {status}")

        return Contender(name, run, copies, graph.nbytes, graph.output, call)


@functools.cache
def installed(named: str | None = None) -> LlamaCpp:
    """In this process. By default, llama-cpp-python's, which is built for this CPU, or else the one on the PATH."""
    if named is not None:
        root = Path(named).resolve()
    elif (package := importlib.util.find_spec("llama_cpp")) and package.origin:  # importing would load all of llama.cpp
        root = Path(package.origin).parent
    elif program := shutil.which(BENCH):
        root = Path(program).resolve()
    else:
        raise TmacError(f"there is no llama.cpp ({BENCH}) on the PATH, and no llama-cpp-python. {INSTALLING}")
    root = root.parent if root.is_file() else root
    name = {"windows": "ggml{}.dll", "macos": "libggml{}.dylib"}.get(cpu.SYSTEM, "libggml{}.so")
    folders = [root / each for each in _LIBRARY_FOLDERS]
    if not (folder := next((each for each in folders if (each / name.format("")).is_file()), None)):
        raise TmacError(f"{root} has no {name.format('')}: llama.cpp must be built with BUILD_SHARED_LIBS=ON")
    try:
        libraries = [ctypes.CDLL(str(folder / name.format(part))) for part in ("-base", "")]
    except OSError as error:
        raise TmacError(f"the ggml in {folder} can't be loaded: {error}") from None
    backends = next((each for each in folders if any(each.glob("*ggml-cpu*"))), folder)
    return LlamaCpp(in_this_process(*libraries), str(backends))


def in_this_process(*libraries: ctypes.CDLL) -> Ggml:
    def find(name: str) -> int:
        return next((address_of(each[name]) for each in libraries if hasattr(each, name)), 0)

    return Ggml(harness(find_target("host")), find_target("host"), find)


def crash_advice(baseline: Baseline | None, batch: int) -> str:
    """GCC 12 takes `_tile_loadconfig` to read 8 bytes of its 64, and drops ggml's stores of the tiles' shapes."""
    if batch == 1 or not baseline or "AMX_INT8" not in (baseline.instruction_sets or ()):
        return ""
    return (
        ". llama.cpp's AMX batches crash if GCC 12 built them: "
        "build it again with Clang, or with CXXFLAGS='-fno-tree-dse -fno-dse'"
    )


class _Products(Graph):
    """One for each copy of the weights."""

    def __init__(
        self, ggml: Ggml, buffer_type: int, type_id: int, outputs: int, x: NDArray[np.float32], copies: int
    ) -> None:
        super().__init__(ggml, (len(x), outputs))
        (batch, inputs), each = x.shape, ggml("tensor_overhead")
        stored = self.context(copies * each, with_data=False)
        self._weights = [ggml("new_tensor_2d", stored, type_id, inputs, outputs) for _ in range(copies)]
        self._allocate(stored, buffer_type)
        self.nbytes = ggml("backend_buft_get_alloc_size", buffer_type, self._weights[0])

        size = copies + 1  # of the graph's longer list, its leaves
        working = self.context(size * each + ggml("graph_overhead_custom", size, False), with_data=False)
        source = ggml("new_tensor_2d", working, TYPE_IDS["F32"], inputs, batch)
        self.graph = ggml("new_graph_custom", working, size, False)
        for matrix in self._weights:
            self.result = ggml("mul_mat", working, matrix, source)
            ggml("build_forward_expand", self.graph, self.result)
        self._allocate(working, ggml("backend_cpu_buffer_type"))
        ggml("backend_tensor_set", source, ggml.process.holding(x), 0, x.nbytes)

    def load(self, blocks: Block) -> None:
        for matrix in self._weights:
            self.ggml.process.call(self.ggml.address("backend_tensor_set"), matrix, blocks, 0, blocks.size)

    def _allocate(self, context: int, buffer_type: int) -> None:
        buffer = self.ggml("backend_alloc_ctx_tensors_from_buft", context, buffer_type)
        self.own(buffer, self.ggml.address("backend_buffer_free"))
