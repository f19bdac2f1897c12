"""SME's real object code under QEMU. The conformance suite covers the kernels' answers."""

# ruff: noqa: F811
import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from device_fixtures import command  # noqa: F401
from kernel_cases import EVERY_CASE, GENERAL_BOUND, error_against_terms, gaussian, library_files, loaded, random_weights
from stored.making import logged, problem, shipped  # noqa: F401
from tools import example, qemu_release, require, require_to_run, run, sme_cpu
from traits import DETAILS, PATHS, covering

from tmac_codegen import Format, TmacError, export, quantize
from tmac_codegen.cli import main
from tmac_codegen.compiler import estimating
from tmac_codegen.devices.features import features_of
from tmac_codegen.devices.links import connector
from tmac_codegen.devices.runner import Runner
from tmac_codegen.machines.arm import from_sysctl
from tmac_codegen.planning import registry
from tmac_codegen.planning.kernels import Kernel
from tmac_codegen.runtime import Library
from tmac_codegen.runtime.cpu import Processor
from tmac_codegen.targets import TARGETS, best_target
from tmac_codegen.tuner import building

TESTS = Path(__file__).parent
SNAPDRAGON, APPLE = TARGETS["snapdragon-8-elite-gen-5"], TARGETS["apple-m4"]
EVERY = [case for case in EVERY_CASE if case.schedule.name == "sme-dot"]
ON_SME2 = [replace(case, target=APPLE, schedule=case.schedule.on(APPLE)) for case in EVERY]
QUICK = covering(EVERY, *PATHS, *DETAILS)
# SME2 changes only how sums are moved: as floats for Q4_0, and as integers for Q4_K.
QUICK += [next(case for case in ON_SME2 if case.format == Format.parse(name)) for name in ("Q4_0", "Q4_K")]


def build(bundle, source):
    flags = "-O2", "-static", "-I.", "-o", source.stem
    run("aarch64-linux-gnu-gcc", *flags, source, "libtmac.a", "-lm", cwd=bundle)
    return bundle / source.stem


@pytest.fixture(scope="module", params=[SNAPDRAGON, APPLE], ids=lambda target: target.name)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def bundle(target, tmp_path_factory):
    require("aarch64-linux-gnu-gcc")
    require_to_run(target)
    return export("Q4_0:128x256", tmp_path_factory.mktemp("bundle"), target.name).path


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in EVERY + ON_SME2], ids=str
)
def test_every_thread_gives_the_same_bits(case):
    """With the conformance suite's hard values too, since it gives most of them to batches too small for the unit."""
    require_to_run(case.target)
    library, x = loaded(case.target, library_files(case, 64)), gaussian(128, 600)
    x[1:5] *= np.float32([[4e-4], [1e-39], [1e30], [0]])
    x[5, 37], x[6], x[7, 133], x[8, 599] = 1000, 16384 + x[6], np.nan, -np.inf
    for fixed in ({}, {"scales": 2**-24, "zeros": 1.5} if case.format.zeros == "real" else {"scales": 2**15}):
        packed = library.packed(weights := random_weights(case.format, 200, 600, **fixed))
        none, some, every = (library.layer(packed, matrix_threads=count)(x, threads=2) for count in (0, 1, 2))
        assert error_against_terms(every[9:], weights, x[9:]) <= GENERAL_BOUND
        np.testing.assert_array_equal(some, none)
        np.testing.assert_array_equal(every, none)


