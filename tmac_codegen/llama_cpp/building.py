"""Compiles the plug-in. It needs nothing of ggml's, not even a header: c/slots.c says how."""

import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..compiler import toolchain
from ..library.initialisers import braces
from ..library.sources import c_source, with_prefix
from ..runtime.errors import TmacError
from ..runtime.manifest import WEIGHTS_NAME, library_names
from ..storage.cache import cached
from ..storage.home import digest
from ..targets import Target
from .widening import Widening

_SOURCES = Path(__file__).parent / "c"
_NEEDED = {
    "linux": ("libc.so.6", "libdl.so.2", "libpthread.so.0"),  # the last two joined libc in glibc 2.34
    "android": ("libdl.so", "liblog.so"),
    "macos": (),
    "windows": (),
}
_OWN_SOURCES = {
    "linux": ("system_posix.c", "system_linux.c", "preloading.c"),
    "android": ("system_posix.c", "system_linux.c"),
    "macos": ("system_posix.c", "system_macos.c"),
    "windows": ("system_windows.c",),
}
_SHARED_SOURCES = sorted(
    path.name
    for path in _SOURCES.glob("*.c")
    if not path.name.startswith(("system_", "kernels_", "builder_", "preloading"))
)


def plugin_name(prefix: str, triple: str) -> str:
    return library_names(f"ggml-{prefix}", triple)[1]


def require_system(target: Target) -> None:
    if target.system not in _NEEDED:
        raise TmacError(f"the llama.cpp plug-in is made for {', '.join(_NEEDED)}, and not for {target.system}")


def exported_plugin(archive: bytes, target: Target, prefix: str, stored_tensors: Iterable[str]) -> bytes:
    """With a bundle's kernels linked in."""
    generated = {
        "stored_tensors.h": "\n".join(stored_tensors),
        "widenings.h": "",
        "kernels_digest.h": f'#define KERNELS_DIGEST "{digest(archive)}"\n',
    }
    return _plugin(target, prefix, ["kernels_linked.c"], generated, [archive])


def on_demand_plugin(types: Sequence[str], widenings: Iterable[Widening], target: Target) -> bytes:
    """It takes matrices of these GGUF types, and has their kernels built as a model loads."""
    generated = {"stored_tensors.h": "", "served_types.h": ", ".join(map(json.dumps, types))}
    generated["widenings.h"] = "".join(f"{braces(json.dumps(name), *rest)}," for name, *rest in widenings)
    builder = "builder_windows.c" if target.system == "windows" else "builder_posix.c"
    return _plugin(target, "tmac", ["kernels_on_demand.c", builder], generated, [])


def _plugin(target: Target, prefix: str, kernels: list[str], generated: dict[str, str], archives: list[bytes]) -> bytes:
    generated = generated | {"settings.h": f'#define NAME "{prefix}"\n#define STORED_NAME "{WEIGHTS_NAME}"\n'}
    files = {path.name: with_prefix(path, prefix) for path in _SOURCES.glob("*.[ch]")}
    files |= {name: c_source(name, prefix) for name in ("tmac.h", "checksums.h")}
    files |= {name: text.encode() for name, text in generated.items()}

    def compiled(name: str) -> bytes:
        included = [text for header, text in generated.items() if header.encode() in files[name]]
        key = "plug-in", name, target.triple, prefix, included
        return cached(lambda: toolchain.compile_c(name, files, target, hosted=True), *key)

    with ThreadPoolExecutor(4) as compilers:
        objects = list(compilers.map(compiled, [*_SHARED_SOURCES, *_OWN_SOURCES[target.system], *kernels]))
    name = plugin_name(prefix, target.triple)
    return toolchain.link_shared([*objects, *archives], target, name, _NEEDED[target.system], ["ggml_backend_init"])
