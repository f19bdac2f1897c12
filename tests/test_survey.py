"""What a survey publishes, a contributed folder, and the parts of a comparison that need no llama.cpp."""

# ruff: noqa: F811
import contextlib
import copy
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from device_fixtures import command, phone  # noqa: F401
from elftools.elf.elffile import ELFFile
from stored.making import WORKLOAD
from test_systems import ANDROID_CALLS
from tools import example, require, run

from tmac_codegen import TmacError
from tmac_codegen.bench.ggml import Ggml
from tmac_codegen.cli import main
from tmac_codegen.devices import energy, programs
from tmac_codegen.devices.links import Pipe
from tmac_codegen.devices.runner import Runner
from tmac_codegen.llama_cpp.baseline import Baseline
from tmac_codegen.llama_cpp.comparing import _shares
from tmac_codegen.llama_cpp.places import Here, OnDevice
from tmac_codegen.llama_cpp.programs import Run
from tmac_codegen.report.results import Results
from tmac_codegen.report.survey_page import markdown
from tmac_codegen.targets import TARGETS

ROOT = Path(__file__).parents[1]
(STORED,) = ROOT.glob("tests/stored/survey-1/*")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / STORED.name)


def test_the_manual_has_the_tables_of_every_contributed_folder(folder):
    script, manual = example("contributed_tables"), (ROOT / "docs/benchmark.md").read_text("utf-8")
    assert script.with_tables(manual, ROOT / "tuned_configs") == manual, "run examples/contributed_tables.py"
    ratio = json.loads((folder / "survey.json").read_bytes())["layers"][0]["peers"]["llama.cpp"]["ratio"]
    section = script.SECTION.search(script.with_tables(manual, folder.parent))[0]
    assert f"### `{folder.name}`" in section
    assert f"| {ratio:.2f} |" in section


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_folder_that_windows_saved_again_says_the_same(folder, encoding):
    (folder / "survey.json").write_text((STORED / "survey.json").read_text(), encoding, newline="\r\n")
    assert markdown(Results.read(folder)) == markdown(Results.read(STORED))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda it: it.update(format_version=2), "needs a later"),
        (lambda it: it.update(serial="R58M12"), "unknown field 'serial'"),
        (lambda it: it.update(cpu="another"), "its folder must have that name"),
        (lambda it: it.update(target="z80"), "not a target"),
        (lambda it: it.update(layers=[]), "no layers"),
        (lambda it: it.update(checks=0), "checks can't be 0"),
        (lambda it: it.pop("model"), "lacks model"),
        (lambda it: it.clear(), "is not the JSON"),
        (lambda it: it["model"].update(model_type="/home/me/a.gguf"), "model_type can't be"),
        (lambda it: it["model"].update(model_type="<script>"), "model_type can't be"),
        (lambda it: it["model"].update(notes=["tmac: see C:\\Users\\me"]), r"notes\[0] can't be"),
        (lambda it: it["model"].update(notes=["tmac: see /Users/Me"]), r"notes\[0] can't be"),
        (lambda it: it["layers"][0]["ours"].update(seconds=float("nan")), "seconds can't be nan"),
        (lambda it: it["layers"][0]["ours"].update(seconds=-1), "seconds can't be -1"),
        (lambda it: it["layers"][0].update(workload="Q9:1"), "Q9"),
    ],
)
def test_an_unsound_folder_is_refused(folder, change, cause):
    change(figures := json.loads((folder / "survey.json").read_bytes()))
    (folder / "survey.json").write_text(json.dumps(figures))
    with pytest.raises(TmacError, match=cause):
        Results.read(folder)


def test_private_text_is_neither_written_nor_accepted(folder, tmp_path):
    sound = Results.read(folder)
    figures, winners = copy.deepcopy(sound.figures), [replace(each, detail="/home/me") for each in sound.winners]
    figures["model"] |= {"llama_cpp": "/home/me", "model": "me.gguf"}
    figures["model"]["notes"] += ["tmac: /home/me is full", "A perplexity is missing: me"]
    assert Results.read(Results.of(figures, winners).write(tmp_path / "again")) == sound
    with pytest.raises(TmacError, match="holds free text"):
        Results.read(Results(sound.figures, winners).write(tmp_path / "again"))
    (folder / "survey.jsonl").unlink()
    with pytest.raises(TmacError, match=r"has no survey\.jsonl"):
        Results.read(folder)


