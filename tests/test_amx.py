"""AMX's real object code: read on any machine, and run under `c/tiles.c` on one with AVX-512."""

import re
import struct
from pathlib import Path

import pytest
from stored.making import problem, python
from tools import require, run

from tmac_codegen import export
from tmac_codegen.machines.x86 import amx
from tmac_codegen.planning import registry
from tmac_codegen.planning.kernels import Kernel
from tmac_codegen.runtime import Library
from tmac_codegen.targets import TARGETS

TESTS = Path(__file__).parent


@pytest.mark.parametrize(
    ("name", "quads", "products"),
    [("w2g128z", 16, 8), ("Q4_0", 8, 4), ("Q6_K", 4, 4), ("TQ1_0", 16, 16), ("Q2_K", 16, 8)],
)
def test_a_batch_configures_multiplies_and_releases(tmp_path, name, quads, products):
    require("objdump")
    batch = problem(f"{name}:64x256", 32)
    rivals = registry.lineup(TARGETS["amx"], batch.workload.format)
    schedule = rivals.favourite(32)
    (tmp_path / "k.o").write_bytes(
        Kernel(rivals.target, schedule, rivals.layout, schedule.heuristic(batch)).object("t")
    )
    listing = run("objdump", "-d", tmp_path / "k.o")
    used = re.findall(r"\t(\w*tile\w+|tdp\w+)", listing)
    assert [op for op in used if "cfg" in op or op == "tilerelease"] == [
        "sttilecfg",
        "ldtilecfg",
        "tilerelease",
        "ldtilecfg",
    ]
    assert (used.count("tdpbsud"), used.count("tilestored"), used.count("tilezero")) == (products, 4, 4)
    assert amx.configuration(quads) in (tmp_path / "k.o").read_bytes()


@pytest.mark.parametrize("name", ["Q3_K", "TQ2_0", "IQ1_S", "IQ2_S"])
def test_a_prompts_kernel_builds_in_every_layout_that_tuning_may_choose(name):
    """Emulated kernels have no limit on their stack, so only the real code shows this."""
    prompt = problem(f"{name}:64x256", 32)
    for rivals in registry.lineups(TARGETS["amx"], prompt.workload.format, registry.Wanted(memory=2)):
        schedule = rivals.favourite(32)
        assert Kernel(rivals.target, schedule, rivals.layout, schedule.heuristic(prompt)).builds, rivals.layout.name


def test_the_configuration_is_laid_out_as_the_manual_says():
    data = amx.configuration(8)
    assert data[:16] == b"\1" + bytes(15)
    assert struct.unpack("<8H", data[16:32]) == (64, 64, 64, 64, 32, 32, 64, 64)
    assert tuple(data[48:56]) == (16, 16, 16, 16, 16, 16, 8, 8)
    assert data[32:48] + data[56:] == bytes(24)


@pytest.mark.skipif(TARGETS["amx"].runs_here or not TARGETS["avx512"].runs_here, reason="needs AVX-512 and no AMX")
class TestWithoutTiles:
    def test_the_object_code_is_right_and_leaves_no_thread_configured(self, tmp_path):
        run("cc", "-O2", "-shared", "-fPIC", TESTS / "c/tiles.c", "-o", tmp_path / "tiles.so")
        code = """
            import ctypes, dataclasses, sys
            from concurrent.futures import ThreadPoolExecutor
            sys.path.append(sys.argv[2])
            from kernel_cases import *
            tiles = ctypes.CDLL(sys.argv[1])
            target = dataclasses.replace(TARGETS["amx"], features=TARGETS["avx512"].features)
            products = ctypes.c_long.in_dll(tiles, "products")
            chosen = set(map(Format.parse, ["w2g128z", "Q3_K", "Q4_0", "Q4_K", "Q6_K", "TQ1_0"]))
            for case in (each for each in cases_of(target, registry.find_schedule("amx-dot")) if each.format in chosen):
                weights, x = random_weights(case.format, 150, 700), gaussian(51, 700)
                layer, products.value = loaded(target, library_files(case, 32)).pack(weights), 0
                with ThreadPoolExecutor(2) as pool:
                    for y in pool.map(lambda _: layer(x, threads=1), range(2)):
                        assert error_against_terms(y, weights, x) <= GAUSSIAN_BOUND, case
                assert products.value, case
            print(ctypes.c_long.in_dll(tiles, "configured_threads").value)
        """
        assert python(code, tmp_path / "tiles.so", TESTS) == "0"

    def test_the_avx512_kernels_serve(self, tmp_path):
        bundle = export("w2g128z:64x256", tmp_path, "amx")
        assert bundle.unchecked == ["amx"]
        assert [entry["target"] for entry in Library(bundle).entries.values()] == ["avx512"]
