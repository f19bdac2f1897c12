"""Runs the system's own tools. One that is missing skips its test, except in CI."""

import functools
import importlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tmac_codegen.devices.links import Pipe, connector
from tmac_codegen.devices.programs import runner_sources
from tmac_codegen.devices.runner import Runner
from tmac_codegen.runtime import cpu


def require(tool):
    if not shutil.which(tool) and not os.environ.get("CI"):
        pytest.skip(f"{tool} is not installed")


def attempt(*command, **options):
    require(command[0])
    return subprocess.run(command, capture_output=True, text=True, **options)


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def path_from(variable):
    return Path(os.environ.get(variable) or pytest.skip(f"{variable} is not set"))


def example(name):
    """One of the examples, as a module."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "examples")
        return importlib.import_module(name)


def wine_environment():
    quiet = {"WINEDLLOVERRIDES": "mscoree,mshtml=", "WINEDEBUG": "-all"}
    return os.environ | quiet | {"WINEPREFIX": f"{os.environ['TMAC_HOME']}/wine"}


def adb_script(scratch, options=""):
    """As adb does, it joins the words after `shell -T` with spaces and hands them to the device's shell."""
    return f"""
        for word in {options} shell -T; do [ "$1" = "$word" ] || exit 9; shift; done
        exec sh -c "$(echo "$*" | sed 's|/data/local/tmp|{scratch}|g')"
    """


def needs_qemu(target):
    return target.arch != cpu.ARCH


def require_to_run(target):
    """Before kernels are built for it, which would be in vain."""
    if needs_qemu(target):
        require(f"qemu-{target.arch}")
    least = "10.1" if "sme2" in target.features else "10.0"
    if needs_qemu(target) and "sme" in target.features and qemu_release("qemu-aarch64") < float(least):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{target.name} needs qemu-aarch64 {least} or later")


@functools.cache
def qemu_release(program):
    return float(re.search(r"version (\d+\.\d)", run(program, "--version"))[1])


def qemu_cpu(target):
    """A model that lacks what the target lacks, SVE included."""
    models = {"neon": "cortex-a53", "neon-dotprod": "cortex-a76", "apple-m1": "cortex-a76", "riscv-v": riscv_cpu(256)}
    if "sme" in target.features:
        return sme_cpu(512)
    return models.get(target.name, "max,sve=off,sme=off" if target.arch == "aarch64" else "max")


def sme_cpu(bits):
    """As on real ones, NEON is illegal in streaming mode. QEMU has no SME without SVE, so that gets another length."""
    return f"max,sve-default-vector-length=16,sme_fa64=off,sme-default-vector-length={bits // 8}"


def riscv_cpu(bits):
    """RV64GC alone, with vectors of so many bits. Lanes that an instruction need not keep are overwritten."""
    vectors = f",v=true,vlen={bits},vext_spec=v1.0,rvv_ta_all_1s=true,rvv_ma_all_1s=true" if bits else ""
    return f"rv64,zba=false,zbb=false,zbc=false,zbs=false{vectors}"


@functools.cache
def _riscv_runner():
    """Linked with the system's C library, since building zig's takes a minute. The tests marked `oracle` use zig's."""
    folder = Path(tempfile.mkdtemp(dir=os.environ["TMAC_HOME"]))
    for name, source in runner_sources("riscv64").items():
        (folder / name).write_bytes(source)
    run("riscv64-linux-gnu-gcc", "-O1", "-static", *folder.glob("*.c"), "-o", folder / "runner")
    return folder / "runner"


@functools.cache
def qemu_runner(arch, model):
    require(f"qemu-{arch}")
    if arch == "riscv64":
        runner = Runner(Pipe(["qemu-riscv64", "-cpu", model, _riscv_runner()], arch))
    else:
        runner = Runner(connector(f"qemu:{model}", arch)())
    runner.start_pool(sorted(os.sched_getaffinity(0))[:2])
    return runner
