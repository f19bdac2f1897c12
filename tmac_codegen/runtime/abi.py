"""The C interface of `tmac.h`, through ctypes."""

import contextlib
import ctypes
import hashlib
import os
import shutil
import tempfile
import threading
from ctypes import c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from . import cpu
from .errors import TmacError
from .files import is_stale

ALIGNMENT = 64
HEADER_BYTES = 64
HEADER = np.dtype(
    [("magic", "S8"), ("version", "<u4"), ("zero", "<f4"), ("layout", "<u8"), ("outputs", "<i8"), ("inputs", "<i8")]
)
PRODUCT = np.dtype(
    [(name, "<i8") for name in ("layer", "batch", "y", "y_stride", "x_rows", "y_rows", "first_output", "outputs")]
)


class CLayer(ctypes.Structure):
    _fields_ = (
        ("outputs", c_int64),
        ("inputs", c_int64),
        ("output_tile", c_int64),
        ("threads", c_int64),
        ("internal", c_void_p * 8),
    )


class CSource(ctypes.Structure):
    _fields_ = (
        ("codes", c_void_p),
        ("scales", c_void_p),
        ("zeros", c_void_p),
        ("zero", c_float),
        ("offsets", c_void_p),
        ("sub_scales", c_void_p),
        ("sub_offsets", c_void_p),
        ("codebook", c_void_p),
        ("factors", c_void_p),
    )


class CFile(ctypes.Structure):
    _fields_ = (("layers", c_int64), ("internal", c_void_p * 7))


class CStored(ctypes.Structure):
    _fields_ = (
        ("outputs", c_int64),
        ("inputs", c_int64),
        ("packed", c_void_p),
        ("packed_size", c_size_t),
        ("format", ctypes.c_char * 96),
        ("internal", c_void_p * 12),
    )


class Code:
    """A loaded shared library's functions, without their prefix. One that an older bundle lacks fails when called."""

    def __init__(self, binary: bytes, prefix: str) -> None:
        self.library = library = load_library(binary)

        def function(name: str, result: Any, *arguments: Any) -> Any:
            def missing(*given: object) -> NoReturn:
                raise TmacError(f"this bundle is from a release that had no {prefix}_{name}: export it again")

            if not hasattr(library, f"{prefix}_{name}"):
                return missing
            return ctypes.CFUNCTYPE(result, *arguments)((f"{prefix}_{name}", library))

        pointer, size, count = c_void_p, c_size_t, c_int64
        self.error_text = function("error_text", c_char_p, c_int)
        self.find = function("find", c_int, c_char_p, count, count, c_int, pointer)
        self.set_matrix_threads = function("set_matrix_threads", c_int, pointer, c_int)
        self.target = function("target", c_char_p, pointer)
        self.packed_size = function("packed_size", size, pointer)
        self.workspace_size = function("workspace_size", size, pointer, count)
        self.round_scale = function("round_scale", c_float, pointer, c_float)
        self.pack = function("pack", c_int, pointer, pointer, pointer, size)
        self.pack_gguf = function("pack_gguf", c_int, pointer, c_int, pointer, size, pointer, size, pointer)
        self.bind = function("bind", c_int, pointer, pointer, size, pointer, pointer)
        self.matmul = function("matmul", c_int, pointer, pointer, count, pointer, pointer, size, pointer)
        self.pool_create = function("pool_create", c_int, c_int, pointer)
        self.group_workspace_size = function("group_workspace_size", size, pointer, count, count)
        self.matmul_group = function("matmul_group", c_int, pointer, count, pointer, count, pointer, size, pointer)
        self.find_attention = function("find_attention", c_int, c_char_p, count, c_char_p, count, pointer)
        self.attention_workspace_size = function("attention_workspace_size", size, pointer, pointer, c_int)
        self.attend = function("attend", c_int, pointer, pointer, c_int, pointer, size, pointer)

    def check(self, error: int, subject: object) -> None:
        if error:
            raise TmacError(f"{subject}: {self.error_text(error).decode()}")


_loaded: dict[bytes, ctypes.CDLL] = {}
_loading = threading.Lock()
_MFD_CLOEXEC = 1
_FOLDER_PREFIX = "tmac-loaded-library-"


def load_library(binary: bytes) -> ctypes.CDLL:
    """Loads a private copy: the loader knows a library by its path, and would hand back an earlier export's code."""
    key = hashlib.sha256(binary).digest()
    with _loading:
        if key not in _loaded:
            has_memfd = cpu.SYSTEM == "linux" and hasattr(ctypes.CDLL(None), "memfd_create")
            _loaded[key] = (_load_from_memory if has_memfd else _load_from_file)(binary)
        return _loaded[key]


def _load_from_memory(binary: bytes) -> ctypes.CDLL:
    """It asks libc, since conda's Pythons have no `os.memfd_create`."""
    # It stays open, so that no later library gets the same path.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"tmac", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb", closefd=False) as file:
        file.write(binary)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def _load_from_file(binary: bytes) -> ctypes.CDLL:
    """Windows removes no library that is loaded, so each process clears away those of earlier ones."""
    if not _loaded:
        for old in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*"):
            with contextlib.suppress(OSError):
                if is_stale(old):
                    shutil.rmtree(old)
    folder = tempfile.mkdtemp(prefix=_FOLDER_PREFIX)
    try:
        path = Path(folder, f"{hashlib.sha256(binary).hexdigest()}.library")
        path.write_bytes(binary)
        return ctypes.CDLL(str(path))
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    room = np.empty(size + ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % ALIGNMENT :][:size]


def address(array: NDArray[Any] | None) -> int | None:
    return None if array is None else array.ctypes.data


def address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0
