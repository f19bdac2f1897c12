"""Builds a bundle's libraries and manifest, in memory."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

from ..compiler import toolchain
from ..machines.target import architecture
from ..planning.attention import AttentionEntry
from ..planning.contents import Entry
from ..runtime import manifest
from ..runtime.caches import Cache
from ..storage.cache import cached
from ..storage.sources import bare_code
from ..targets import Target
from .catalogue import Catalogue
from .gguf_table import gguf_table
from .sources import c_sources, interface

_DRIVER = (
    "features.c",
    "layer.c",
    "multiply.c",
    "group.c",
    "pack.c",
    "pack_gguf.c",
    "gguf.c",
    "gguf_table.c",
    "narrow.c",
)
_ATTENTION = ("attention.c", "attention_part.c")
_FOR_APPS = ("file.c", "load.c", "rows.c")  # Python calls none of these, so only an exported bundle compiles them


def link(contents: Sequence[Entry | AttentionEntry], prefix: str, static: bool = True) -> dict[str, bytes]:
    """The files that the runtime loads and, with `static`, the archive."""
    entries = [each for each in contents if isinstance(each, Entry)]
    attention = [each for each in contents if isinstance(each, AttentionEntry)]
    target, catalogue = contents[0].target, Catalogue(entries, prefix, attention)
    sources = c_sources(target.arch, prefix)
    sources |= {"all.c": catalogue.source, "gguf_table.c": gguf_table(prefix)}
    with ThreadPoolExecutor(1) as beside:  # the C compiler is a process of its own, and works while TVM does
        names = "pool.c", *_DRIVER, *_ATTENTION, *_FOR_APPS * static, "all.c"
        compiled = beside.map(lambda name: _compiled(name, sources, target), names)
        kernels = [kernel.object(prefix) for kernel in catalogue.kernels.values()]
        pool, *driver = compiled
    core = toolchain.merge([*driver, *kernels], target)
    archive, shared = manifest.library_names(prefix, target.triple)
    files = {}
    if not target.system.startswith("ios"):  # an app there may carry no bare dynamic library
        exports = interface(prefix, without=() if static else _FOR_APPS)
        files[shared] = toolchain.link_shared([*core, pool], target, shared, exports=exports)
    if static and target.system == "windows":
        files[f"{shared}.lib"] = toolchain.import_library(shared, interface(prefix), target)
    if static:
        members = {f"kernels{number or ''}.o": data for number, data in enumerate(core)}
        files[archive] = toolchain.archive(members | {"pool.o": pool})
    content = {
        "format_version": max([entry.layout.version for entry in entries] + [Cache.version] * bool(attention)),
        "name": prefix,
        "generator": f"tmac-codegen {version('tmac-codegen')}, TVM {version('apache-tvm')}",
        "system": target.triple,
        "targets": list(dict.fromkeys(entry.target.name for entry in contents)),
        "files": {name: manifest.checksum(data) for name, data in files.items()},
        "entries": [entry.to_json(prefix) for entry in entries],
    }
    if attention:
        content["attention"] = [entry.to_json() for entry in attention]
    schedules = (choice.schedule for entry in entries for plan in entry.plans for choice in plan.choices)
    if lossy := max((schedule.lossy for schedule in schedules), default=0):
        content["lossy"] = lossy
    return files | {manifest.NAME: manifest.encode(content)}


def _compiled(name: str, sources: dict[str, bytes], target: Target) -> bytes:
    """An architecture may come from another package, so its header and flags are part of the key."""
    code = [bare_code(".c", sources[each]) for each in (name, "machine.h")]
    key = target.triple, architecture(target.arch).c_flags, code
    return cached(lambda: toolchain.compile_c(name, sources, target, name == "pool.c"), *key)
