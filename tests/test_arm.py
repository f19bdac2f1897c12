"""ARM bundles, run under QEMU and read with LLVM's tools. The conformance suite covers the kernels' answers."""

import io
import re
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile
from stored.making import problem
from tools import require, run

from tmac_codegen import TmacError, export
from tmac_codegen.cli import main
from tmac_codegen.compiler import estimating
from tmac_codegen.compiler.tracing import trace
from tmac_codegen.machines.arm import from_sysctl
from tmac_codegen.planning import registry
from tmac_codegen.planning.kernels import Kernel
from tmac_codegen.runtime import Library
from tmac_codegen.runtime.cpu import Processor
from tmac_codegen.targets import TARGETS, best_target

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    require("aarch64-linux-gnu-gcc")
    bundle = export("w4g32:1024x4096", tmp_path_factory.mktemp("bundle"), "neon-dotprod,snapdragon-8-gen-3").path
    run(
        "aarch64-linux-gnu-gcc",
        "-O2",
        "-static",
        "-I.",
        EXAMPLES / "layer.c",
        "libtmac.a",
        "-lm",
        "-o",
        "layer",
        cwd=bundle,
    )
    return bundle / "layer"


@pytest.mark.parametrize(
    ("model", "target"), [("cortex-a53", "neon"), ("cortex-a76", "neon-dotprod"), ("max,sve=off", "snapdragon-8-gen-3")]
)
def test_the_c_example_takes_the_best_target_that_the_cpu_runs(example, model, target):
    assert run("qemu-aarch64", "-cpu", model, example).startswith(f"{target} kernels")


def test_no_sve_and_no_reserved_register_in_an_android_bundle(tmp_path):
    require("aarch64-linux-gnu-objdump")
    export(["w2g128z:64x256", "Q4_K:64x256"], tmp_path, "snapdragon-8-gen-3", system="android")
    listing = run("aarch64-linux-gnu-objdump", "-d", "--no-show-raw-insn", tmp_path / "libtmac.so")
    assert all(f"\t{name}\t" in listing for name in ("tbl", "sdot", "smmla"))
    assert not re.search(r"\b(z\d+\.[bhsdq]|p\d+[./]\w|[xw]18|undefined)\b", listing)
    elf = ELFFile(io.BytesIO((tmp_path / "libtmac.so").read_bytes()))
    assert min(segment["p_align"] for segment in elf.iter_segments("PT_LOAD")) >= 16384
    tags = list(elf.get_section_by_name(".dynamic").iter_tags())
    assert [tag.needed for tag in tags if tag["d_tag"] == "DT_NEEDED"] == ["libc.so"]
    assert "DT_TEXTREL" not in [tag["d_tag"] for tag in tags]
    with pytest.raises(TmacError, match="exported for aarch64-linux-android"):
        Library(tmp_path)


@pytest.mark.parametrize(
    ("targets", "cause"), [("avx2,neon", "architectures"), ("snapdragon-8-gen-2,snapdragon-8-elite", "name one")]
)
def test_targets_that_cannot_share_a_bundle(tmp_path, targets, cause):
    with pytest.raises(TmacError, match=cause):
        export("w2g128z:64x256", tmp_path, targets)


def test_qemu_checks_a_bundle_and_never_tunes(example, capsys):
    require("qemu-aarch64")
    assert main(["check", str(example.parent), "--device", "qemu"]) == 0
    assert main(["tune", "w2g128z:64x256", "--device", "qemu"]) == 1
    assert "is an emulator" in capsys.readouterr().err


def test_the_android_example_builds_and_runs_on_arm_linux(example, tmp_path):
    cross = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc"
    run("cmake", "-S", EXAMPLES / "android", "-B", tmp_path, f"-Dtmac_DIR={example.parent}", *cross)
    run("cmake", "--build", tmp_path)
    assert "kernels" in run("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", tmp_path / "layer")


def test_apple_silicon_is_recognised():
    text = "hw.optional.arm.FEAT_DotProd: 1\nhw.optional.arm.FEAT_I8MM: 0\n"
    processor = Processor("model name: Apple M1 Pro\n")
    assert (processor.name, best_target(from_sysctl(text), processor).name) == ("apple-m1-pro", "apple-m1")


def cpuinfo(features, *cores):
    return "".join(
        f"processor\t: {number}\nFeatures\t: fp {features}\n"
        f"CPU implementer\t: 0x{core[:2]}\nCPU variant\t: 0x{core[6:] or 1}\nCPU part\t: 0x{core[2:5]}\n\n"
        for number, core in enumerate(cores)
    )


