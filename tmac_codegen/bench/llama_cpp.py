"""llama.cpp's matrix multiplication: the libggml that llama-cpp-python builds, called through ctypes.

Built with OpenMP, ggml leaves its workers spinning after a pass, for as long as the OpenMP runtime chooses:
milliseconds with GCC's, and 200 ms with LLVM's. Let them fall asleep before timing anything else.
"""

import ctypes
import functools
import importlib.metadata
import importlib.util
import itertools
import sys
import weakref
from contextlib import ExitStack
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from ..machines.target import architecture, architectures
from ..runtime.attention import Call
from ..runtime.errors import TmacError
from ..runtime.weights import QuantizedWeights
from ..targets import Target
from . import ggml_attention
from .contender import Contender, activations, missing_peer
from .ggml_attention import ContextParams
from .ggml_encoding import encode

TYPE_IDS = {kind.name: kind.value for kind in GGMLQuantizationType} | {"Q2_0": 42}

_LOG_WARNING = 3


def version() -> str:
    ggml = library().ggml_version().decode()
    return f"ggml {ggml} (llama-cpp-python {importlib.metadata.version('llama-cpp-python')})"


def contenders(weights: QuantizedWeights, x: NDArray[np.float32], threads: int, copies: int) -> list[Contender]:
    """One for the plain blocks, and one for each of ggml's rearranged layouts that takes this type and shape."""
    ggml = library()
    x = activations(weights, x, threads, copies)
    if (encoded := encode(weights)) is None:
        return []
    type_name, blocks = encoded
    found = []
    for suffix, buffer_type in _buffer_types(ggml).items():
        graph = _Graph(ggml, buffer_type, TYPE_IDS[type_name], weights.outputs, x, threads, copies)
        if graph.is_supported():
            graph.load(blocks)
            found.append(Contender(f"llama.cpp {type_name}{suffix}", graph.run, copies, graph.nbytes, graph.output))
    return found


def attending(call: Call, threads: int, copies: int) -> list[Contender]:
    return [ggml_attention.contender("llama.cpp", library().cpu_backend, call, threads, copies)]


class _PoolParams(ctypes.Structure):
    _fields_ = (
        ("cpumask", c_bool * 512),
        ("n_threads", c_int),
        ("prio", c_int),
        ("poll", c_uint32),
        ("strict_cpu", c_bool),
        ("paused", c_bool),
    )


_Logger = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)

# Each function's result type, then its arguments' types.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_version": (c_char_p,),
    "ggml_log_set": (None, _Logger, c_void_p),
    "ggml_get_type_traits": (c_void_p, c_int),
    "ggml_init": (c_void_p, ContextParams),
    "ggml_free": (None, c_void_p),
    "ggml_tensor_overhead": (c_size_t,),
    "ggml_graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "ggml_new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "ggml_mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "ggml_new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_threadpool_params_init": (None, POINTER(_PoolParams), c_int),
    "ggml_threadpool_new": (c_void_p, POINTER(_PoolParams)),
    "ggml_threadpool_pause": (None, c_void_p),
    "ggml_threadpool_free": (None, c_void_p),
    "ggml_backend_cpu_reg": (c_void_p,),
    "ggml_backend_reg_dev_get": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "ggml_backend_cpu_init": (c_void_p,),
    "ggml_backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "ggml_backend_cpu_set_threadpool": (None, c_void_p, c_void_p),
    "ggml_backend_supports_op": (c_bool, c_void_p, c_void_p),
    "ggml_backend_graph_compute": (c_int, c_void_p, c_void_p),
    "ggml_backend_free": (None, c_void_p),
    "ggml_backend_cpu_buffer_type": (c_void_p,),
    "ggml_backend_buft_name": (c_char_p, c_void_p),
    "ggml_backend_buft_get_alloc_size": (c_size_t, c_void_p, c_void_p),
    "ggml_backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    **{
        f"ggml_cpu_has_{extension}": (c_int,)
        for each in architectures().values()
        for extension in each.ggml_names.values()
    },
}


def _log(level: int, text: bytes, _: object) -> None:
    """By default, ggml prints a line for every tensor that it repacks."""
    if level >= _LOG_WARNING:
        sys.stderr.write(text.decode(errors="replace"))


_LOGGER = _Logger(_log)  # must live as long as ggml does


@functools.cache
def library() -> SimpleNamespace:
    """ggml's functions, typed. The package is not imported: that would load all of llama.cpp."""
    package = importlib.util.find_spec("llama_cpp")
    if package is None or package.origin is None:
        raise missing_peer("llama-cpp-python")
    folder = Path(package.origin).parent / "lib"
    file_name = {"win32": "ggml-{}.dll", "darwin": "libggml-{}.dylib"}.get(sys.platform, "libggml-{}.so")
    ggml = SimpleNamespace()
    try:
        base, cpu = (ctypes.CDLL(str(folder / file_name.format(part))) for part in ("base", "cpu"))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(cpu, name, None) or getattr(base, name)
            function.restype, function.argtypes = result, arguments
            setattr(ggml, name, function)
    except (OSError, AttributeError) as error:
        raise _no_baseline(f"has no usable libggml ({error})") from None
    if not hasattr(base, "dequantize_row_q2_0"):  # the newest of TYPE_IDS; ggml aborts on an id that it doesn't know
        raise _no_baseline("is too old to have the type Q2_0")
    ggml.cpu_backend = cpu
    ggml.ggml_log_set(_LOGGER, None)
    return ggml


