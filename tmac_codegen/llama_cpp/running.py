"""`tmac run`: a program's environment with the plug-in named in it, and the kernels that the plug-in then asks for.

Once the cache is warm, starting imports no TVM, and the plug-in starts no Python.
"""

import contextlib
import ctypes
import json
import os
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import platformdirs

from ..planning import registry
from ..planning.memory import check_memory
from ..planning.state import state
from ..runtime import manifest
from ..runtime.errors import TmacError
from ..runtime.files import PathLike, replacing
from ..runtime.formats import GGUF_TYPES, Format
from ..storage.cache import cached, generator_digest
from ..storage.home import cache_folder, digest
from ..targets import Target, find_target
from ..workloads import Workload
from ..workloads.attention import PREFIX, Attention
from .launching import FOR_BUILDER, MODELS
from .widening import COMPACT, WIDE, widenings

_MEMORY = "TMAC_RUN_MEMORY"
# The builder gets these variables as they are now, and none of the program's.
_BUILDERS_OWN = (
    *("PYTHON", "TMAC_", "XDG_", "HOME", "PATH", "LD_LIBRARY_PATH", "TMP", "TERM", "LANG", "LC_", "NO_COLOR"),
    *("SYSTEM", "WINDIR", "TEMP", "USERPROFILE", "APPDATA", "LOCALAPPDATA", "PROCESSOR_", "COMSPEC"),  # Windows'
)


class Unavailable(TmacError):
    """There can be no plug-in, through no mistake in the command."""


def environment(bundle: PathLike | None = None, memory: float | None = None) -> dict[str, str]:
    """This process's, with a plug-in."""
    return os.environ | variables(bundle, memory)


def variables(bundle: PathLike | None, memory: float | None) -> dict[str, str]:
    """Those that give a program a plug-in: the bundle's, or else one that builds what each model needs."""
    check_memory(memory)
    if bundle is not None and memory is not None:
        raise TmacError("a bundle's layouts are fixed: give --memory to `tmac export` instead")
    plugin, found = None if bundle is None else plugin_of(Path(bundle), find_target("host").triple), {}
    try:
        if not plugin:
            plugin = _on_demand_plugin(find_target("host"), memory)
            found = {"TMAC_RUN_FOLDER": str(plugin.parent), "TMAC_RUN_PYTHON": sys.executable} | _for_builder(memory)
            found["TMAC_RUN_SPENDS"] = "" if memory else "1"
        return found | (_preloading(plugin) if sys.platform == "linux" else _as_backend(plugin))
    except (TmacError, OSError) as error:  # such as a CPU that has no kernels
        raise Unavailable(str(error)) from None


def _preloading(plugin: Path) -> dict[str, str]:
    # AddressSanitizer stops a program unless it is loaded first, lest another library take over malloc.
    first = {"LD_PRELOAD": str(_preloadable(plugin)), "ASAN_OPTIONS": "verify_asan_link_order=0"}
    return {name: ":".join(filter(None, (value, os.environ.get(name)))) for name, value in first.items()}


def _as_backend(plugin: Path) -> dict[str, str]:
    """The variable holds one path. On Windows, ggml reads it in a code page that may lack some of its letters."""
    if (other := os.environ.get("GGML_BACKEND_PATH")) and Path(other).name != plugin.name:
        raise TmacError(f"GGML_BACKEND_PATH already names {other}, and can name only one backend")
    if sys.platform == "win32" and not str(plugin).isascii():
        short = ctypes.create_unicode_buffer(32768)
        if ctypes.windll.kernel32.GetShortPathNameW(str(plugin.parent), short, len(short)):
            plugin = Path(short.value, plugin.name)
    return {"GGML_BACKEND_PATH": str(plugin)}


def _for_builder(memory: float | None) -> dict[str, str]:
    own = {name: value for name, value in os.environ.items() if name.startswith(_BUILDERS_OWN) and "_RUN_" not in name}
    for name in own.keys() & {"TMAC_HOME", "PYTHONPATH"}:  # the program may change its folder before a build
        paths = own[name].split(os.pathsep) if name == "PYTHONPATH" else [own[name]]
        own[name] = own[name] and os.pathsep.join(str(Path(path).expanduser().absolute()) for path in paths)
    return {FOR_BUILDER + name: value for name, value in (own | {_MEMORY: str(memory or "")}).items()}


