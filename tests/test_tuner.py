import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, namedtuple
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from stored.faulty import HEURISTIC, Faulty, Panels
from stored.making import WORKLOAD, assert_right, log, logged, problem, shipped, weights, winner  # noqa: F401

import tmac_codegen as tmac
from tmac_codegen.cli import main
from tmac_codegen.devices.device import Device
from tmac_codegen.devices.worker import Crashed, Worker
from tmac_codegen.exporting.jit import library_for
from tmac_codegen.layouts.grids16 import grids16, wide_grids16
from tmac_codegen.planning import choosing, registry
from tmac_codegen.planning.registry import Wanted
from tmac_codegen.runtime import Library, cpu
from tmac_codegen.targets import TARGETS
from tmac_codegen.tuner import contest, tuning
from tmac_codegen.workloads.reference import Wrong
from tmac_schedules.x86 import Avx2Dot

pytestmark = pytest.mark.usefixtures("shipped")


def children(parent):
    return {int(pid) for path in Path(f"/proc/{parent}/task").glob("*/children") for pid in path.read_text().split()}


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def tune(workloads=WORKLOAD, **options):
    return tmac.tune(workloads, **{"target": "avx2", "threads": 1, "schedule": Panels(), "minutes": 10} | options)


def test_candidates_that_are_wrong_or_do_not_build_are_recorded_and_skipped(monkeypatch):
    monkeypatch.setattr("tmac_codegen.tuner.building._MOST_WORKERS", 2)
    monkeypatch.setattr("tmac_codegen.tuner.building.Worker", Worker)
    before = children(os.getpid())
    (best,) = tune(schedule=Faulty())
    trials = {record.knobs["prefetch"]: record for record in logged()[:-1]}
    assert [trials[key].status for key in (0, 256, 512, 1024)] == ["unbuildable", "unbuildable", "ok", "wrong"]
    assert "make no sense" in trials[0].detail
    assert "exit status 7" in trials[256].detail
    assert (best.knobs, best) == (HEURISTIC, logged()[-1])
    assert children(os.getpid()) <= before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_keeps_its_trials_and_leaves_no_process(stop):
    command = [sys.executable, "-m", "tmac_codegen", "tune", "w2g128z:256x384", "--threads", "1", "--minutes", "5"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        try:
            wait_until(logged)
            kept, workers = logged(), children(process.pid)
            process.send_signal(stop)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert workers
    wait_until(lambda: not any(map(is_running, workers)))
    assert logged()[: len(kept)] == kept
    if stop == signal.SIGINT:
        assert (process.returncode, "Traceback" in errors, "resumes" in errors) == (130, False, True)
        tmac.tune("w2g128z:256x384", threads=1, minutes=1e-6)
        assert set(
            Counter((record.schedule, record.knobs) for record in logged() if record.status != "best").values()
        ) == {1}
        assert logged()[-1].status == "best"


def test_a_worker_passes_on_errors_and_is_not_confused_by_printing():
    with Worker() as worker:
        assert worker.call(60, print, "noise") is None
        with pytest.raises(json.JSONDecodeError):
            worker.call(60, json.loads, "")
        assert worker.call(60, os.getpid) != os.getpid()


Built = namedtuple("Built", "schedule knobs layout")


class FakeDevice(Device):
    """Nothing is built: a library is its knobs. Each timing takes a second on a clock of its own."""

    name, system, processor, cores, default_threads = "fake", cpu.SYSTEM, cpu.processor(), 2, 2
    features = property(lambda self: cpu.features())
    load = _ask_rig = None

    def read_limit(self):
        return 20.0

    def peak(self, target):
        return 500.0

    def close(self):
        pass

    def __init__(self):
        self.now, self.spent, self.calls = 0, Counter(), Counter()
        self.seconds = lambda panel, call: 1.0

    def __len__(self):
        return 4

    def build(self, rivals, problem, candidates):
        return [Built(*candidate, rivals.layout.name) for candidate in candidates]

    def sources(self, rivals, candidates):
        return [f"fake-{candidate.knobs}" for candidate in candidates]

    def time(self, problem, libraries, rounds):
        self.now += 1
        self.spent[problem.workload.outputs] += 1
        panels = [candidate.knobs["panel"] for candidate in libraries]
        self.calls.update(panels)
        return np.array([[1e-9 * self.seconds(panel, self.calls[panel])] * rounds for panel in panels])


@pytest.fixture
def fake(monkeypatch):
    fake = FakeDevice()
    monkeypatch.setattr(tuning, "Builders", lambda: nullcontext(fake))
    monkeypatch.setattr(tuning, "open_devices", lambda address: nullcontext([fake]))
    for module in (tuning, contest):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: fake.now))
    return fake


