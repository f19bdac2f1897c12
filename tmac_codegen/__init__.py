"""Generates and tunes table-lookup CPU kernels for 1- to 4-bit LLM weights."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .converting import convert
    from .exporting.bundle import export
    from .exporting.jit import attention, linear
    from .exporting.prim_funcs import prim_funcs
    from .models import read_model
    from .pytorch import from_pretrained, swap_linear_layers
    from .quantizing import quantize
    from .runtime import Format, Grid, Group, QuantizedWeights, TmacError
    from .tuner.tuning import tune

    __version__: str

__all__ = [
    "Format",
    "Grid",
    "Group",
    "QuantizedWeights",
    "TmacError",
    "attention",
    "convert",
    "export",
    "from_pretrained",
    "linear",
    "prim_funcs",
    "quantize",
    "read_model",
    "swap_linear_layers",
    "tune",
]

# Imported on first use, so that the runtime loads no TVM, and `tmac run` no numpy.
_MODULES = dict.fromkeys(("Format", "Grid", "Group", "QuantizedWeights", "TmacError"), ".runtime") | {
    "attention": ".exporting.jit",
    "convert": ".converting",
    "export": ".exporting.bundle",
    "from_pretrained": ".pytorch",
    "linear": ".exporting.jit",
    "prim_funcs": ".exporting.prim_funcs",
    "quantize": ".quantizing",
    "read_model": ".models",
    "swap_linear_layers": ".pytorch",
    "tune": ".tuner.tuning",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("tmac-codegen")
    if name == "runtime":
        return importlib.import_module(".runtime", __name__)
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(_MODULES[name], __name__), name)
    return value
