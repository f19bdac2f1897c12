"""Compiles the plug-in. It needs nothing of ggml's, not even a header: c/slots.h says how."""

import json
from collections.abc import Sequence
from pathlib import Path

from ..compiler import toolchain
from ..library.sources import c_source, with_prefix
from ..runtime.errors import TmacError
from ..runtime.manifest import WEIGHTS_NAME, library_names
from ..targets import Target
from .stored_matrices import StoredMatrix

_SOURCES = Path(__file__).parent / "c"
_NEEDED = {
    "linux": ("libc.so.6", "libdl.so.2", "libpthread.so.0"),  # the last two joined libc in glibc 2.34
    "android": ("libdl.so", "liblog.so"),
    "macos": (),
    "windows": (),
}


def plugin_name(prefix: str, triple: str) -> str:
    return library_names(f"ggml-{prefix}", triple)[1]


def require_system(target: Target) -> None:
    if target.system not in _NEEDED:
        raise TmacError(f"the llama.cpp plug-in is made for {', '.join(_NEEDED)}, and not for {target.system}")


def exported_plugin(archive: bytes, target: Target, prefix: str, stored: Sequence[StoredMatrix]) -> bytes:
    """With a bundle's kernels linked in."""
    rows = (f'{{"{m.type}", {m.outputs}, {m.inputs}, {m.source}u, {m.packed}u, {m.layer}}},' for m in stored)
    return _plugin(target, prefix, {"STORED_NAME": f'"{WEIGHTS_NAME}"', "STORED_MATRICES": " ".join(rows)}, [archive])


def on_demand_plugin(types: Sequence[str], target: Target) -> bytes:
    """It takes matrices of these GGUF types, and has their kernels built as a model loads."""
    if target.system != "linux":
        raise TmacError(f"`tmac run` needs Linux. On {target.system}, load the plug-in of `tmac export --ggml`")
    return _plugin(target, "tmac", {"SERVED_TYPES": ", ".join(map(json.dumps, types))}, [])


def _plugin(target: Target, prefix: str, settings: dict[str, str], archives: list[bytes]) -> bytes:
    require_system(target)
    defined = "".join(f"#define {name} {value}\n" for name, value in (settings | {"NAME": f'"{prefix}"'}).items())
    files = {path.name: with_prefix(path, prefix) for path in _SOURCES.glob("*.[ch]")}
    files |= {"tmac.h": c_source("tmac.h", prefix), "settings.h": defined.encode()}
    glue = toolchain.compile_c("plugin.c", files, target, hosted=True)
    name = plugin_name(prefix, target.triple)
    return toolchain.link_shared([glue, *archives], target, name, _NEEDED[target.system], ["ggml_backend_init"])
