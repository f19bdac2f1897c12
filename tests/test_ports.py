"""A machine from another package, found by its entry points alone."""

import os
import sys

import pytest
from tools import run

from tmac_codegen.targets import TARGETS

TARGET = """
from dataclasses import replace
from tmac_codegen.machines import x86

LAPTOP = replace(x86.ARCHITECTURE.targets[-1], name="laptop", description="a CPU from another package")
ARCHITECTURE = replace(x86.ARCHITECTURE, targets=(LAPTOP,))
"""
SCHEDULE = """
from dataclasses import replace
from tmac_codegen.layouts.byte_planes import byte_planes
from tmac_codegen.machines import meanings, portable
from tmac_codegen.machines.instruction import load, splat
from tmac_codegen.machines.machine import Lookup
from tmac_codegen.machines.x86.avx2 import AVX2, vpshufb
from tmac_schedules.lookup import LookupSchedule

def lookup(layout, steps, tokens):
    def code(sums, tables, codes):
        total = load(sums, 0, 32)
        for plane in range(layout.format.bits):
            for half in (0, 1):
                index = load(codes, 32 * plane, 32) >> splat(4 * half, "uint8", 32) & splat(15, "uint8", 32)
                entries = vpshufb(load(tables, 16 * half, 16), index).astype("uint16x32")
                total += entries << splat(plane, "uint16", 32)
        yield total
    return meanings.lookup("laptop_lookup", layout, code, sum_bits=16)

class LaptopLookup(LookupSchedule):
    name, targets = "laptop-lookup", ("laptop",)
    machine = replace(AVX2, lookup=Lookup(byte_planes, lookup, portable.build_tables(4, 8, 32), sum_bits=16))

    def first_batch(self, layout):
        return 1

schedule = LaptopLookup()
"""
ENTRY_POINTS = """
[tmac.machines]
laptop = laptop_target:ARCHITECTURE
[tmac.schedules]
laptop-lookup = laptop_schedule:schedule
"""


@pytest.mark.skipif(not TARGETS["avx2"].runs_here, reason="its instructions are AVX2's")
def test_a_package_adds_a_target_and_its_machine(tmp_path):
    (record := tmp_path / "laptop-1.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: laptop\nVersion: 1\n")
    (record / "entry_points.txt").write_text(ENTRY_POINTS)
    (tmp_path / "laptop_target.py").write_text(TARGET)
    (tmp_path / "laptop_schedule.py").write_text(SCHEDULE)

    def tmac(*words):
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        return run(sys.executable, "-m", "tmac_codegen", *words, cwd=tmp_path, env=environment)

    listed = [line.split()[:2] for line in tmac("targets").splitlines()]
    assert listed.index(["avx2", "yes"]) < listed.index(["laptop", "yes"])
    tmac("export", "w2g128z:64x256", "--target", "laptop", "-o", "out")
    assert '"laptop-lookup"' in (tmp_path / "out" / "kernels.json").read_text()
    assert "right answers" in tmac("check", "out")
