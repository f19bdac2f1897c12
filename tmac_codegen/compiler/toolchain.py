"""The C compiler, linker and archiver in the ziglang wheel, called directly so that zig builds and caches nothing."""

import importlib.resources
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..targets import Target

_ZIG = Path(str(importlib.resources.files("ziglang")))
_LIBC_HEADERS = ("x86-linux-gnu", "generic-glibc", "x86-linux-any", "any-linux-any")

# TVM adds weak float16 conversions to every object. No kernel calls them, and they would displace an app's own.
_DISCARD = b"SECTIONS { /DISCARD/ : { *(.text.tvm.fp16.conv) *(.debug_*) *(.eh_frame) *(.comment) } }"


def compile_c(name: str, files: Mapping[str, bytes], target: Target, hosted: bool = False) -> bytes:
    """Compiles one of `files` for the plainest CPU of the target's kind. Only `hosted` code may use libc."""
    flags = [
        "-target",
        target.triple,
        "-std=c11",
        "-O2",
        "-fPIC",
        "-fno-stack-protector",
        "-Wall",
        "-Wextra",
        "-Werror",
    ]
    flags += ["-nostdinc", "-isystem", str(_ZIG / "lib" / "include")]
    if hosted:
        flags += ["-D__GLIBC_MINOR__=17", *(f"-isystem{_ZIG / 'lib/libc/include' / name}" for name in _LIBC_HEADERS)]
    else:
        flags.append("-ffreestanding")
    return _run(["clang", *flags, "-c", name, "-o", "output"], files)


def merge(objects: Sequence[bytes]) -> bytes:
    """One object from several, which must need nothing from outside, not even libc."""
    files = _numbered(objects)
    merged = _run(["ld.lld", "-r", "-T", "discard.ld", *files, "-o", "output"], files | {"discard.ld": _DISCARD})
    _run(["ld.lld", "-shared", "--no-undefined", "merged.o", "-o", "output"], {"merged.o": merged})
    return merged


def link_shared(objects: Sequence[bytes]) -> bytes:
    """The pool's calls to libc are left for the loading program to satisfy."""
    files = _numbered(objects)
    return _run(["ld.lld", "-shared", "-Bsymbolic", "-z", "now", "-z", "noexecstack", *files, "-o", "output"], files)


def archive(members: Mapping[str, bytes]) -> bytes:
    return _run(["ar", "rcsD", "output", *members], members)


def _numbered(objects: Sequence[bytes]) -> dict[str, bytes]:
    return {f"{number}.o": data for number, data in enumerate(objects)}


def _run(arguments: Sequence[str], files: Mapping[str, bytes]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        done = subprocess.run([_ZIG / "zig", *arguments], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise OSError(f"{arguments[0]} failed: {done.stderr.strip()}")
        return Path(folder, "output").read_bytes()
