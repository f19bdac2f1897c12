"""Several layers that multiply as one piece of work: Q, K and V, or a mixture's experts."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .abi import PRODUCT, Code
from .errors import TmacError
from .layer import Layer, workspace_of
from .pool import shared_pool
from .weights import as_floats


class _Part(NamedTuple):
    """The layers of one library, which go to it in one call."""

    code: Code
    places: NDArray[np.intp]  # in the group
    sizers: list[int]  # a C layer for each size of tables


class Group:
    """Layers with the same number of inputs. Those from one `Library` share their threads' tasks and their tables."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self.layers = tuple(layers)
        if not self.layers or not all(isinstance(layer, Layer) for layer in self.layers):
            raise TmacError("a group takes one or more layers, from `linear` or a `Library`")
        if len(widths := {layer.inputs for layer in self.layers}) > 1:
            raise TmacError(f"a group's layers must have the same number of inputs, not {sorted(widths)}")
        self.inputs = self.layers[0].inputs
        self._outputs = {layer.outputs for layer in self.layers}
        self._bound: dict[int | None, tuple[NDArray[np.void], list[_Part], bool]] = {}

    def __call__(self, x: ArrayLike, threads: int | None = None) -> list[NDArray[np.float32]]:
        """Every layer's result for the same (..., inputs) numbers."""
        x = as_floats("x", x)
        if x.shape[-1:] != (self.inputs,):
            raise TmacError(f"x has shape {x.shape}, but this group takes (..., {self.inputs})")
        ys = [np.empty((*x.shape[:-1], layer.outputs), np.float32) for layer in self.layers]
        products = self._bind(threads)[0].copy()
        products["batch"], products["y"] = x.size // self.inputs, [y.ctypes.data for y in ys]
        self._multiply(products, x, threads)
        return ys

    def routed(self, x: ArrayLike, chosen: ArrayLike, threads: int | None = None) -> NDArray[np.float32]:
        """Each token through the layers that it chose. `chosen` is (tokens, k), and the result (tokens, k, outputs).

        x is (tokens, inputs), or (tokens, k, inputs) to give each choice inputs of its own.
        """
        x, chosen, count = as_floats("x", x), np.asarray(chosen), len(self.layers)
        if len(self._outputs) > 1:
            raise TmacError(f"routed layers must have the same number of outputs, not {sorted(self._outputs)}")
        if chosen.ndim != 2 or chosen.dtype.kind not in "iu":
            raise TmacError(f"chosen must be (tokens, k) integers, not {chosen.shape} of {chosen.dtype}")
        if chosen.size and not 0 <= chosen.min() <= chosen.max() < count:
            raise TmacError(f"chosen runs from {chosen.min()} to {chosen.max()}, but the layers are 0 to {count - 1}")
        if x.shape not in (shapes := ((len(chosen), self.inputs), (*chosen.shape, self.inputs))):
            raise TmacError(f"x has shape {x.shape}, but these choices take {shapes[0]} or {shapes[1]}")
        y = np.empty((*chosen.shape, self.layers[0].outputs), np.float32)
        flat = chosen.ravel().astype(np.int64)
        y_rows = flat.argsort(kind="stable").astype(np.int64)
        x_rows = y_rows if x.ndim == 3 else y_rows // max(1, chosen.shape[1])
        products, batches = self._bind(threads)[0].copy(), np.bincount(flat, minlength=count)
        starts = (batches.cumsum() - batches) * y_rows.itemsize
        products["batch"], products["y"] = batches, y.ctypes.data
        products["x_rows"], products["y_rows"] = x_rows.ctypes.data + starts, y_rows.ctypes.data + starts
        self._multiply(products, x, threads)
        return y

    def _multiply(self, products: NDArray[np.void], x: NDArray[np.float32], threads: int | None) -> None:
        _, parts, parallel = self._bind(threads)
        for code, places, sizers in parts:
            own = products[places] if len(parts) > 1 else products
            tokens = int(own["batch"].sum())
            needed = max(code.group_workspace_size(layer, len(own), tokens) for layer in sizers)
            _memory, workspace, size = workspace_of(needed)
            pool = shared_pool(code) if parallel else None
            error = code.matmul_group(own.ctypes.data, len(own), x.ctypes.data, self.inputs, workspace, size, pool)
            code.check(error, "the group")

    def _bind(self, threads: int | None) -> tuple[NDArray[np.void], list[_Part], bool]:
        if threads not in self._bound:
            bound = [layer.bound(threads) for layer in self.layers]
            products = np.zeros(len(bound), PRODUCT)
            products["layer"] = [each.address for each in bound]
            products["y_stride"] = [layer.outputs for layer in self.layers]
            parts = []
            for code in dict.fromkeys(layer.code for layer in self.layers):
                places = [place for place, layer in enumerate(self.layers) if layer.code is code]
                sizers = {bound[place].one_token: bound[place].address for place in places}
                parts.append(_Part(code, np.array(places), list(sizers.values())))
            self._bound[threads] = products, parts, bound[0].parallel
        return self._bound[threads]
