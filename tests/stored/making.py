"""Small records, layers and models, and a way to run code as a user's own process would."""

import os
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

import tmac_codegen as tmac
from tmac_codegen.devices.worker import Worker
from tmac_codegen.knobs import Problem
from tmac_codegen.planning import records
from tmac_codegen.planning.kernels import Kernel
from tmac_codegen.runtime import cpu
from tmac_codegen.targets import TARGETS
from tmac_codegen.workloads import Workload, reference
from tmac_schedules.x86 import avx2_lookup as schedule

WORKLOAD = "w2g128z:256x256"


def problem(workload=WORKLOAD, batch=1, threads=1):
    return Problem(Workload.parse(workload), batch, threads)


def winner(workload=WORKLOAD, batch=1, threads=1, panel=48, **changes):
    """The heuristic's knobs but for the panel, which tells winners apart and needs no new code."""
    tuned = problem(workload, batch, threads)
    knobs = schedule.untuned(tuned).but(panel=panel)
    source = Kernel(TARGETS["avx2"], schedule, schedule.layout(tuned.workload.format), knobs).source
    record = records.Record(cpu.name(), "avx2", tuned, "planes32", schedule.name, source, knobs, "best", 1.0, 2.0)
    return replace(record, **changes)


def log(*new):
    for record in new:
        records.append(records.log_path(record.cpu), record)


def logged():
    return [record for path in records.user_logs() for record in records.read_log(path)]


class KeptBuilder:
    """The tunings of this process share one worker, which has loaded TVM and keeps the kernels that it scheduled."""

    call = Worker().call

    def close(self):
        pass


@pytest.fixture
def shipped(tmp_path_factory, monkeypatch):
    """A home with no records but the session's cache. Returns the only shipped log, which starts empty.

    This process then takes the CPU to have AVX2 alone, so that the same schedules serve on every machine.
    Other tests hold the other cores. So it tunes with one builder on short rings, and waits for no device to cool.
    """
    monkeypatch.setattr("tmac_codegen.tuner.building._MOST_WORKERS", 1)
    monkeypatch.setattr("tmac_codegen.tuner.building.Worker", KeptBuilder)
    monkeypatch.setattr("tmac_codegen.devices.ring._MOST_COPIES", 64)
    monkeypatch.setattr("tmac_codegen.devices.rig.time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setattr(cpu, "features", lambda: TARGETS["avx2"].features)
    home, cache = tmp_path_factory.mktemp("home"), Path(os.environ["TMAC_HOME"], "cache")
    cache.mkdir(parents=True, exist_ok=True)
    (home / "cache").symlink_to(cache)
    (path := home / "shipped.jsonl").touch()
    monkeypatch.setenv("TMAC_HOME", str(home))
    monkeypatch.setattr(records, "shipped_logs", lambda: [path])
    return path


def weights(format="w2g128z", shape=(256, 256)):
    return tmac.quantize(np.random.default_rng(0).standard_normal(shape), format)


def assert_right(layer, quantized, bias=0):
    x = np.random.default_rng(1).standard_normal((5, quantized.inputs), np.float32)
    assert reference.nmse(layer(x) - bias, reference.product(quantized, x)) < 5e-4


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def python(code, *arguments, flags=(), **options):
    command = [sys.executable, *flags, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def write_gguf(path):
    """Two Q4_0 layers of one shape and an F16 one, which has 64% of the bytes. Returns the Q4_0 layers' values."""
    random, kind, values = np.random.default_rng(0), gguf.GGMLQuantizationType.Q4_0, {}
    writer = gguf.GGUFWriter(path, "llama")
    for name in ("blk.0.attn_q.weight", 'a "name" */ ../é.weight'):
        blocks = gguf.quantize(random.standard_normal((200, 256), np.float32), kind)
        writer.add_tensor(name, blocks, raw_dtype=kind)
        values[name] = gguf.dequantize(blocks, kind)
    writer.add_tensor("output.weight", np.ones((200, 256), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values