@pytest.mark.parametrize(
    ("target", "name", "streams", "tokens"),
    [
        (SNAPDRAGON, "Q4_0", 1, 32),
        (SNAPDRAGON, "Q4_0", 2, 64),
        (SNAPDRAGON, "Q4_K", 4, 32),
        (SNAPDRAGON, "w2g128z", 1, 64),
        (APPLE, "Q4_0", 1, 64),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_tuners_trial_that_resumes_its_sums_gives_the_same_bits(target, name, streams, tokens):
    require_to_run(target)
    prompt, schedule = replace(problem(f"{name}:150x1100", 70), threads=2), registry.find_schedule("sme-dot")
    rivals = registry.lineup(target, prompt.workload.format)
    knobs = schedule.untuned(prompt).but(streams=streams, tokens=tokens, panel_inputs=512, matrix_threads=1)
    library = loaded(target, building.build(prompt, rivals, building.Candidate(schedule, knobs)))
    packed, x = library.packed(random_weights(prompt.workload.format, 150, 1100)), gaussian(135, 1100)
    np.testing.assert_array_equal(library.layer(packed)(x), library.layer(packed, matrix_threads=0)(x))


@pytest.mark.parametrize("model", [sme_cpu(512), sme_cpu(256), sme_cpu(1024), "max,sve=off"])
def test_a_callers_state_survives_and_other_cpus_fall_back(target, bundle, model):
    fallback = "apple-m2" if target == APPLE else "snapdragon-8-elite"
    said = f"{target.name}\nused the unit\n" if model == sme_cpu(512) else f"{fallback}\n"
    assert run("qemu-aarch64", "-cpu", model, build(bundle, TESTS / "c/matrix_unit.c")) == said


@pytest.mark.parametrize("release", ["4.4.0", "6.1.0"])
@pytest.mark.parametrize("target", [APPLE], indirect=True, ids=[APPLE.name])
def test_a_cpu_with_sme_alone_falls_back(target, bundle, release, monkeypatch):
    """Only an older QEMU, such as Debian's, has such a CPU."""
    programs = filter(None, (shutil.which("qemu-aarch64", path=folder) for folder in os.get_exec_path()))
    older = [program for program in programs if 7.1 <= qemu_release(program) < 10.1]
    if not older:
        pytest.skip("no qemu-aarch64 has SME without SME2")
    monkeypatch.setenv("QEMU_UNAME", release)
    assert run(older[0], "-cpu", sme_cpu(512), build(bundle, TESTS / "c/matrix_unit.c")) == "apple-m2\n"


def test_the_c_example_and_the_check(target, bundle, capsys):
    program = build(bundle, TESTS.parent / "examples/layer.c")
    assert run("qemu-aarch64", "-cpu", sme_cpu(512), program).startswith(f"{target.name} kernels")
    assert main(["check", str(bundle), "--device", "qemu"]) == 0
    assert "batch 64" in capsys.readouterr().out
    assert target.features <= features_of(Runner(connector("qemu", "aarch64")()))


def test_only_the_units_kernels_have_streaming_instructions_and_only_apples_have_sme2(target, bundle):
    """Apple's CPUs have no SVE outside streaming mode, which QEMU can't show. Nor may a kernel call anything."""

    def functions(unit):
        options = "-d", "--no-show-raw-insn", f"--mattr=-all,+{unit},+i8mm,+dotprod"
        return run("llvm-objdump-22", *options, bundle / "libtmac.so").split("\n\n")

    scalable = [code for code in functions("sme2") if re.search(r"\b(z\d+|pn?\d+/[zm]|addvl|cnt[bhwd])\b", code)]
    assert scalable and all("\tsmopa\t" in code for code in scalable)
    assert not any(re.search(r"unknown|zt0|\tblr?\t|\bv\d+\.", code) for code in scalable)
    assert set(functions("sme2")) - set(functions("sme")) == (set(scalable) if target == APPLE else set())


@pytest.mark.parametrize("system", ["macos", "ios", "android", "windows"])
def test_other_systems_need_no_support_library(system):
    prompt, schedule = problem("Q4_K:64x256", 64), registry.find_schedule("sme-dot")
    layout = schedule.layout(prompt.workload.format)
    kernel = Kernel(replace(APPLE, system=system), schedule, layout, schedule.heuristic(prompt))
    assembly = kernel.module("t").inspect_source("asm")
    assert "smopa" in assembly and "pn8" in assembly
    assert set(re.findall(r"\tblr?\t(\S+)", assembly)) <= ({"__chkstk"} if system == "windows" else set())


@pytest.mark.parametrize("release", ["4.4.0", "6.1.0"])
@pytest.mark.parametrize("bits", [256, 512])
def test_the_unit_is_found_at_its_length_alone(release, bits, monkeypatch):
    require("qemu-aarch64")
    has_sme2 = bits == 512 and qemu_release("qemu-aarch64") >= 10.1
    monkeypatch.setenv("QEMU_UNAME", release)
    found = features_of(Runner(connector(f"qemu:{sme_cpu(bits)}", "aarch64")()))
    assert ("i8mm" in found, "sme" in found, "sme2" in found) == (True, bits == 512, has_sme2)


@pytest.mark.parametrize(("length", "sme2", "name"), [(64, 1, "apple-m4"), (32, 1, "apple-m2"), (64, 0, "apple-m2")])
def test_apples_unit_is_recognised(length, sme2, name):
    values = {"FEAT_DotProd": 1, "FEAT_I8MM": 1, "FEAT_SME": 1, "FEAT_SME2": sme2, "sme_max_svl_b": length}
    text = "".join(f"hw.optional.arm.{name}: {value}\n" for name, value in values.items())
    assert best_target(from_sysctl(text), Processor("model name: Apple M4 Pro\n")).name == name


@pytest.mark.parametrize(
    ("features", "maker", "name"),
    [
        ("sme", 0x51, SNAPDRAGON.name),
        ("", 0x51, "snapdragon-8-elite"),
        ("sme", 0x41, SNAPDRAGON.name),
        ("sme sme2", 0x41, APPLE.name),
    ],
)
def test_the_unit_is_recognised_on_linux(features, maker, name):
    processor = Processor(f"Features: asimd asimddp i8mm {features}\nCPU implementer: {maker:#x}\nCPU part: 0x002\n")
    assert best_target(processor.features, processor).name == name


@pytest.mark.parametrize(("unit", "kleidiais"), [("SME", 25.4), ("SME2", 14.8)])
def test_q4_0_takes_no_more_instructions_than_kleidiais_kernel(unit, kleidiais):
    require(estimating.PROGRAM)
    assert 1 < example("sme_instructions").instructions("Q4_0", unit) <= kleidiais  # the outer products alone are 1


def test_tuning_may_give_the_unit_any_number_of_the_threads():
    schedule, prompt = registry.find_schedule("sme-dot"), replace(problem("Q4_0:64x256", 256), threads=4)
    assert schedule.untuned(prompt)["matrix_threads"] == 0
    assert [knobs["matrix_threads"] for knobs in schedule.openings(prompt)] == [0, 1]
    assert {knobs["matrix_threads"] for knobs in schedule.points(prompt)} == {0, 1, 2, 3, 4}


@pytest.mark.slow
def test_sme2s_instructions_can_be_replaced_by_their_meanings():
    case = next(case for case in ON_SME2 if case.format == Format.parse("Q4_0"))
    case = replace(case, target=APPLE.emulation())
    weights, x = random_weights(case.format, 70, 100), gaussian(64, 100)
    assert (
        error_against_terms(loaded(case.target, library_files(case, 64)).pack(weights)(x), weights, x) <= GENERAL_BOUND
    )


def test_the_tuners_builders_can_be_sent_the_schedule():
    rivals = cloudpickle.loads(cloudpickle.dumps(registry.lineup(APPLE, Format.parse("Q4_0"))))
    assert rivals.favourite(64).outer.read_several.name == "sme2_read_int32"


@pytest.mark.slow
@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize(
    ("target", "option"), [(SNAPDRAGON, "--layouts"), (APPLE, "--set=matrix_threads=1")], ids=["layouts", "unit"]
)
def test_a_board_is_tuned_and_its_winner_exported(target, option, command, tmp_path, monkeypatch):
    """A script stands in for ssh, and starts the runner under QEMU, whose CPU is given a maker."""
    require_to_run(target)
    board = f"s/^uname -sm$/echo Linux aarch64/; s|^.cache/tmac/runner|qemu-aarch64 -cpu {sme_cpu(512)} &|"
    command("ssh", f"""for last; do :; done; cd {tmp_path}; exec sh -c "$(echo "$last" | sed '{board}')" """)
    read = Runner.file
    monkeypatch.setattr(Runner, "file", lambda *file: read(*file).replace("implementer\t: 0x00", "implementer\t: 0x41"))
    monkeypatch.setattr("tmac_codegen.devices.ring._MOST_COPIES", 2)
    where = "--device=ssh://board", f"--target={target.name}", f"--output={tmp_path / 'out'}"
    assert main(["tune", "Q2_K:128x256", "--batch=64", "--threads=2", "--minutes=0.1", option, *where]) == 0
    best = [record for record in logged() if record.status in ("best", "layout")][-1]
    assert any(record.knobs.get("matrix_threads") for record in logged())
    assert option == "--layouts" or best.knobs["matrix_threads"] == 1
    entry, _ = json.loads((tmp_path / "out/kernels.json").read_text())["entries"]
    assert (entry["target"], entry["layout"]["name"]) == (target.name, best.layout)
    assert dict(best.knobs) in [kernel["knobs"] for kernel in entry["kernels"] if kernel["threads"] == 2]
    assert main(["check", str(tmp_path / "out"), "--device", "qemu"]) == 0


def test_a_bundle_without_the_unit_says_so(tmp_path):
    library = Library(export("Q4_0:64x256", tmp_path, "neon" if SNAPDRAGON.runs_here else "host"))
    with pytest.raises(TmacError, match="matrix_threads=1: this bundle has no kernel for a matrix unit"):
        library.layer(library.packed(quantize(gaussian(64, 256), "Q4_0")), matrix_threads=1)
