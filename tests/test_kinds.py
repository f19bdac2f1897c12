"""A kernel that is no product is verified and timed by the same rig and checker."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from stored.making import problem

from tmac_codegen import TmacError
from tmac_codegen.devices import checking, kinds, programs
from tmac_codegen.devices.harness import harness
from tmac_codegen.devices.rig import Rig
from tmac_codegen.devices.ring import Copies, Pass
from tmac_codegen.exporting.jit import files_for
from tmac_codegen.targets import find_target
from tmac_codegen.workloads.reference import Verdict, Wrong, nmse

HOST = find_target("host")


class Doubling(NamedTuple):
    width: int
    threads: int = 1


class Operands:
    def __init__(self, process, problem, trusted, copies):
        self.x = np.arange(problem.width, dtype=np.float32)
        self.ring = Copies(process, self.x, copies)

    def pass_of(self, library):
        process, y = self.ring.process, self.ring.process.holding(np.zeros_like(self.x))
        function = process.function(library.binary, "scale")
        return Pass(process, [(function, start, y, len(self.x)) for start in self.ring.starts], y, len(self.x))

    def judge(self, y):
        return Verdict(error := nmse(y, 2.0 * self.x), error == 0)


def scaling_by(factor):
    body = f"for (int i = 0; i < n; i++) y[i] = {factor} * x[i];"
    source = f"int scale(const float *x, float *y, int n) {{ {body} return 0; }}"
    return {"binary": programs.shared_library({"scale.c": source.encode()}, HOST, "scale")}


def test_the_rig_verifies_and_times_it(monkeypatch):
    monkeypatch.setitem(kinds.KINDS, Doubling, kinds.Kind(None, Operands, None))
    rig = Rig(harness(HOST), lambda files: SimpleNamespace(**files, manifest={}), None, ())
    rig.prepare(Doubling(1000), [scaling_by(2)] * 2, copies=5)
    assert (rig.time(3, cool=False) > 0).tolist() == [[True] * 3] * 2
    assert rig.read_limit() > 0
    rig.prepare(Doubling(1000), [scaling_by(2), scaling_by(3)], copies=5)
    with pytest.raises(Wrong, match=r"2\.5e-01"):
        rig.time(3, cool=False)


def test_the_checker_runs_it(monkeypatch):
    files = files_for(problem().workload)
    wrong = SimpleNamespace(problem=Doubling(7), run=lambda library, quick: Verdict(0.25, False))
    monkeypatch.setitem(kinds.KINDS, Doubling, kinds.Kind(None, None, lambda library: [wrong]))
    with pytest.raises(TmacError, match=r"Doubling.* is wrong \(NMSE 2\.5e-01\)"):
        checking.verify(files)