def test_the_fastest_wins_and_is_exported(fake, tmp_path):
    fake.seconds = lambda panel, call: 1 + abs(panel - 11) / 10
    (best,) = tune()
    assert (best.knobs["panel"], best.ratio) == (11, pytest.approx(1 / 1.5))
    assert not best.detail
    (entry,) = Library(tmac.export(WORKLOAD, tmp_path, "avx2", schedule=Panels())).manifest["entries"]
    assert entry["kernels"][0]["knobs"] == best.knobs


@pytest.mark.parametrize(("ratio", "best"), [(0.9, "avx512-dot"), (1.5, "avx512-lookup")])
def test_a_rival_family_is_tried_and_searched_only_if_it_stands_a_chance(fake, monkeypatch, ratio, best):
    def seconds(problem, candidates, rounds):
        fake.now += 1
        return np.array([[1e-9 * (ratio if c.schedule.name == "avx512-dot" else 1)] * rounds for c in candidates])

    monkeypatch.setattr(cpu, "features", lambda: TARGETS["avx512"].features)
    fake.time = seconds
    assert tmac.tune(WORKLOAD, threads=1, batches=8, minutes=0.5)[0].schedule == best
    tried = sum(record.schedule == "avx512-dot" for record in logged())
    assert tried == 1 if ratio > 1 else tried > 5


@pytest.mark.parametrize("lucky_calls", [1, 2])
def test_a_lucky_trial_does_not_displace_the_knobs_in_use(fake, lucky_calls):
    log(winner(panel=8))
    fake.seconds = lambda panel, call: 0.1 if panel == 12 and call <= lucky_calls else {8: 0.8, 9: 0.797}.get(panel, 1)
    (best,) = tune()
    assert best.knobs["panel"] == 8
    assert re.search(r"rejected the leader, .*panel=12 .*: 10.00x .* and 1.00x when timed again", best.detail)
    assert fake.calls[12] > lucky_calls


@pytest.mark.parametrize("failure", [Wrong, Crashed, TimeoutError])
@pytest.mark.parametrize("failing", [{1}, {2}, {3}, {2, 3}, {2, 4}], ids=str)
def test_a_candidate_that_fails_even_once_is_never_chosen(fake, failure, failing):
    def seconds(panel, call):
        if panel == 12 and call in failing:
            raise failure("now and then")
        return 0.5 if panel == 12 else 1

    fake.seconds = seconds
    assert tune()[0].knobs == HEURISTIC
    if failing == {1}:
        (record,) = (record for record in logged() if record.knobs["panel"] == 12)
        assert record.status == {Wrong: "wrong", Crashed: "crashed", TimeoutError: "timeout"}[failure]


@pytest.mark.parametrize("good_calls", [0, 14])
def test_a_failing_heuristic_is_one_clear_error(fake, good_calls):
    def seconds(panel, call):
        if panel == 16 and call > good_calls:
            raise Crashed("SIGSEGV")
        return 1

    fake.seconds = seconds
    with pytest.raises(tmac.TmacError, match=r"heuristic.*SIGSEGV"):
        tune()


def test_a_rerun_repeats_no_trial_and_another_shape_starts_warm(fake):
    for _ in range(4):
        tune(minutes=1e-6)
    tried = sorted(record.knobs["panel"] for record in logged() if record.status == "ok")
    assert len(tried) == len(set(tried))
    assert {*tried, HEURISTIC["panel"]} == set(range(8, 20))
    assert logged()[0].predicted is None
    tune("w2g128z:512x256", minutes=1e-6)
    assert all(record.predicted for record in logged()[-5:-1])


def test_layers_share_the_budget_by_their_bytes(fake):
    tune(["w2g128z:100x256"] * 2 + ["w2g128z:600x256"], minutes=2, schedule=None)
    assert fake.spent == pytest.approx({600: 90, 100: 30}, abs=5)


def test_a_spent_budget_stops_the_run_and_a_rerun_takes_the_other_layers(fake):
    layers = [f"w2g128z:{outputs}x256" for outputs in range(1000, 0, -50)]
    first, second = ([best.problem.workload.outputs for best in tune(layers, minutes=10 / 60)] for _ in range(2))
    assert (first, second) == ([1000, 950], [900, 850])


@pytest.mark.parametrize("option", [{"minutes": 0}, {"minutes": np.nan}, {"threads": []}, {"batches": [1, 0]}], ids=str)
def test_senseless_options_are_refused(option):
    with pytest.raises(tmac.TmacError, match=next(iter(option))):
        tune(**option)


