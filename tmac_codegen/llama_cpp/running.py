"""`tmac run`: a program's environment with the plug-in preloaded, and the kernels that the plug-in then asks for.

Once the cache is warm, starting imports no TVM, and the plug-in starts no Python.
"""

import os
import shutil
import signal
import struct
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from ..planning import records, registry
from ..planning.memory import check_memory
from ..runtime import cpu, manifest
from ..runtime.errors import TmacError
from ..runtime.files import PathLike, replacing
from ..runtime.formats import GGUF_TYPES, Format
from ..storage.cache import cached, code_digest, generator_digest
from ..storage.home import digest, writable_cache
from ..targets import Target, find_target
from ..workloads import Workload
from .fingerprint import fingerprint

_INTERPRETER = (3).to_bytes(4, "little")  # PT_INTERP

_MEMORY = "TMAC_RUN_MEMORY"  # carries the limit, through the program, to the process that builds its kernels


class CannotStart(TmacError):
    def __init__(self, program: str, error: OSError) -> None:
        super().__init__(f"{program}: {error.strerror}")
        self.status = 127 if isinstance(error, FileNotFoundError) else 126  # as a shell has them


def run(command: Sequence[str], bundle: PathLike | None = None, memory: float | None = None) -> NoReturn:
    """Becomes the program, so that its streams, signals and exit status are its own."""
    if cpu.SYSTEM != "linux":
        raise TmacError(
            "`tmac run` needs Linux: here, load the plug-in from `tmac export --ggml` with GGML_BACKEND_PATH"
        )
    check_memory(memory)
    try:
        variables = environment(bundle, memory)
    except (TmacError, OSError) as error:  # such as a CPU that has no kernels
        if bundle is not None:
            raise
        print(f"tmac: not used: {error}", file=sys.stderr)
        _become(command, dict(os.environ))
    if _is_static(command[0]):  # the programs that it starts may still load it
        print(f"tmac: not used: {command[0]} is linked statically, so it can't load a plug-in", file=sys.stderr)
    # The plug-in removes the marker when it meets a ggml. If it is still there at the end, the plug-in says so.
    descriptor, marker = tempfile.mkstemp(prefix="tmac-run-")
    os.close(descriptor)
    try:
        _become(command, variables | {"TMAC_RUN_PROCESS": str(os.getpid()), "TMAC_RUN_MARKER": marker})
    finally:
        Path(marker).unlink()


def _become(command: Sequence[str], variables: dict[str, str]) -> NoReturn:
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and so by what it becomes
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), variables)
    except OSError as error:
        raise CannotStart(command[0], error) from None


def environment(bundle: PathLike | None = None, memory: float | None = None) -> dict[str, str]:
    """This process's, with a plug-in preloaded: the bundle's, or else one that builds what each model needs."""
    check_memory(memory)
    variables = dict(os.environ)
    if bundle is not None and memory is not None:
        raise TmacError("a bundle's layouts are fixed: give --memory to `tmac export` instead")
    if bundle is None:
        plugin = _on_demand_plugin(find_target("host"), memory)
        variables[_MEMORY] = str(memory or "")
        variables |= {"TMAC_RUN_FOLDER": str(plugin.parent), "TMAC_RUN_PYTHON": sys.executable}
        if home := variables.get("TMAC_HOME"):  # the program may change its folder before the kernels are built
            variables["TMAC_HOME"] = str(Path(home).expanduser().absolute())
    else:
        plugin = _plugin_of(Path(bundle))
    if ":" in str(plugin):
        raise TmacError(f"{plugin} can't be preloaded, as its path has a colon: move the bundle, or TMAC_HOME")

    def put_first(name: str, value: object) -> None:
        variables[name] = ":".join(filter(None, (str(value), variables.get(name))))

    if " " in str(plugin):  # which LD_PRELOAD takes for a separator
        put_first("LD_LIBRARY_PATH", plugin.parent)
    put_first("LD_PRELOAD", plugin.name if " " in str(plugin) else plugin)
    return variables


def write_kernels(workloads: Sequence[str], path: Path, progress: Callable[[int, int], object]) -> None:
    """A checked library for this CPU, and then its fingerprint, which c/on_demand.h checks before loading it."""
    from ..devices.checking import verify
    from ..library.catalogue import Catalogue
    from ..library.linking import link
    from ..planning import choosing

    target = find_target("host")
    wanted = registry.Wanted(memory=float(memory) if (memory := os.environ.get(_MEMORY)) else None)
    entries = choosing.entries(map(Workload.parse, workloads), target, choosing.winners([target])[0], wanted)
    for done, entry in enumerate(entries):
        progress(done, len(entries))
        for kernel in Catalogue([entry], "tmac").kernels.values():
            kernel.object("tmac")  # into the cache, where `link` finds it
    verify(files := link(entries, "tmac", static=False))
    library = files[manifest.library_names("tmac", target.triple)[1]]
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(library + fingerprint(library).to_bytes(8, "little"))


def _on_demand_plugin(target: Target, memory: float | None) -> Path:
    """In a folder for the libraries that it asks for. Tuning, an upgrade or another limit leads to another folder."""
    paths = records.user_logs() + records.shipped_logs()
    logs = [(str(path), path.stat().st_mtime_ns, path.stat().st_size) for path in paths]
    schedules, their_files = registry.installed_code()
    key = target.name, cpu.name(), logs, schedules, code_digest(their_files)
    plugin = cached(lambda: _build_plugin(target), "on-demand plug-in", key)
    folder = writable_cache().absolute() / f"run-{digest(generator_digest(), key, memory)}"
    path = folder / "libggml-tmac.so"
    if not path.is_file() or path.read_bytes() != plugin:
        folder.mkdir(exist_ok=True)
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

    return on_demand_plugin([name for name in GGUF_TYPES if has_kernels(name)], target)


def _plugin_of(bundle: Path) -> Path:
    content = manifest.read_manifest(bundle)
    name = f"libggml-{content['name']}.so"
    if name not in content["files"]:
        raise TmacError(f"{bundle} has no plug-in that can be preloaded: export it again with --ggml")
    manifest.read_binary(bundle, content, name)  # for its checksum
    return bundle.absolute() / name


def _is_static(program: str) -> bool:
    """A 64-bit ELF program that names no loader. Importing pyelftools would add a sixth to every start."""
    path = shutil.which(program)
    if not path or not os.access(path, os.R_OK):
        return False
    with Path(path).open("rb") as file:
        head = file.read(1 << 14)
    if not head.startswith(b"\x7fELF\x02\x01") or len(head) < 64:
        return False
    first, size, count = struct.unpack_from("<32xQ14xHH", head)  # of the segments' headers, which begin with a type
    kinds = [head[first + size * number :][:4] for number in range(count)]
    return all(kinds) and _INTERPRETER not in kinds