def _preloadable(plugin: Path) -> Path:
    """LD_PRELOAD can't quote a space or a colon, so a folder with one is reached through a link."""
    if not {" ", ":"} & set(str(plugin)):
        return plugin
    for place in (platformdirs.user_cache_dir("tmac"), os.environ.get("XDG_RUNTIME_DIR")):
        if place and not {" ", ":"} & set(place):
            link = Path(place, f"tmac-{digest(str(plugin.parent))}")
            link.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                link.symlink_to(plugin.parent)
            return link / plugin.name
    raise TmacError(f"{plugin} can't be preloaded, as its path has a space or a colon: move the bundle, or TMAC_HOME")


def write_kernels(workloads: Sequence[str], is_wide: bool, path: Path, progress: Callable[[int, int], object]) -> None:
    """A checked library for this CPU, and then its CRC, which c/kernels_on_demand.c checks before loading it."""
    from ..devices.checking import verify
    from ..library.catalogue import Catalogue
    from ..library.linking import link
    from ..planning import choosing
    from ..planning.attention import attention_entries

    target = find_target("host")
    wanted = registry.Wanted(memory=float(os.environ.get(_MEMORY) or (WIDE if is_wide else COMPACT)))
    (known,) = choosing.winners([target])
    layers = [Workload.parse(text) for text in workloads if not text.startswith(PREFIX)]
    more_layers, heads = _foreseen(layers, target)
    heads += [Attention.parse(text) for text in workloads if text.startswith(PREFIX)]
    entries = choosing.entries(dict.fromkeys(layers + more_layers), target, known, wanted)
    for done, entry in enumerate(entries):
        progress(done, len(entries))
        for kernel in Catalogue([entry], "tmac").kernels.values():
            kernel.object("tmac")  # into the cache, where `link` finds it
    verify(files := link([*entries, *attention_entries(heads, target, known)], "tmac", static=False))
    library = files[manifest.library_names("tmac", target.triple)[1]]
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(library + zlib.crc32(library).to_bytes(4, "little"))


def _foreseen(layers: Sequence[Workload], target: Target) -> tuple[list[Workload], list[Attention]]:
    """The true formats and the attention of a model that the command names, if these layers are among its own.

    The plug-in learns of each only later, and would have another library built for it.
    """
    from ..planning.selection import select

    for path in json.loads(os.environ.get(MODELS, "[]")) if layers else []:
        with contextlib.suppress(TmacError, OSError):  # llama.cpp will say what is wrong with it
            own = select(Path(path), [target])
            if (own.layers + own.wider).keys() >= set(layers):
                caches = dict.fromkeys(attention.cache for attention in own.attention)
                return list(own.layers) if own.wider else [], [Attention(cache, 1, 1) for cache in caches]
    return [], []


def _on_demand_plugin(target: Target, memory: float | None) -> Path:
    """In a folder for the libraries that it asks for. Tuning, an upgrade or another limit leads to another folder."""
    key = target.name, state()
    plugin = cached(lambda: _build_plugin(target), "on-demand plug-in", key)
    folder = cache_folder().absolute() / f"run-{digest(generator_digest(), key, memory)}"
    path = folder / manifest.library_names("ggml-tmac", target.triple)[1]
    if not path.is_file() or path.read_bytes() != plugin:
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(path) as file:
            file.write(plugin)
    return path


def _build_plugin(target: Target) -> bytes:
    from .building import on_demand_plugin

    def has_kernels(name: str) -> bool:
        try:
            return bool(registry.lineup(target, Format.parse(name)))
        except TmacError:
            return False

    types = [name for name in GGUF_TYPES if has_kernels(name)]
    return on_demand_plugin(types, widenings(types, target), target)


def plugin_of(bundle: Path, triple: str) -> Path:
    content = manifest.read_manifest(bundle)
    name = manifest.library_names(f"ggml-{content['name']}", triple)[1]
    if name not in content["files"]:
        raise TmacError(f"{bundle} has no plug-in for this system: export it again with --ggml")
    manifest.read_binary(bundle, content, name)  # for its checksum
    return bundle.absolute() / name