def test_a_model_is_tuned_for_decoding_and_prompts_in_ten_minutes(fake):
    winners = tmac.tune("w2g128z:llama-2-7b", "avx2", threads=1, schedule=Panels(), progress=(seen := []).append)
    assert Counter(best.problem.batch for best in winners) == {1: 3, 256: 3}
    assert {now.seconds for now in seen} == {600}


def test_the_output_and_the_report_name_a_rejected_leader(fake, capsys, tmp_path):
    fake.seconds = lambda panel, call: 0.5 if (panel, call) == (8, 1) else 1
    assert main(["tune", WORKLOAD, "--threads", "1", "--set=prefetch=0", "--set=streams=1", "--set=unroll=1"]) == 0
    assert "The final rejected the leader, " in capsys.readouterr().out
    assert main(["report", "-o", str(tmp_path / "page.html")]) == 0
    assert "2.00x the heuristic in its trial, and 1.00x" in (tmp_path / "page.html").read_text()


def test_several_devices_run_trials_at_once(fake, monkeypatch):
    devices, together = [FakeDevice() for _ in range(3)], threading.Barrier(3, timeout=30)

    def meeting(real):
        def timed(problem, libraries, rounds):
            if rounds == 4:  # a trial, which passes only while the other devices are in one too
                together.wait()
            return real(problem, libraries, rounds)

        return timed

    for device in devices:
        device.seconds, device.time = lambda panel, call: 1 + abs(panel - 11) / 10, meeting(device.time)
    monkeypatch.setattr(tuning, "open_devices", lambda address: nullcontext(devices))
    assert tune()[0].knobs["panel"] == 11
    assert [record.status for record in logged()] == ["ok"] * 12 + ["best"]


@pytest.fixture
def codes_for_prompts(fake):
    """`codes16` takes 1.2 times as long as the default for one token, and half as long for more."""

    def seconds(problem, libraries, rounds):
        fake.now += 1
        ratio = 1.2 if problem.batch == 1 else 0.5
        return np.array([[1e-9 * (ratio if each.layout == "codes16" else 1)] * rounds for each in libraries])

    fake.time = seconds


@pytest.mark.usefixtures("codes_for_prompts")
def test_the_layout_follows_the_mix_of_batches_and_stored_weights_still_load(tmp_path, capsys):
    def layout():
        return library_for(problem().workload).layouts[problem().workload.format].name

    tmac.linear(weights()).save(tmp_path / "layer")
    command = ["tune", WORKLOAD, "w2g128z:64x256", "--threads", "1", "--minutes", "1", "--layouts", "--batch"]
    assert main([*command, "1,2"]) == 0
    assert "takes the layout codes16, for batches of 1, 2 (planes32 takes 1.29 times" in capsys.readouterr().out
    assert {record.layout for record in logged() if record.problem.workload.outputs == 64} == {"codes16"}
    library = Library(tmac.export(WORKLOAD, tmp_path / "out"))
    assert library.manifest["entries"][0]["layout"]["name"] == layout() == "codes16"
    assert_right(library.load(tmp_path / "layer"), weights())
    assert tmac.tune(WORKLOAD, threads=1, minutes=0.1)[0].layout == "codes16"
    assert main(["report", "-o", str(tmp_path / "page.html")]) == 0
    assert "No trial failed" in (tmp_path / "page.html").read_text()

    assert main([*command, "1"]) == 0
    assert layout() == "planes32"
    with pytest.raises(tmac.TmacError, match="leave out the schedule"):
        tune(layouts=True)


def test_a_chosen_layout_keeps_to_the_limit_on_memory(monkeypatch):
    class Both(Avx2Dot):
        def layout(self, format):
            return grids16(format)

        def layouts(self, format):
            return [wide_grids16(format), grids16(format)]

    monkeypatch.setattr(registry, "installed", lambda: [Both()])
    grid = problem("IQ2_XS:256x256")
    wide, small = (each.name for each in Both().layouts(grid.workload.format))

    def in_use(chosen, compared, memory):
        known = [
            choosing.Winner(replace(winner(), problem=grid, status="layout", layout=chosen, compared=compared), False)
        ]
        return choosing.lineup_in_use(TARGETS["avx2"], grid.workload.format, known, Wanted(memory=memory)).layout.name

    assert in_use(wide, f"{wide} {small}", None) == in_use(small, f"{wide} {small}", 9) == small
    assert in_use(small, f"{small} another", 9) == wide
