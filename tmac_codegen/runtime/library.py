"""A bundle, loaded."""

import ctypes
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import attention, cpu
from .abi import ALIGNMENT, CLayer, Code, CSource, address, address_of, aligned_bytes
from .attention import Call, CAttention
from .caches import Cache
from .errors import TmacError
from .files import PathLike
from .formats import Format
from .layer import Layer
from .layout import Layout
from .manifest import NAME, read_binary, read_manifest, shared_name
from .packed import Packed
from .store import Stored
from .weights import QuantizedWeights, as_floats


class Library:
    """The kernels in a folder that `tmac export` wrote. Any shape of an exported format works."""

    def __init__(self, folder: PathLike) -> None:
        manifest = read_manifest(Path(folder))
        self._open(str(folder), manifest, read_binary(Path(folder), manifest, shared_name(manifest)))

    @classmethod
    def in_memory(cls, files: Mapping[str, bytes], label: str = "the library") -> "Library":
        """From a bundle's files, as they were just built. Errors call it `label`."""
        library, manifest = cls.__new__(cls), json.loads(files[NAME])
        library._open(label, manifest, files[shared_name(manifest)])
        return library

    def _open(self, folder: str, manifest: dict[str, Any], binary: bytes) -> None:
        self.folder, self.manifest = folder, manifest
        if manifest["system"] != f"{cpu.ARCH}-{cpu.SYSTEMS[cpu.SYSTEM]}":
            raise TmacError(f"{folder} was exported for {manifest['system']}, so it runs only on such a device")
        self.code = Code(binary, manifest["name"])
        self.entries: dict[Format, dict[str, Any]] = {}  # for each format, the one that the C library picks here
        for entry in self.manifest["entries"]:
            layer = ctypes.byref(CLayer())
            self.code.find(entry["format"].encode(), 1, 1, 1, layer)
            if self.code.target(layer) == entry["target"].encode():
                self.entries[Layout.from_json(entry["layout"]).format] = entry
        self.caches: dict[Cache, dict[str, Any]] = {}  # likewise, for attention
        self._attention: dict[Cache, CAttention] = {}
        for entry in manifest.get("attention", []):
            found = attention.find(self.code, cache := Cache.from_json(entry["cache"]))
            if found and found.target == entry["target"].encode():
                self.caches[cache], self._attention[cache] = entry, found
        if not (self.entries or self.caches):
            unlisted = set((manifest["entries"] or manifest["attention"])[-1]["features"]) - cpu.features()
            missing = ", ".join(sorted(unlisted)) if unlisted and cpu.features() else "some of their instructions"
            raise TmacError(
                f"{self.folder} was exported for {', '.join(self.manifest['targets'])}, and this CPU lacks {missing}: "
                "export it for a target that `tmac targets` says runs here"
            )
        self.layouts = {format: Layout.from_json(entry["layout"]) for format, entry in self.entries.items()}

    def pack(self, weights: QuantizedWeights, bias: ArrayLike | None = None) -> Layer:
        """Packs weights in their own format, or else in the smallest of the bundle's that holds them exactly."""
        return self.layer(self.packed(weights, bias))

    def load(self, path: PathLike, name: str | None = None) -> Layer:
        """Maps a saved layer into memory. `name` picks one from a model's file."""
        stored = Stored(path)
        if name is None and len(stored) == 1:
            (name,) = stored
        if name is None or name not in stored:
            problem = "name one" if name is None else f"none is named {name!r}"
            raise TmacError(f"{path} holds {len(stored)} layers, such as {next(iter(stored), None)!r}: {problem}")
        return self.layer(stored[name])

    def load_model(self, path: PathLike) -> dict[str, Layer]:
        """Maps every layer of a file that `tmac export --weights` wrote."""
        return {name: self.layer(packed) for name, packed in Stored(path).items()}

    def attention(self, *operands: Any, threads: int | None = None, **options: Any) -> NDArray[np.float32]:
        """`attention(q, k, v, mask=None, ...)`, with the arguments of `attention.Call.of`."""
        return self.attend(Call.of(*operands, **options), threads)

    def attend(self, call: Call, threads: int | None = None) -> NDArray[np.float32]:
        return attention.attend(self.code, self.find_attention(call.cache), call, threads)

    def find_attention(self, cache: Cache) -> CAttention:
        if cache not in self._attention:
            raise TmacError(f"{self.folder} has no attention for this cache: export attention:1/1:{cache} too")
        return self._attention[cache]

    def packed(self, weights: QuantizedWeights, bias: ArrayLike | None = None, format: Format | None = None) -> Packed:
        require_quantized(weights)
        if format and format != weights.format and not weights.fits(format):
            raise TmacError(f"these weights are {weights.format.label}, which {format.label} can't hold")
        format = format or self._format_for(weights)
        if format.fixed_zero is not None and np.any(weights.zeros != format.fixed_zero):
            raise TmacError(
                f"{format.label} has kernels for a zero point of {format.fixed_zero} only, not {weights.zeros}"
            )
        if weights.codebook is not None and not np.isin(weights.codebook, np.arange(-128, 128)).all():
            raise TmacError("a codebook has a kernel only if its entries are whole numbers from -128 to 127")
        if bias is not None:
            bias = as_floats("bias", bias).copy()
            if bias.shape != (weights.outputs,):
                raise TmacError(f"bias has shape {bias.shape}, but these weights need ({weights.outputs},)")
        zeros, zero = (weights.zeros, 0.0) if isinstance(weights.zeros, np.ndarray) else (None, weights.zeros)
        rest = map(
            address, (weights.offsets, weights.sub_scales, weights.sub_offsets, weights.codebook, weights.factors)
        )
        source = CSource(address(weights.codes), address(weights.scales), address(zeros), zero, *rest)
        layer = ctypes.byref(self.find(format, weights.shape, weights.shape, 1))
        data = aligned_bytes(self.code.packed_size(layer))
        self.code.check(self.code.pack(layer, ctypes.byref(source), address(data), data.size), weights)
        order = None if weights.order is None else weights.order.copy()
        return Packed(self.layouts[format], weights.outputs, weights.inputs, data, bias, order)

    def layer(
        self, packed: Packed, tuned_as: tuple[int, int] | None = None, matrix_threads: int | None = None
    ) -> Layer:
        """Repacks weights that are in another layout. `tuned_as` takes another shape's choice of kernels.

        `matrix_threads` is how many threads use SME, in place of the number that tuning found.
        """
        if packed.layout not in self.layouts.values() or packed.data.ctypes.data % ALIGNMENT:
            packed = self.packed(packed.unpack(), packed.bias)
        shape = packed.outputs, packed.inputs

        def find(threads: int) -> CLayer:
            layer = self.find(packed.layout.format, shape, tuned_as or shape, threads)
            if matrix_threads is not None:
                error = self.code.set_matrix_threads(ctypes.byref(layer), matrix_threads)
                self.code.check(error, f"matrix_threads={matrix_threads}")
            return layer

        return Layer(self.code, find, packed)

    def find(self, format: Format, shape: tuple[int, int], tuned_as: tuple[int, int], threads: int) -> CLayer:
        layer = CLayer()
        error = self.code.find(str(format).encode(), *tuned_as, threads, ctypes.byref(layer))
        self.code.check(error, f"{format}:{shape[0]}x{shape[1]}")
        layer.outputs, layer.inputs = shape
        return layer

    def function(self, name: str) -> int:
        """The address of one of its C functions, named without the prefix."""
        return address_of(self.code.library[f"{self.manifest['name']}_{name}"])

    def _format_for(self, weights: QuantizedWeights) -> Format:
        if weights.format in self.layouts:
            return weights.format
        if fitting := [format for format in self.layouts if weights.fits(format)]:
            return min(fitting, key=lambda format: format.nbytes(*weights.shape))
        name, known = weights.format.label, ", ".join(each.with_both_names().label for each in self.layouts)
        raise TmacError(
            f"these weights are {name}, and {self.folder} has kernels for {known}: "
            f"export {name}:{weights.outputs}x{weights.inputs} too"
        )


def require_quantized(weights: object) -> None:
    if not isinstance(weights, QuantizedWeights):
        raise TmacError(f"weights must be QuantizedWeights, not {type(weights).__name__}: `quantize` makes them")
