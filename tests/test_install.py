import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
CHECKOUT = Path(__file__).parents[1]
WORKLOAD = "w2g128z:256x256"
LINEAR = """
import sys
import numpy as np
import tmac_codegen as tmac, tmac_schedules, tmac_tuned_configs
from tmac_codegen.planning import records

assert all(package.__file__.startswith(sys.prefix) for package in (tmac, tmac_schedules, tmac_tuned_configs))
w = tmac.quantize(np.random.default_rng(0).standard_normal((256, 256)), "w2g128z")
assert np.allclose(tmac.linear(w)(np.eye(256)).T, w.dequantize(), atol=0.1)
print(len(records.shipped_logs()))
"""


def copy_of_checkout(folder):
    return shutil.copytree(CHECKOUT, folder, ignore=shutil.ignore_patterns(".*", "build", "out", "*.egg-info"))


@pytest.fixture
def run(tmp_path):
    """With a home of its own. Unlike `tools.run`, it never skips a program that is missing."""
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment["TMAC_HOME"] = str(tmp_path / "home")

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_the_quickstart_sets_itself_up(tmp_path, run):
    printed = run(copy_of_checkout(tmp_path / "copy") / "scripts/quickstart")
    assert "gave right answers" in printed
    assert "read limit" in printed


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_does_the_main_job(tmp_path, run, route):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv)
    python, tmac = venv / "bin" / "python", venv / "bin" / "tmac"
    source = f"git+{CHECKOUT.as_uri()}"
    if route == "wheel":  # from a copy, since a build leaves files behind
        copy_of_checkout(tmp_path / "copy")
        run(python, "-m", "pip", "wheel", "--no-deps", "./copy")
        (source,) = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", "--no-deps", source)
    # A folder named in a .pth file comes last on the path, and its own .pth files, such as an editable's, are not run.
    (site,) = venv.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    run(tmac, "tune", WORKLOAD, "--minutes", "0.01", "--threads", "1")
    assert "your results" in run(tmac, "export", WORKLOAD, "-o", "out")
    assert "gave right answers" in run(tmac, "check", "out")
    assert "read limit" in run(tmac, "bench", WORKLOAD, "--rounds", "1")
    assert int(run(python, "-c", LINEAR)) == len(list(CHECKOUT.glob("tuned_configs/*/*.jsonl")))
