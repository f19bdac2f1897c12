"""Bundles for Android, Apple's systems and Windows, made and linked here."""

import re
import sys
from pathlib import Path

import pytest
from tools import require, run, wine_environment

import tmac_codegen
from tmac_codegen import TmacError, export
from tmac_codegen.compiler import toolchain
from tmac_codegen.devices import checking
from tmac_codegen.devices.features import features_of
from tmac_codegen.devices.links import connector
from tmac_codegen.devices.runner import Runner
from tmac_codegen.library import sources
from tmac_codegen.runtime import Library, abi, cpu
from tmac_codegen.targets import best_target

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "layer.c"
ZIG = sys.executable, "-m", "ziglang"

# It needs no C runtime, and takes every part of the library. Its status is 0 if 1 + 2 + ... + 32 comes out right.
BARE_PROGRAM = b"""
#include "tmac.h"
int _fltused;
__declspec(dllimport) void ExitProcess(int);
static _Alignas(64) char packed[1 << 16], room[1 << 20];
static uint8_t codes[32];
static float x[32], y, scale = 1;
static const tmac_source source = {.codes = codes, .scales = &scale, .zero = 8};
void start(void) {
  tmac_layer layer;
  tmac_file file;
  tmac_pool *pool;
  for (int i = 0; i < 32; i++) codes[i] = 9, x[i] = i + 1;
  ExitProcess(tmac_find("w4g32", 1, 32, 2, &layer) || tmac_pack(&layer, &source, packed, sizeof packed) ||
              tmac_bind(&layer, packed, sizeof packed, 0, 0) || tmac_pool_create(2, &pool) ||
              tmac_matmul(&layer, x, 1, &y, room, sizeof room, pool) || y < 526 || y > 530 ||
              tmac_file_open(room, 0, &file) != TMAC_ERROR_DAMAGED);
}
"""

# Android 7 has each of these, with the types and constants that glibc's headers give it.
ANDROID_CALLS = """
    __android_log_write __errno abort calloc clock_gettime close dl_iterate_phdr dladdr dlclose dlopen dlsym fclose
    fgets fopen fprintf free fscanf get_nprocs getenv getpagesize getpid getrlimit lseek madvise malloc memcmp memcpy
    memmove memset mkdir mlock mmap mprotect mremap munlock munmap open open_memstream pread pthread_cond_destroy
    pthread_cond_init pthread_cond_signal pthread_cond_wait pthread_create pthread_join pthread_mutex_destroy
    pthread_mutex_init pthread_mutex_lock pthread_mutex_unlock pthread_self pthread_sigmask realloc
    sched_getaffinity sched_yield sigfillset snprintf sscanf strcmp strlen strncmp strrchr strstr vsnprintf write
"""


def exports(dll):
    return set(re.findall(r"Name: (\w+)", run("llvm-readobj-22", "--coff-exports", dll)))


def link_as_msvc_does(bundle, *libraries):
    target, folder = bundle.entries[0].target, bundle.path
    files = {"main.c": BARE_PROGRAM, "tmac.h": (folder / "tmac.h").read_bytes()}
    (folder / "main.obj").write_bytes(toolchain.compile_c("main.c", files, target))
    system = [*toolchain._WINDOWS_IMPORTS["kernel32.dll"].split(), "ExitProcess"]
    (folder / "kernel32.lib").write_bytes(toolchain.import_library("kernel32.dll", system, target))
    (folder / "ntdll.lib").write_bytes(toolchain.import_library("ntdll.dll", ["__chkstk"], target))
    flags = "-entry:start", "-subsystem:console", "-nodefaultlib", "-WX", "-out:main.exe"
    run(*ZIG, "lld-link", *flags, "main.obj", *libraries, "kernel32.lib", "ntdll.lib", cwd=folder)
    return folder / "main.exe"


@pytest.mark.parametrize("target", ["avx2", "neon-dotprod"])
def test_both_windows_libraries_link_as_msvc_links(tmp_path, target):
    require("llvm-readobj-22")
    bundle = export("w4g32:1024x4096", tmp_path, target, system="windows", ggml=True)
    assert exports(link_as_msvc_does(bundle, "-wholearchive:tmac.lib")) == set()
    assert "tmac.dll" in run("llvm-readobj-22", "--coff-imports", link_as_msvc_does(bundle, "tmac.dll.lib"))
    declared = re.findall(r"\b(tmac_\w+)\(", re.sub(r"(?s)/\*.*?\*/", "", (tmp_path / "tmac.h").read_text()))
    assert exports(tmp_path / "tmac.dll") == set(declared)
    assert exports(tmp_path / "ggml-tmac.dll") == {"ggml_backend_init"}
    assert "__truncsfhf2" not in run("llvm-nm-22", tmp_path / "tmac.lib")
    assert "tmac.lib" in (tmp_path / "tmac-config.cmake").read_text()
    with pytest.raises(TmacError, match=r"exported for .*windows"):
        Library(bundle)
    with pytest.raises(TmacError, match="a device runs Linux or Android"):
        list(checking.check(bundle, "qemu"))


