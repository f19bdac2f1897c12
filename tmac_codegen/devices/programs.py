"""Builds the C code that times kernels, here or on a device."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..compiler import toolchain
from ..library import sources
from ..machines.target import architecture
from ..storage.cache import cached
from ..targets import Target, plainest_target

PEAK = "run_at_peak"  # the function that `peak` exports
_HERE = Path(__file__).parent


def runner(arch: str) -> bytes:
    """The first build for an architecture also builds its C library, which can take a minute or two."""
    files = runner_sources(arch)
    return cached(lambda: toolchain.link_static(files, arch), "runner", arch, files["machine.h"])


def runner_sources(arch: str) -> dict[str, bytes]:
    pool = (sources.FOLDER / name for name in ("pool.c", "system.h", "tmac.h"))
    return _read(_HERE / "runner.c", _HERE / "ring.c", *pool, architecture(arch).folder / "machine.h")


def guest_runner(arch: str, system: str) -> bytes:
    """The runner as a library, for a program of the device's own to preload."""
    target, files = replace(plainest_target(arch), system=system), runner_sources(arch)
    needed = ["libdl.so"] if system == "android" else ["libc.so.6", "libdl.so.2", "libpthread.so.0"]
    files["runner.c"] = b"#define GUEST\n" + files["runner.c"]

    def build() -> bytes:
        objects = [toolchain.compile_c(name, files, target, hosted=True) for name in files if name.endswith(".c")]
        return toolchain.link_shared(objects, target, "librunner.so", needed)

    return cached(build, "guest runner", target.triple, files["machine.h"])


def relay(arch: str) -> bytes:
    target = replace(plainest_target(arch), system="linux")
    return shared_library(_read(_HERE / "relay.c"), target, "__tvm_ffi_exchange", hosted=True)


def ring(target: Target) -> bytes:
    """ring.c and the thread pool, which a runner has built in."""
    main = b'#include "pool.c"\n' + (_HERE / "ring.c").read_bytes()
    return shared_library({"main.c": main}, target, "run_calls", "read_ring", "tmac_pool_create", hosted=True)


def peak(target: Target) -> bytes | None:
    """Runs the target's byte dot product at its peak rate, unless its architecture comes without a peak.c."""
    if not (path := architecture(target.arch).folder / "peak.c").exists():
        return None
    main = f"#define FEATURES ({target.features_in_c})\n".encode() + (_HERE / "peak_on_threads.c").read_bytes()
    return shared_library({"main.c": main, **_read(path)}, target, PEAK)


def shared_library(files: Mapping[str, bytes], target: Target, *exports: str, hosted: bool = False) -> bytes:
    """From the first of the files, which may include the others and any of the C library's."""
    main, files = next(iter(files)), {**sources.c_sources(target.arch, "tmac"), **files}

    def build() -> bytes:
        compiled = toolchain.compile_c(main, files, target, hosted)
        return toolchain.link_shared([compiled], target, f"{exports[0]}.so", exports=exports)

    return cached(build, sorted(files.items()), target.triple)


def _read(*paths: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in paths}
