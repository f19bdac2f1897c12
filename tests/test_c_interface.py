"""Bundles as a C program meets them, through the system's own compiler and linker."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
from stored.making import problem
from tools import attempt, require, run

from tmac_codegen import Format, TmacError, export
from tmac_codegen.planning.kernels import Kernel
from tmac_codegen.planning.registry import lineup
from tmac_codegen.targets import TARGETS, find_target

TESTS = Path(__file__).parent
EXAMPLE = TESTS.parent / "examples" / "layer.c"
FORMATS = ["w1g128", "w2g128z", "w3g100", "Q2_K", "Q3_K", "Q4_0", "Q4_K", "Q6_K", "IQ4_XS"]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    require("cc")
    return export("w4g32:1024x4096", tmp_path_factory.mktemp("bundle"), "avx2,avx512,amx").path


@pytest.fixture(scope="module")
def example(bundle):
    run("cc", "-O2", "-Wall", "-Werror", f"-I{bundle}", EXAMPLE, bundle / "libtmac.a", "-lm", "-o", bundle / "layer")
    return bundle / "layer"


def test_the_example_picks_the_best_target_and_needs_only_libc_and_libm(example):
    best = next(name for name in ("amx", "avx512", "avx2") if TARGETS[name].runs_here)
    assert run(example).startswith(f"{best} kernels")
    needed = {line.split()[1] for line in run("objdump", "-p", example).splitlines() if "NEEDED" in line}
    assert needed <= {"libc.so.6", "libm.so.6"}


def test_an_older_cpu_takes_the_kernels_that_it_can_run_or_is_refused(example):
    assert run("qemu-x86_64", "-cpu", "Haswell", example).startswith("avx2 kernels")
    done = attempt("qemu-x86_64", "-cpu", "Nehalem", example)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "tmac: this CPU lacks the bundle's instructions")


def test_only_the_pool_needs_libc_and_every_symbol_has_the_prefix(bundle):
    lines = [line.split() for line in run("nm", "-A", "-g", "libtmac.a", cwd=bundle).splitlines()]
    assert {member for member, kind, _ in lines if kind == "U"} == {"libtmac.a:pool.o:"}
    assert all(symbol.startswith("tmac_") for _, kind, symbol in lines if kind != "U")


@pytest.mark.parametrize("target", dict.fromkeys(["avx2", find_target("host").name]))
def test_the_headers_promises(tmp_path, target):
    require("cc")
    export([f"{name}:256x512" for name in FORMATS], tmp_path, target)
    run("cc", "-O1", "-I.", TESTS / "c/contract.c", "libtmac.a", "-pthread", "-o", "contract", cwd=tmp_path)
    for name in FORMATS:
        format = Format.parse(name)
        facts = format.group, format.super_group or format.group, int(format.offsets), format.fixed_zero or 0
        run(tmp_path / "contract", name, *map(str, facts))


@pytest.mark.parametrize(("target", "tokens"), [("avx2", 32), ("neon-dotprod", 16)])
def test_a_kernel_that_would_pass_the_promised_stack_is_refused(target, tokens):
    prompt = problem("IQ3_S:64x256", 32)
    rivals = lineup(TARGETS[target], prompt.workload.format)
    usual = Kernel(rivals.target, rivals.favourite(32), rivals.layout, rivals.favourite(32).untuned(prompt))
    assert usual.builds
    with pytest.raises(TmacError, match=r"IQ3_S: it takes \d+ KB of stack, and may take 30"):
        replace(usual, knobs=usual.knobs.but(streams=4, tokens=tokens)).object("t")


def test_two_bundles_link_into_one_cpp_program(tmp_path):
    require("c++")
    for name, workload in (("first", "w2g128z:64x256"), ("second", "w4g32:64x256")):
        export(workload, tmp_path / name, name=name)
    (tmp_path / "main.cpp").write_text("""
        #include "first/first.h"
        #include "second/second.h"
        int main() {
          first_layer a; second_layer b;
          return first_find("w2g128z", 8, 8, 1, &a) || second_find("Q4_0", 8, 8, 1, &b) ||
                 first_find("Q4_0", 8, 8, 1, &a) != FIRST_ERROR_FORMAT;
        }""")
    whole = "-Wl,--whole-archive", "first/libfirst.a", "second/libsecond.a", "-Wl,--no-whole-archive"
    run("c++", "-Wall", "-Werror", "-pedantic", "main.cpp", *whole, "-o", "main", cwd=tmp_path)
    run(tmp_path / "main")


def test_cmake_and_pkg_config_find_it(bundle, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.16)
        project(layer C)
        find_package(tmac CONFIG REQUIRED PATHS "{bundle}")
        add_executable(layer "{EXAMPLE}")
        target_link_libraries(layer tmac::tmac m)""")
    run("cmake", "-B", "build", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    flags = run("pkg-config", "--cflags", "--libs", "tmac", env=os.environ | {"PKG_CONFIG_PATH": str(bundle)})
    run("cc", EXAMPLE, *flags.split(), "-lm", "-o", tmp_path / "layer")
    assert run(tmp_path / "layer") == run(tmp_path / "build" / "layer")
