"""The C compiler, linkers and archiver in the ziglang wheel, called directly so that zig builds no C library."""

import functools
import importlib.resources
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..machines.target import Target, architecture
from ..storage.cache import cached
from ..storage.home import digest, writable_cache

_ZIG = Path(str(importlib.resources.files("ziglang")))

# TVM adds weak float16 conversions to every object. No kernel calls them, and they would displace an app's own.
_CONVERSIONS = b"__truncsfhf2", b"__extendhfsf2"
_DISCARD = b"SECTIONS { /DISCARD/ : { *(.text.tvm.fp16.conv) *(.debug_*) *(.eh_frame) *(.comment) } }"

# A DLL keeps only those that it calls. The C runtime is for the llama.cpp plug-in.
_WINDOWS_IMPORTS = {
    "ntdll.dll": "__chkstk",
    "kernel32.dll": """AcquireSRWLockExclusive AssignProcessToJobObject CloseHandle CreateDirectoryW CreateFileMappingW
        CreateFileW CreateJobObjectW CreateProcessW CreateThread DuplicateHandle FreeEnvironmentStringsW
        GetActiveProcessorCount GetCurrentProcess GetCurrentProcessId GetCurrentThreadId GetEnvironmentStringsW
        GetEnvironmentVariableW GetFileSizeEx GetLastError GetModuleFileNameW GetModuleHandleA GetModuleHandleExW
        GetProcAddress GetProcessHeap GetStdHandle GlobalMemoryStatusEx HeapAlloc HeapFree InitializeConditionVariable
        InitializeSRWLock IsProcessorFeaturePresent K32EnumProcessModules K32GetMappedFileNameW LoadLibraryW
        MapViewOfFile MultiByteToWideChar OutputDebugStringA PrefetchVirtualMemory QueryPerformanceCounter
        QueryPerformanceFrequency ReadFile ReadProcessMemory ReleaseSRWLockExclusive SetInformationJobObject
        SleepConditionVariableSRW SwitchToThread UnmapViewOfFile VirtualAlloc VirtualFree VirtualLock VirtualQuery
        VirtualUnlock WaitForSingleObject WakeConditionVariable WideCharToMultiByte WriteFile""",
    "ucrtbase.dll": """__stdio_common_vsprintf abort calloc free malloc memcmp memcpy memmove memset realloc strcmp
        strlen strncmp strstr wcslen""",
}
_APPLE = "macos", "ios", "ios-simulator"


def compile_c(name: str, files: Mapping[str, bytes], target: Target, hosted: bool = False) -> bytes:
    """Compiles one of `files` for the plainest CPU of the target's kind. Only `hosted` code may use libc."""
    triple = target.triple.replace("msvc", "gnu") if hosted else target.triple  # zig has MinGW's headers
    flags = ["-target", triple, "-std=c11", "-O2", "-fno-stack-protector", "-Wall", "-Wextra", "-Werror"]
    flags.append("-Wno-pass-failed")  # a hint to unroll may be declined, as on a CPU whose plainest form has no vectors
    flags += ["-fPIC"] * (target.system != "windows") + [*architecture(target.arch).c_flags]
    flags += ["-nostdinc", "-isystem", str(_ZIG / "lib" / "include")]
    if hosted:
        flags += ["-D__GLIBC_MINOR__=17", *(f"-isystem{_ZIG}/lib/libc/include/{each}" for each in _headers(target))]
    else:
        flags.append("-ffreestanding")
    return _run(["clang", *flags, "-c", name, "-o", "output"], files)


def _headers(target: Target) -> list[str]:
    """Android's pthread types are no larger than glibc's, and the pool only hands them to libc, so one set serves."""
    arch = architecture(target.arch).zig_headers or target.arch
    linux = [f"{arch}-linux-gnu", "generic-glibc", f"{arch}-linux-any", "any-linux-any"]
    return (
        ["any-darwin-any"] if target.system in _APPLE else ["any-windows-any"] if target.system == "windows" else linux
    )


def merge(objects: Sequence[bytes], target: Target) -> list[bytes]:
    """ELF objects become one, which must need nothing from outside, not even libc. No linker here merges others."""
    if target.system in (*_APPLE, "windows"):
        return [_self_contained(data) for data in objects]
    files = _numbered(objects)
    merged = _run(["ld.lld", "-r", "-T", "discard.ld", *files, "-o", "output"], files | {"discard.ld": _DISCARD})
    _run(["ld.lld", "-shared", "--no-undefined", "merged.o", "-o", "output"], {"merged.o": merged})
    return [merged]