@pytest.mark.parametrize(
    ("listed", "target", "lacks"),
    [
        ("CPU : SSE3 = 1 | LLAMAFILE = 1 | ", "avx2", ["AVX2"]),
        ("CUDA : USE_GRAPHS = 1 | CPU : SSE3 = 1 | AVX2 = 1 | OPENMP = 1 | ", "avx2", []),
        (
            "CPU : NEON = 1 | DOTPROD = 1 | SVE_CNT = 16 | BLAS : MATMUL_INT8 = 1 | ",
            "snapdragon-8-gen-3",
            ["MATMUL_INT8"],
        ),
    ],
)
def test_a_baseline_that_lacks_the_cpus_instructions_says_so(listed, target, lacks):
    features = Run("", f"0.00.3 I system_info: n_threads = 1 / 2 | {listed}\nnext = 1", 0, 0).features
    baseline = Baseline.of("llama.cpp b1", features, TARGETS[target])
    assert baseline.lacks == lacks
    assert set(baseline.instruction_sets) <= {"SSE3", "AVX2", "NEON", "DOTPROD"}
    assert ("a native build would be faster" in str(baseline)) == bool(lacks)


@pytest.mark.parametrize("is_remote", [False, True])
def test_energy_is_read_from_rapl_or_else_a_discharging_battery(phone, tmp_path, monkeypatch, is_remote):
    monkeypatch.setattr(energy, "CLASSES", str(tmp_path))
    read = (OnDevice(phone, "android") if is_remote else Here()).lines

    def write(place, **files):
        (tmp_path / place).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (tmp_path / place / name).write_text(f"{value}\n")

    write("power_supply/battery", type="Battery", status="Charging", charge_counter=3_000_000, voltage_now=4_000_000)
    assert energy.find_counter(read) is None
    write("power_supply/battery", status="Discharging")
    before = (counter := energy.find_counter(read)).joules()
    assert counter.since(before) is None
    write("power_supply/battery", charge_counter=2_999_000)
    assert counter.since(before) == pytest.approx(0.001 * 3600 * 4)
    write("power_supply/battery", status="Charging")
    assert counter.since(before) is None

    write("powercap/intel-rapl:0", name="package-0", energy_uj=99_000_000, max_energy_range_uj=100_000_000)
    write("powercap/intel-rapl:0:0", name="core", energy_uj=0, max_energy_range_uj=100_000_000)
    before = (counter := energy.find_counter(read)).joules()
    write("powercap/intel-rapl:0", energy_uj=2_000_000)
    write("powercap/intel-rapl:0:0", energy_uj=1_000_000)
    assert counter.since(before) == pytest.approx(3)


def test_a_device_times_layers_with_no_llama_cpp(phone, monkeypatch, capsys):
    monkeypatch.setattr("tmac_codegen.devices.ring._MOST_COPIES", 2)
    assert main(["bench", WORKLOAD, "--device", phone, "--batch=9", "--rounds=2", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert 0 < result["ours"]["nmse"] < 1.2e-4
    assert min(result["read_limit"], result["peak"]) > 0
    assert main(["bench", WORKLOAD, "--device", phone, "--against", "onnxruntime"]) == 1
    assert "only on this computer" in capsys.readouterr().err


def test_the_guest_runner_calls_only_what_android_7_has():
    symbols = ELFFile(io.BytesIO(programs.guest_runner("aarch64", "android"))).get_section_by_name(".dynsym")
    called = {symbol.name for symbol in symbols.iter_symbols() if symbol.name and symbol["st_shndx"] == "SHN_UNDEF"}
    own = "__sched_cpucount _exit alarm closedir opendir read readdir sched_setaffinity signal strtol"
    assert "dlsym" in called
    assert called <= {*ANDROID_CALLS.split(), *own.split()}


def test_the_guest_runner_calls_a_programs_functions_on_arm(tmp_path):
    """There, a structure of this size is passed by its address, and on x86-64 on the stack."""
    require("qemu-aarch64")
    source = """
        typedef struct { long size; void *buffer; _Bool no_alloc; } params;
        long ggml_init(params given) { return given.size + given.no_alloc + (long)given.buffer; }
        int main(void) { return 1; }
    """
    run("aarch64-linux-gnu-gcc", "-rdynamic", "-xc", "-", "-o", tmp_path / "host", input=source)
    (tmp_path / "guest.so").write_bytes(programs.guest_runner("aarch64", "linux"))
    emulator = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-E", f"LD_PRELOAD={tmp_path}/guest.so"
    with contextlib.closing(Pipe([*emulator, tmp_path / "host"], "aarch64")) as link:
        ggml = Ggml(runner := Runner(link), TARGETS["neon"], runner.symbol)
        assert runner.call(ggml.adapter("init"), ggml.address("init"), 1000, 1) == 1001
        with pytest.raises(TmacError, match="lacks ggml_free"):
            ggml("free", 0)


def test_a_plug_in_that_chose_stock_is_a_result_and_one_that_is_not_used_an_error():
    left = "tmac: 0.0% of the bytes of the model's matrices run on its kernels. Left to llama.cpp: 100.0% in Q8_0 ({})"
    assert _shares(line := left.format("it was faster for a prompt")) == [line]
    with pytest.raises(TmacError, match="nothing to compare"):
        _shares(left.format("no kernels"))
