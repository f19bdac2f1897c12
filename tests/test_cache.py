import gc
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from stored.making import assert_right, log, python, shipped, weights, winner  # noqa: F401

import tmac_codegen as tmac
from tmac_codegen.exporting import folder, jit
from tmac_codegen.storage import cache, home
from tmac_codegen.storage.sources import bare_code
from tmac_codegen.workloads import Workload

LINEAR = """
import sys
import numpy as np
import tmac_codegen as tmac
from tmac_codegen.exporting.jit import library_for
from tmac_codegen.planning import records
from tmac_codegen.runtime import cpu
from tmac_codegen.targets import TARGETS
from tmac_codegen.workloads import Workload

cpu.features, records.shipped_logs = lambda: TARGETS["avx2"].features, list

def symbol(outputs):
    random = np.random.default_rng(0)
    w, x = tmac.quantize(random.standard_normal((outputs, 256)), "w2g128z"), random.standard_normal(256)
    assert np.allclose(tmac.linear(w)(x), w.dequantize() @ x, atol=1)
    kernels = library_for(Workload(w.format, *w.shape)).manifest["entries"][0]["kernels"]
    return kernels[0]["symbol"]
"""
HEAVY = "print(*sorted({'tvm', 'tvm_ffi', 'xgboost'} & set(sys.modules)))"


def test_importing_the_runtime_loads_no_compiler():
    assert python(f"import sys, tmac_codegen.runtime; {HEAVY}") == ""


PLUG_IN = """
from tmac_schedules.x86 import avx2_lookup as built_in
from numbers_of.mine import DISTANCE

class Mine(type(built_in)):
    def first_batch(self, layout):
        return 1

    def heuristic(self, problem):
        return built_in.heuristic(problem).but(prefetch=DISTANCE)

schedule = Mine.__new__(Mine)
vars(schedule).update(vars(built_in), name="mine")
"""


def test_processes_share_a_cache_that_follows_code_and_not_comments(tmp_path, monkeypatch):
    shutil.copytree(Path(tmac.__file__).parent, tmp_path / "tmac_codegen")
    files = {"plug_in.py": PLUG_IN, "numbers_of/__init__.py": "", "numbers_of/mine.py": "DISTANCE = 512\n"}
    files["mine-1.dist-info/METADATA"] = "Name: mine\nVersion: 1"
    files["mine-1.dist-info/entry_points.txt"] = "[tmac.schedules]\nmine = plug_in:schedule"
    folder.write(tmp_path, {name: text.encode() for name, text in files.items()})
    monkeypatch.setenv("TMAC_HOME", str(tmp_path / "höme dir"))

    def run(code):
        return python(LINEAR + code, cwd=tmp_path)

    with ThreadPoolExecutor() as pool:
        (first,) = set(pool.map(run, ["print(symbol(64))"] * 2))
    for path in tmp_path.rglob("*.[pch]*"):
        if comment := {".py": "# A note.\n", ".c": "/* A note. */\n", ".h": "// A note.\n"}.get(path.suffix):
            path.write_text(comment + path.read_text())
    assert run(f"print(symbol(64)); {HEAVY}") == first
    # A process that goes on with the old schedule must not store its kernels as the new one's.
    edit = "open('numbers_of/mine.py', 'a').write('DISTANCE = 2048')"
    assert run(f"import plug_in; {edit}; print(symbol(64))") == first
    assert run("print(symbol(64))") != first
    assert not list(tmp_path.rglob("*.part"))


@pytest.mark.parametrize(
    ("suffix", "one", "other", "same"),
    [
        (".py", 'def f():\n    """Old."""\n    return 1', "\ufeffdef f():  # new\r\n\r\n    return (1)", True),
        (".py", "x = '# a'", "x = '# b'", False),
        (".c", "int x; /* a\n b */\n", "// c\r\nint x;\r\n", True),
        (".c", 'char *x = "/* a */";', 'char *x = "/* b */";', False),
        (".c", "char q = '\"'; int a; // \"", "char q = '\"'; int b; // \"", False),
    ],
)
def test_comments_are_told_from_code(suffix, one, other, same):
    assert (bare_code(suffix, one.encode()) == bare_code(suffix, other.encode())) == same


@pytest.mark.parametrize("package", ["apache-tvm", "apache-tvm-ffi", "ziglang"])
def test_another_compiler_version_gets_no_old_code(tmp_path, monkeypatch, package):
    monkeypatch.setenv("TMAC_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "generator_digest", cache.generator_digest.__wrapped__)
    assert [cache.cached(lambda data=data: data, "key") for data in (b"old", b"unused")] == [b"old", b"old"]
    version = cache.version
    monkeypatch.setattr(cache, "version", lambda name: version(name) + ".1" * (name == package))
    assert cache.cached(lambda: b"new", "key") == b"new"


@pytest.mark.parametrize("length", [0, 32, 35])
def test_a_damaged_entry_is_rebuilt(tmp_path, monkeypatch, length):
    cache.generator_digest()  # which has an entry of its own
    monkeypatch.setenv("TMAC_HOME", str(tmp_path))
    cache.cached(lambda: b"first", "key")
    (path,) = tmp_path.glob("cache/*/*")
    path.write_bytes(path.read_bytes()[:length])
    assert cache.cached(lambda: b"again", "key") == b"again"


def test_a_home_that_cannot_be_written_stops_only_tuning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TMAC_HOME", str(tmp_path / "file" / "home"))
    assert_right(tmac.linear(weights(shape=(77, 256))), weights(shape=(77, 256)))
    assert not tmac.export("w2g128z:77x256", tmp_path / "out").unchecked
    with pytest.raises(tmac.TmacError, match="set TMAC_HOME"):
        tmac.tune("w2g128z:77x256")


@pytest.mark.usefixtures("shipped")
def test_a_full_cache_disk_stops_nothing(monkeypatch):
    real = Path.open

    def on_a_full_disk(path, mode="r", *rest, **options):
        full = mode == "wb" and path.is_relative_to(home.cache_folder())
        return real(Path("/dev/full") if full else path, mode, *rest, **options)

    monkeypatch.setattr(Path, "open", on_a_full_disk)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    assert_right(tmac.linear(weights(shape=(78, 256))), weights(shape=(78, 256)))
    assert [cache.cached(lambda data=data: data, "full") for data in (b"once", b"twice")] == [b"once"] * 2
    assert home.writable_cache() != home.cache_folder()


@pytest.mark.usefixtures("shipped")
def test_linear_takes_up_a_new_result_at_once():
    def origin():
        return jit.library_for(Workload.parse("w2g128z:256x256")).manifest["entries"][0]["kernels"][0]["origin"]

    assert origin() == "heuristic"
    log(winner())
    assert origin().startswith("your results")


def test_threads_may_read_sources_at_once():
    """The collector can hand over to another thread in the middle of a parse, as it is made to here."""

    def read(depth):
        return read(depth - 1) if depth else bare_code(".py", b"x = [1, (2, 3)]\n" * 1000)

    gc.callbacks.append(lambda phase, info: time.sleep(1e-4))
    try:
        with ThreadPoolExecutor(4) as threads:
            assert len(set(threads.map(read, range(8)))) == 1
    finally:
        gc.callbacks.pop()