@pytest.mark.parametrize("target", [pytest.param("avx2", marks=pytest.mark.slow), "apple-m1"])
def test_macos_libraries_have_the_interface_and_displace_nothing(tmp_path, target):
    require("llvm-nm-22")
    bundle = export("w4g32:1024x4096", tmp_path, target, system="macos", ggml=True)
    assert " T _tmac_matmul" in run("llvm-nm-22", tmp_path / "libtmac.dylib")
    assert " T _ggml_backend_init" in run("llvm-nm-22", tmp_path / "libggml-tmac.dylib")
    assert "__truncsfhf2" not in run("llvm-nm-22", tmp_path / "libtmac.a")
    with pytest.raises(TmacError, match=r"exported for .*macos"):
        Library(bundle)
    flags = "-target", f"{bundle.entries[0].target.arch}-macos", "-fno-compiler-rt", "-OReleaseFast", "-lc", "-I."
    caches = "--cache-dir", "cache", "--global-cache-dir", "cache"
    run(*ZIG, "build-exe", *flags, *caches, EXAMPLE, "libtmac.a", cwd=tmp_path)


@pytest.mark.parametrize(
    ("system", "platform"), [("ios", "ios"), pytest.param("ios-simulator", "iossimulator", marks=pytest.mark.slow)]
)
def test_every_object_for_ios_is_marked_so(tmp_path, system, platform):
    """Xcode's linker refuses an object of another platform."""
    require("llvm-objdump-22")
    with pytest.raises(TmacError, match=f"not for {system}"):
        export("w4g32:1024x4096", tmp_path, "neon", system=system, ggml=True)
    bundle = export("w4g32:1024x4096", tmp_path, "neon", system=system)
    archive = tmp_path / "libtmac.a"
    marks = re.findall(r"platform (\w+)", run("llvm-objdump-22", "--macho", "--private-headers", archive))
    assert marks == [platform] * len(run("llvm-ar-22", "t", archive).split())
    assert not list(tmp_path.glob("*.dylib"))
    with pytest.raises(TmacError, match="only in an app that links it"):
        Library(bundle)


def test_the_plug_in_for_android_calls_only_what_android_has(tmp_path):
    require("llvm-nm-22")
    export("w4g32:1024x4096", tmp_path, "neon", system="android", ggml=True)
    plugin = tmp_path / "libggml-tmac.so"
    assert set(run("llvm-nm-22", "-Duj", plugin).split()) <= set(ANDROID_CALLS.split())
    facts = run("llvm-readelf-22", "--dynamic", "--segments", plugin)
    assert re.findall(r"\[(.*\.so)\]", facts) == ["libc.so", "libdl.so", "liblog.so", "libggml-tmac.so"]
    assert set(re.findall(r"LOAD .* (\w+)$", facts, re.MULTILINE)) == {"0x4000"}


def test_a_bundle_has_the_version_and_the_licence(tmp_path):
    export("w4g32:1024x4096", tmp_path)
    source = '#include "tmac.h"\nTMAC_VERSION TMAC_VERSION_MAJOR TMAC_VERSION_MINOR TMAC_VERSION_PATCH'
    text, *numbers = run("cc", "-E", "-P", f"-I{tmp_path}", "-", input=source).split()[-4:]
    assert f"version = {tmac_codegen.__version__}\n" in (ROOT / "setup.cfg").read_text()
    assert (text, numbers) == (f'"{tmac_codegen.__version__}"', tmac_codegen.__version__.split(".")[:3])
    licence = (tmp_path / "tmac-LICENSE.txt").read_text()
    assert licence.startswith((ROOT / "LICENSE").read_text()) and licence.count("Permission is hereby granted") == 2


def test_the_shared_c_sources_name_no_architecture():
    for path in sources.FOLDER.iterdir():
        assert not re.search(r"__(x86|aarch64|arm|i386|SSE|AVX)|__asm__|ia32", path.read_text()), path.name


@pytest.mark.parametrize("release", ["4.4.0", "6.1.0"])  # gVisor gives the first
@pytest.mark.parametrize(
    ("model", "features"),
    [("cortex-a53", "asimd"), ("cortex-a76", "asimd asimddp"), ("max,sve=off,sme=off", "asimd asimddp i8mm")],
)
def test_arm_features_are_found_whatever_release_linux_gives(release, model, features, monkeypatch):
    require("qemu-aarch64")
    monkeypatch.setenv("QEMU_UNAME", release)
    assert features_of(Runner(connector(f"qemu:{model}", "aarch64")())) == set(features.split())


def test_another_architecture_has_no_target():
    processor = cpu.Processor("processor : 0\ncpu : POWER9\nrevision : 2.3\n")
    with pytest.raises(TmacError, match="no target runs"):
        best_target(processor.features, processor)


def test_a_library_loads_where_there_is_no_memfd(tmp_path, monkeypatch):
    binary = (export("w4g32:1024x4096", tmp_path).path / "libtmac.so").read_bytes()
    monkeypatch.setattr(cpu, "SYSTEM", "macos")
    monkeypatch.setattr(abi, "_loaded", {})
    assert abi.Code(binary, "tmac").error_text(0) == b"no error"


@pytest.mark.oracle
@pytest.mark.parametrize("library", [("tmac.lib", "-lntdll"), ("tmac.dll",)])
def test_the_c_example_runs_under_wine(tmp_path, library):
    export("w4g32:1024x4096", tmp_path, "avx2", system="windows")
    run("x86_64-w64-mingw32-gcc", "-O2", "-I.", EXAMPLE, *library, "-o", "layer.exe", cwd=tmp_path)
    assert run("wine", "layer.exe", cwd=tmp_path, env=wine_environment()).startswith("avx2 kernels")


@pytest.mark.oracle
@pytest.mark.parametrize("library", ["tmac.lib", "tmac.dll.lib"])
def test_a_program_linked_as_msvc_links_runs_under_wine(tmp_path, library):
    bundle = export("w4g32:1024x4096", tmp_path, "avx2", system="windows")
    run("wine", link_as_msvc_does(bundle, library), env=wine_environment())
