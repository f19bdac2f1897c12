"""RISC-V bundles under QEMU. The conformance suite covers the kernels' answers on 256-bit vectors."""

import re
from pathlib import Path

import numpy as np
import pytest
from kernel_cases import GAUSSIAN_BOUND, gaussian, gaussian_weights, loaded, random_weights
from tools import attempt, qemu_runner, require, riscv_cpu, run

from tmac_codegen import Format, TmacError, export
from tmac_codegen.cli import main
from tmac_codegen.compiler import estimating
from tmac_codegen.devices.features import features_of
from tmac_codegen.devices.remote_library import RemoteLibrary
from tmac_codegen.runtime.cpu import Processor
from tmac_codegen.targets import TARGETS
from tmac_codegen.workloads.reference import nmse, product

FORMATS = "w2g128z", "w4g32"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    require("qemu-riscv64")
    return export([f"{name}:1024x4096" for name in FORMATS], tmp_path_factory.mktemp("bundle"), "riscv-v").path


@pytest.fixture(scope="module")
def files(bundle):
    return {name: (bundle / name).read_bytes() for name in ("kernels.json", "libtmac.so")}


def test_the_c_example_runs_or_is_refused(bundle):
    source = Path(__file__).parents[1] / "examples" / "layer.c"
    run("riscv64-linux-gnu-gcc", "-O2", "-static", "-I.", source, "libtmac.a", "-lm", "-o", "layer", cwd=bundle)
    assert run("qemu-riscv64", "-cpu", riscv_cpu(256), bundle / "layer").startswith("riscv-v kernels")
    for bits in (0, 128):
        done = attempt("qemu-riscv64", "-cpu", riscv_cpu(bits), bundle / "layer")
        assert (done.returncode, done.stderr.strip()) == (1, "tmac: this CPU lacks the bundle's instructions")


@pytest.mark.parametrize(("bits", "features"), [(0, ""), (128, "v"), (256, "v zvl256b")])
def test_a_device_says_what_it_can_run(bits, features):
    assert features_of(qemu_runner("riscv64", riscv_cpu(bits))) == set(features.split())


@pytest.mark.parametrize("bits", [512, 1024])
def test_longer_vectors_give_the_same_answers(files, bits):
    for name in FORMATS:
        weights, x = gaussian_weights(Format.parse(name), 100, 512), gaussian(3, 512)
        y = RemoteLibrary(qemu_runner("riscv64", riscv_cpu(bits)), files).pack(weights)(x)
        np.testing.assert_array_equal(y, loaded(TARGETS["riscv-v"], files).pack(weights)(x))
        assert nmse(y, product(weights, x)) <= GAUSSIAN_BOUND


def test_every_finite_float16_is_read_exactly(files):
    scales = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    scales = scales[np.isfinite(scales)].astype(np.float32)[:, None]
    weights = random_weights(Format.parse("w4g32"), len(scales), 32, codes=9, scales=scales)
    y = loaded(TARGETS["riscv-v"], files).pack(weights)(np.eye(1, 32, dtype=np.float32))
    np.testing.assert_allclose(y[0], scales[:, 0], rtol=1e-6)


def test_no_extension_is_used_but_vectors(bundle):
    """QEMU runs float16 vector instructions whether or not its CPU has them."""
    listing = run("llvm-readelf-22", "-A", bundle / "libtmac.so")
    assert not re.search(r"_(zb|zfh|zvfh|zicond|x)", listing)
    assert "_zvl256b" in listing


def test_other_systems_are_refused(tmp_path):
    with pytest.raises(TmacError, match="made for linux, not windows"):
        export("w4g32:64x256", tmp_path, "riscv-v", system="windows")


def test_a_board_is_named_by_its_core():
    assert Processor("processor\t: 0\nisa\t\t: rv64imafdcv\nuarch\t\t: spacemit,x60\n").name == "spacemit-x60"


def test_cycles_are_estimated(capsys):
    require(estimating.PROGRAM)
    assert main(["show", "w4g32:64x256", "--target", "riscv-v", "--stage", "cycles"]) == 0
    assert "estimated for spacemit-x60" in capsys.readouterr().out


@pytest.mark.oracle
def test_qemu_checks_a_bundle(bundle, capsys):
    assert main(["check", str(bundle), "--device", "qemu"]) == 0
    assert main(["check", str(bundle), "--device", f"qemu:{riscv_cpu(128)}"]) == 1
    assert "lacks the instructions of riscv-v" in capsys.readouterr().err