def _self_contained(data: bytes) -> bytes:
    """Each object's conversions get names of their own, since Microsoft's linker takes two weak ones for a clash.
    TVM also asks for its kernels to be exported from whatever they are linked into. Neither edit moves a byte."""
    own = f"t{digest(data)}".encode()
    for number, name in enumerate(_CONVERSIONS):
        data = data.replace(name, own[: len(name) - 1] + b"%d" % number)
    return re.sub(rb" /EXPORT:\w+", lambda found: b" " * len(found[0]), data)


def link_shared(
    objects: Sequence[bytes], target: Target, name: str, needed: Sequence[str] = (), exports: Sequence[str] = ()
) -> bytes:
    """On Linux, calls to libc and to the `needed` libraries are left for the loader to satisfy.

    A DLL offers only its `exports`.
    """
    files = _numbered(objects)
    if target.system == "macos":
        flags = ["-dynamic", "-target", f"{target.arch}-macos.11.0", "-fno-compiler-rt", "-fstrip", "-lc"]
        return _run(["build-lib", *flags, "-install_name", f"@rpath/{name}", *files, "-femit-bin=output"], files)
    if target.system == "windows":
        return _link_dll(files, target, name, exports)
    flags = ["-shared", "-Bsymbolic", "-z", "now", "-z", "noexecstack"]
    if target.system == "android":  # its loader looks only in the libraries that one names, and pages may be 16 KB
        needed = ["libc.so", *needed]
        flags += ["-soname", name, "-z", "max-page-size=16384"]
    for library in needed:
        empty = compile_c("empty.c", {"empty.c": b"typedef int nothing;"}, target)
        files[library] = _run(["ld.lld", "-shared", "-soname", library, "empty.o", "-o", "output"], {"empty.o": empty})
    return _run(["ld.lld", *flags, *files, "-o", "output"], files)


def _link_dll(files: dict[str, bytes], target: Target, name: str, exports: Sequence[str]) -> bytes:
    """With none of a C runtime's start-up code, whose only part to play would be the mark that floats are used."""
    floats = functools.partial(compile_c, "floats.c", {"floats.c": b"int _fltused;"}, target)
    files["floats.o"] = cached(floats, "floats", target.triple)  # every trial is linked, and processes start slowly
    for library, names in _WINDOWS_IMPORTS.items():
        imports = functools.partial(import_library, library, names.split(), target)
        files[f"{library}.lib"] = cached(imports, library, target.triple)
    flags = ["-dll", "-noentry", "-nodefaultlib", "-Brepro", *(f"-export:{symbol}" for symbol in exports)]
    flags.append("-alternatename:___chkstk_ms=__chkstk")  # MinGW's name for the same probe of the stack
    return _run(["lld-link", *flags, *files, f"-out:{name}"], files, name)


def import_library(dll: str, symbols: Iterable[str], target: Target) -> bytes:
    """What a program links with, to call into a DLL."""
    listing = "\n".join([f"LIBRARY {dll}", "EXPORTS", *symbols]).encode()
    machine = architecture(target.arch).windows_name
    return _run(["lib", f"-machine:{machine}", "-def:a.def", "-out:output"], {"a.def": listing})


def link_static(files: Mapping[str, bytes], arch: str) -> bytes:
    """A program that runs on any Linux or Android. Zig first builds musl for it, once."""
    flags = ["-target", f"{arch}-linux-musl", "-static", "-O2", "-s", "-fno-sanitize=all"]
    return _run(["cc", *flags, *(name for name in files if name.endswith(".c")), "-o", "output"], files)


def archive(members: Mapping[str, bytes]) -> bytes:
    return _run(["ar", "rcsD", "output", *members], members)


def _numbered(objects: Sequence[bytes]) -> dict[str, bytes]:
    return {f"{number}.{'a' if data.startswith(b'!<arch>') else 'o'}": data for number, data in enumerate(objects)}


def _run(arguments: Sequence[str], files: Mapping[str, bytes], output: str = "output") -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        caches = {
            "ZIG_GLOBAL_CACHE_DIR": str(writable_cache().resolve() / "zig"),
            "ZIG_LOCAL_CACHE_DIR": f"{folder}/cache",
        }
        done = subprocess.run(
            [_ZIG / "zig", *arguments], cwd=folder, env=os.environ | caches, capture_output=True, text=True
        )
        if done.returncode:
            raise OSError(f"{arguments[0]} failed: {done.stderr.strip()}")
        return Path(folder, output).read_bytes()
