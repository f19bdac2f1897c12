import json

import numpy as np
import pytest
from stored.making import WORKLOAD, problem

import tmac_codegen as tmac
from tmac_codegen.bench import benchmark
from tmac_codegen.cli import main
from tmac_codegen.devices import programs, ring, rounds
from tmac_codegen.devices.harness import harness
from tmac_codegen.devices.rig import peak_call
from tmac_codegen.runtime import cpu
from tmac_codegen.targets import TARGETS
from tmac_schedules.x86 import Avx2Lookup


def test_the_json_has_consistent_figures_for_each_batch(capsys):
    threads = min(2, cpu.usable_cores())
    assert main(["bench", WORKLOAD, "--batch", "1,9", "--threads", str(threads), "--rounds", "1", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [(r["workload"], r["batch"], r["threads"]) for r in results] == [(WORKLOAD, b, threads) for b in (1, 9)]
    for result in results:
        ours = result["ours"]
        assert 0 < ours["nmse"] < 1.2e-4
        assert ours["bytes"] == pytest.approx(problem().workload.nbytes, rel=0.03)
        assert ours["gb_per_second"] == pytest.approx(ours["bytes"] / ours["seconds"] / 1e9)
        assert ours["share_of_limit"] == pytest.approx(ours["gb_per_second"] / result["read_limit"])
        assert ours["share_of_limit"] <= 1 + 1e-9
    one, batch = results
    assert (one["peak"], one["ours"]["share_of_peak"]) == (None, None)
    speed = 2 * 9 * problem().workload.outputs * problem().workload.inputs / batch["ours"]["seconds"] / 1e9
    assert batch["ours"]["share_of_peak"] == pytest.approx(speed / batch["peak"])


@pytest.mark.parametrize(
    ("name", "products"),
    [("avx2", 12 * 32), ("avx-vnni", 12 * 32), ("avx512", 12 * 64), ("neon", 256), ("neon-dotprod", 256)],
)
def test_the_peak_is_built_for_each_kind_of_target_and_counts_every_thread(name, products):
    code, threads = programs.peak(TARGETS[name]), min(2, cpu.usable_cores())
    assert programs.PEAK.encode() in code
    if TARGETS[name].runs_here:
        process = harness(TARGETS[name])
        assert process.call(*peak_call(process, code, threads)) == 2 * products * threads << 21


def test_a_bundle_is_timed_in_a_table(capsys, tmp_path):
    tmac.export(WORKLOAD, tmp_path)
    assert main(["bench", WORKLOAD, "--bundle", str(tmp_path), "--rounds", "1"]) == 0
    *_, title, _, row = capsys.readouterr().out.splitlines()
    assert "read limit" in title
    assert row.split()[0] == "tmac"


def test_schedules_are_timed_side_by_side(capsys):
    assert main(["bench", WORKLOAD, "--target", "avx2", "--schedule", "avx2-dot,avx2-lookup", "--rounds", "1"]) == 0
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[-2:]] == ["avx2-dot", "avx2-lookup"]


class OneStream(Avx2Lookup):
    def define_accumulate(self, layout, knobs):
        return super().define_accumulate(layout, knobs.but(streams=1))


@pytest.mark.usefixtures("unverified")
def test_a_wrong_bundle_fails_its_check_and_is_not_timed(capsys, tmp_path):
    tmac.export(WORKLOAD, tmp_path, "avx2", schedule=OneStream(), knobs={"streams": 4, "held": 1})
    assert main(["check", str(tmp_path)]) == 1
    assert "WRONG" in capsys.readouterr().out
    with pytest.raises(tmac.TmacError, match="is wrong"):
        list(benchmark.bench([(problem(), None)], benchmark.Field(bundle=str(tmp_path)), rounds=1))


def test_a_ring_outgrows_the_last_cache(monkeypatch):
    monkeypatch.setattr(cpu, "last_cache_bytes", lambda: 300 << 20)
    workload = problem("w2g128z:4096x4096").workload
    assert ring.copies_for(workload, 1) * workload.nbytes >= 600 << 20


def test_drift_and_outliers_do_not_change_a_ratio():
    drift = np.array([1, 1, 2, 3, 3])
    first, second = rounds.steady(np.array([drift, 0.5 * drift * [9, 1, 1, 1, 1]]))
    assert (first, second) == (2, 1)