@pytest.mark.parametrize(
    ("features", "cores", "target"),
    [
        ("asimd asimddp i8mm", ["41d80", "41d81", "41d82"], "snapdragon-8-gen-3"),
        ("asimd asimddp i8mm", ["41d46", "41d4e"], "snapdragon-8-gen-2"),
        ("asimd asimddp i8mm", ["51001v3", "51001v4"], "snapdragon-8-elite"),
        ("asimd asimddp i8mm", ["51001v1", "51001v2"], "snapdragon-x-elite"),
        ("asimd asimddp i8mm", ["51001v1"], "snapdragon-x-elite"),
        ("asimd asimddp", ["41d46", "41d47"], "neon-dotprod"),
        ("asimd asimddp", ["61022", "61023"], "apple-m1"),
        ("asimd", ["41d08"], "neon"),
    ],
)
def test_a_cpu_is_recognised(features, cores, target):
    processor = Processor(cpuinfo(features, *cores, cores[0]))
    assert (processor.name, processor.cores) == ("-".join(["arm", *cores]), list(range(len(cores) + 1)))
    assert best_target(processor.features, processor).name == target


@pytest.mark.parametrize("name", ["w1g128", "w2g128z", "Q2_K", "Q4_0", "Q4_K"])
def test_no_decoding_kernel_spills(name):
    require(estimating.PROGRAM)
    one = problem(f"{name}:64x256")
    rivals = registry.lineup(TARGETS["snapdragon-8-gen-3"], one.workload.format)
    schedule = rivals.favourite(1)
    assert Kernel(rivals.target, schedule, rivals.layout, schedule.heuristic(one)).estimate().spills == 0


def prompts_inner_loop(name):
    require(estimating.PROGRAM)
    prompt = problem(f"{name}:64x256", 256)
    rivals = registry.lineup(TARGETS["snapdragon-8-gen-3"], prompt.workload.format)
    schedule = rivals.favourite(256)
    return "\n".join(
        trace(Kernel(rivals.target, schedule, rivals.layout, schedule.heuristic(prompt)).module("t")).busiest
    )


@pytest.mark.parametrize("name", ["Q2_K", "Q4_0", "Q4_K", "Q8_0", "IQ2_XXS"])
def test_no_prompt_spills_among_its_products(name):
    loop = prompts_inner_loop(name)
    assert "smmla" in loop
    assert not re.search(r"\bst\w+\s+q.*\[(sp|x29)", loop)


def test_a_short_groups_sums_are_scaled_without_being_parted():
    """Only the activations are zipped: two tokens' 32 inputs."""
    assert len(re.findall(r"\bzip[12]\b", prompts_inner_loop("Q4_0"))) == 4


def test_a_spans_squares_are_cleared_once_for_all_its_groups():
    assert len(re.findall(r"\bmovi\b", prompts_inner_loop("Q6_K"))) == 8


@pytest.mark.parametrize(
    ("name", "batch", "mnemonic", "products"),
    [("Q4_0", 1, "usdot", 16), ("IQ2_XS", 1, "sdot", 16), ("Q2_K", 32, "smmla", 32), ("Q4_K", 64, "smmla", 32)],
)
def test_an_estimate_counts_every_product_of_a_record_once(name, batch, mnemonic, products):
    require(estimating.PROGRAM)
    given = problem(f"{name}:64x256", batch)
    rivals = registry.lineup(TARGETS["snapdragon-8-gen-3"], given.workload.format)
    schedule, layout = rivals.favourite(batch), rivals.layout
    knobs = schedule.heuristic(given)
    names = [line.split()[0] for line in trace(Kernel(rivals.target, schedule, layout, knobs).module("t")).record]
    assert products * names.count(mnemonic) == layout.rows * layout.inputs * batch * knobs["streams"]


@pytest.mark.parametrize(
    ("stage", "sign"),
    [
        ("te", "found"),
        ("tir", "unroll"),
        ("llvm", "neon.tbl2"),
        ("asm", "\ttbl\t"),
        ("layout", "narrow-planes"),
        ("cycles", "estimated for cortex-x4"),
    ],
)
def test_show(capsys, stage, sign):
    if stage == "cycles":
        require(estimating.PROGRAM)
    assert main(["show", "w2g128z:64x256", "--target", "snapdragon-8-gen-3", "--stage", stage]) == 0
    assert sign in capsys.readouterr().out