def _no_baseline(reason: str) -> TmacError:
    return TmacError(
        f"the installed llama-cpp-python {reason}: uninstall it, then build it on this machine with "
        '`pip install --no-cache-dir --no-binary llama-cpp-python ".[peers]"` in the checkout'
    )


def require_baseline(target: Target) -> None:
    for feature, extension in architecture(target.arch).ggml_names.items():
        if feature in target.features and not getattr(library(), f"ggml_cpu_has_{extension}")():
            raise _no_baseline(f"was built without {extension.upper()}, which {target.name} has, so it is no baseline")


def crash_advice(batch: int) -> str:
    """GCC 12 takes `_tile_loadconfig` to read 8 bytes of its 64, and drops ggml's stores of the tiles' shapes."""
    if batch == 1 or not library().ggml_cpu_has_amx_int8():
        return ""
    return (
        ". llama.cpp's AMX batches crash if GCC 12 built them: "
        "build llama-cpp-python again with Clang, or with CXXFLAGS='-fno-tree-dse -fno-dse'"
    )


def _buffer_types(ggml: SimpleNamespace) -> dict[str, int]:
    """Where ggml can keep weights, by what each adds to a contender's name."""
    registry = ggml.ggml_backend_cpu_reg()
    address = ggml.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
    extras = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)(ggml.ggml_backend_reg_dev_get(registry, 0))
    found = {"": ggml.ggml_backend_cpu_buffer_type()}
    for extra in itertools.takewhile(bool, extras):  # the list ends with a null
        name = ggml.ggml_backend_buft_name(extra).decode().removeprefix("CPU_")
        found[", repacked" if name == "REPACK" else f", repacked for {name}"] = extra
    return found


class _Graph:
    """One product for each copy of the weights. It owns its memory and its threads."""

    def __init__(
        self,
        ggml: SimpleNamespace,
        buffer_type: int,
        type_id: int,
        outputs: int,
        x: NDArray[np.float32],
        threads: int,
        copies: int,
    ) -> None:
        self._ggml, self._owned = ggml, ExitStack()
        weakref.finalize(self, self._owned.close)
        batch, inputs = x.shape
        self._shape = batch, outputs

        stored = self._context(copies)
        self._weights = [ggml.ggml_new_tensor_2d(stored, type_id, inputs, outputs) for _ in range(copies)]
        self._allocate(stored, buffer_type)
        self.nbytes: int = ggml.ggml_backend_buft_get_alloc_size(buffer_type, self._weights[0])

        size = copies + 1  # of the graph's longer list, its leaves
        working = self._context(size, ggml.ggml_graph_overhead_custom(size, False))
        source = ggml.ggml_new_tensor_2d(working, TYPE_IDS["F32"], inputs, batch)
        self._graph = ggml.ggml_new_graph_custom(working, size, False)
        for matrix in self._weights:
            self._product = ggml.ggml_mul_mat(working, matrix, source)
            ggml.ggml_build_forward_expand(self._graph, self._product)
        self._allocate(working, ggml.ggml_backend_cpu_buffer_type())
        ggml.ggml_backend_tensor_set(source, x.ctypes.data, 0, x.nbytes)

        params = _PoolParams()
        ggml.ggml_threadpool_params_init(params, threads)
        params.paused = True  # a pass wakes the pool
        self._pool = self._own(ggml.ggml_threadpool_new(params), ggml.ggml_threadpool_free)
        self._backend = self._own(ggml.ggml_backend_cpu_init(), ggml.ggml_backend_free)
        ggml.ggml_backend_cpu_set_n_threads(self._backend, threads)
        ggml.ggml_backend_cpu_set_threadpool(self._backend, self._pool)

    def is_supported(self) -> bool:
        """Ask before `load`, which crashes on a type or a shape that the buffer can't rearrange."""
        return bool(self._ggml.ggml_backend_supports_op(self._backend, self._product))

    def load(self, blocks: NDArray[np.uint8]) -> None:
        for matrix in self._weights:
            self._ggml.ggml_backend_tensor_set(matrix, blocks.ctypes.data, 0, blocks.nbytes)

    def run(self) -> None:
        status = self._ggml.ggml_backend_graph_compute(self._backend, self._graph)
        self._ggml.ggml_threadpool_pause(self._pool)  # stops ggml's own workers polling; OpenMP's take no notice
        if status:
            raise RuntimeError(f"ggml failed to compute the graph, with status {status}")

    def output(self) -> NDArray[np.float32]:
        y = np.empty(self._shape, np.float32)
        self._ggml.ggml_backend_tensor_get(self._product, y.ctypes.data, 0, y.nbytes)
        return y

    def _context(self, tensors: int, extra_bytes: int = 0) -> int:
        params = ContextParams(tensors * self._ggml.ggml_tensor_overhead() + extra_bytes, None, True)
        return self._own(self._ggml.ggml_init(params), self._ggml.ggml_free)

    def _allocate(self, context: int, buffer_type: int) -> None:
        buffer = self._ggml.ggml_backend_alloc_ctx_tensors_from_buft(context, buffer_type)
        self._own(buffer, self._ggml.ggml_backend_buffer_free)

    def _own(self, handle: int | None, free: Any) -> int:
        if handle is None:
            raise MemoryError("ggml ran out of memory")
        self._owned.callback(free, handle)
        return handle
