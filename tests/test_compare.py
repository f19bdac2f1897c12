"""`compare`, `bench` and `survey` with a real llama.cpp, which LLAMA_CPP names: here, and behind adb and ssh."""

# ruff: noqa: F811
import getpass
import itertools
import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from device_fixtures import adb, command, plug_in, ssh  # noqa: F401
from stored.making import shipped  # noqa: F401
from tools import example, path_from, run

from tmac_codegen.cli import main
from tmac_codegen.devices import energy
from tmac_codegen.devices.shells import Shell
from tmac_codegen.llama_cpp import comparing, programs
from tmac_codegen.report.results import Results
from tmac_codegen.targets import TARGETS

AVX2 = TARGETS["avx2"].features
pytestmark = [pytest.mark.oracle, pytest.mark.usefixtures("shipped")]
BRIEF = "--rounds=1", "--prompt=8", "--tokens=2", "--threads=1", "--context=0"


@pytest.fixture(scope="module")
def prefix():
    return path_from("LLAMA_CPP").absolute()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    making, path = example("random_gguf"), tmp_path_factory.mktemp("private") / "alices-model.gguf"
    making.write_converted(path, making.Shape(1, 256, 256, 4, 4, tokens=303), "w4g32")
    return path


@pytest.fixture(scope="module")
def printed(prefix, model):
    """What stock's llama-perplexity itself says.

    A thread prints its log, and is not waited for. So the program is held at its exit until the last line is out.
    """
    (text := model.with_name("text")).write_bytes(comparing.Trial(1, 1, 1, 1).sample())
    holder, source = model.with_name("holder.so"), "__attribute__((destructor)) void hold(void) { sleep(60); }"
    run("gcc", "-shared", "-fPIC", "-include", "unistd.h", "-xc", "-", "-o", holder, input=source)
    options = "-m", model, "-f", text, *shlex.split("-t 1 -c 256 -b 256 --chunks 2 --device none")
    command = "env", f"LD_PRELOAD={holder}", prefix / "bin/llama-perplexity", *options
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as program:
        said = "".join(itertools.takewhile(lambda line: "Final estimate" not in line, program.stdout))
        program.kill()
    return said


@pytest.fixture
def android(adb, prefix, tmp_path, monkeypatch):
    """glibc stands in for Android's libc."""
    (system := tmp_path / "system").mkdir()
    source = "#include <errno.h>\nint *__errno(void) { return &errno; } int __android_log_write() { return 0; }"
    run("gcc", "-shared", "-fPIC", "-xc", "-", "-o", system / "liblog.so", input=source)
    for name in ("libc.so", "libdl.so"):
        (system / name).symlink_to(run("gcc", "-print-file-name=libc.so.6").strip())
    for path in (*prefix.glob("lib/libmkl_*"), *prefix.glob("lib/lib*omp*.so")):  # which conda-forge's may need
        (system / path.name).symlink_to(path)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(system))
    return adb


@pytest.fixture
def tmac(capsys):
    def succeed(*words):
        status, said = main(list(map(str, words))), capsys.readouterr()
        assert status == 0, said.err
        return said.out

    return succeed


@pytest.fixture(autouse=True)
def short_rings(monkeypatch):
    monkeypatch.setattr("tmac_codegen.devices.ring._MOST_COPIES", 3)


def require_to_match(result, printed):
    assert not [note for note in result["notes"] if not note.startswith("tmac: ")]
    stock, ours = result["columns"]["stock"], result["columns"]["tmac"]
    assert stock["perplexity"] == pytest.approx(float(re.findall(r"\[2]([\d.]+)", printed)[0]), rel=1e-3)
    assert ours["perplexity"] == pytest.approx(stock["perplexity"], rel=0.01)
    assert 0 < ours["kl_divergence"] < 1e-3
    assert min(stock["peak_bytes"], ours["peak_bytes"]) > 5e6
    assert "of the bytes of the model's matrices run on its" in result["notes"][0]
    sets = result["baseline"]["instruction_sets"]
    assert sets and all(f"{name} = 1" in printed for name in sets)
    assert ("AVX2" in result["baseline"]["lacks"]) == ("AVX2 = 1" not in printed and "SSE3" in sets)


def test_a_phone_is_sent_the_model_and_llama_cpp_once(android, prefix, model, printed, tmac, tmp_path):
    words = "compare", model, "--device", android, "--llama-cpp", prefix, *BRIEF
    result = json.loads(tmac(*words, "--json"))
    require_to_match(result, printed)
    assert Path(result["llama_cpp"]).parent == tmp_path / "tmac"

    def there():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("tmac/*/*") if path.is_file()}

    before, table = there(), tmac(*words)
    assert there() == before
    assert {"model.gguf", "llama-bench", "libggml-tmac.so"} <= {path.name for path in before}
    assert re.search(r"^Perplexity +[\d.]+ +[\d.]+ +[\d.]+x$", table, re.MULTILINE)
    assert ("a native build would be faster" in table) == bool(result["baseline"]["lacks"])


def test_a_connection_that_drops_in_a_run(ssh, prefix, model, monkeypatch, capsys):
    real = Shell.run

    def dropping(shell, script, *more):
        """It ends this session's process of the test's own server."""
        return real(shell, "kill -9 $PPID" if "--kl-divergence-base" in script else script, *more)

    monkeypatch.setattr(Shell, "run", dropping)
    assert main(["compare", str(model), "--device", ssh, "--llama-cpp", f"device:{prefix}", *BRIEF]) == 1
    assert re.fullmatch(
        r"tmac: the connection to \S+ was lost .*: run the same command to go on\n", capsys.readouterr().err
    )


def test_a_schedule_runs_in_a_model_from_the_hub_and_joules_are_counted(
    prefix, model, printed, tmac, tmp_path, monkeypatch
):
    """The hub is its cache, and the counter rises by 10 joules in each second of a run."""
    (snapshot := tmp_path / "hub/models--owner--repo/snapshots" / ("a" * 40)).mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    (snapshot / "tiny-Q4_0.gguf").symlink_to(model)
    (snapshot / "tiny-Q8_0.gguf").touch()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    runs, real = [], programs.Programs.bench

    def bench(way, *arguments):
        if way.variables:
            bundle = Path(way.variables["LD_PRELOAD"].split(":")[0]).parent
            entries = json.loads((bundle / "kernels.json").read_text())["entries"]
            assert {kernel["schedule"] for entry in entries for kernel in entry["kernels"]} == {"avx2-lookup"}
        runs.append(real(way, *arguments))
        return runs[-1]

    def joules():
        return {"package": 10 * sum(each.seconds for each in runs)}

    monkeypatch.setattr(programs.Programs, "bench", bench)
    monkeypatch.setattr(energy, "find_counter", lambda read: energy.Counter("a stand-in's", 0.1, joules, {}))
    monkeypatch.setattr(comparing, "_LOADS_IN_A_RUN", 1)
    monkeypatch.setattr("tmac_codegen.targets.features_here", lambda: AVX2)
    monkeypatch.setattr("tmac_codegen.devices.local.features_here", lambda: AVX2)
    options = "--llama-cpp", prefix, "--schedule", "avx2-lookup", "--json"
    result = json.loads(tmac("compare", "owner/repo:Q4_0", *options, *BRIEF))
    require_to_match(result, printed)
    for column, measured in zip(result["columns"].values(), runs[-2:], strict=True):
        assert column["joules_per_token"] == pytest.approx(10 / measured.speeds["decoding"])


@pytest.mark.parametrize("kind", ["local", "android", "ssh"])
def test_layers_and_attention_are_timed_beside_an_installed_ggml(request, kind, prefix, printed, tmac):
    where = ["--llama-cpp", prefix]
    if kind != "local":
        where = ["--device", request.getfixturevalue(kind), "--llama-cpp", f"device:{prefix}"]
    workloads = "Q4_0:256x256", "attention:4/2:64:F16"
    options = "--against=llama.cpp", "--batch=9", "--context=256", "--rounds=1", "--json"
    found = json.loads(tmac("bench", *workloads, *where, *options))
    assert found["peers"]["llama.cpp"].startswith("ggml ")
    assert all(f"{name} = 1" in printed for name in found["baseline"]["instruction_sets"])
    for result in found["results"]:
        ours, theirs = result["ours"], result["peers"]["llama.cpp"]
        assert 0 < ours["nmse"] < 1.2e-4
        assert 0 < theirs["nmse"] < 1e-3
        assert theirs["ratio"] == pytest.approx(theirs["seconds"] / ours["seconds"])
        assert min(result["read_limit"], result["peak"]) > 0
    assert len(found["results"]) == 2


def test_a_survey_leaves_a_page_and_a_folder_that_name_nobody(ssh, prefix, model, printed, tmac, tmp_path):
    options = "--device", ssh, "--llama-cpp", f"device:{prefix}", "--minutes=0.001", "--layers=Q4_0:256x256"
    said = tmac("survey", model, "-o", tmp_path / "out", *options, *BRIEF)
    (folder,) = (path.parent for path in tmp_path.glob("out/*/survey.json"))
    assert f"copy {folder} into" in said
    results, page = Results.read(folder), (tmp_path / "out/report.html").read_text()
    require_to_match(results.figures["model"], printed)
    assert results.winners
    assert [layer["batch"] for layer in results.figures["layers"]] == [1, 256]
    assert (tmp_path / "out/bundle/libggml-tmac.so").is_file()
    assert all(text in page for text in ("Perplexity", "× llama.cpp", "The baseline is llama.cpp", "<svg"))
    assert not re.search(r"src=|href=|url\(", page)
    for text in (page, *(path.read_text() for path in folder.iterdir())):
        for private in ("alice", tmp_path.parent, prefix, "127.0.0.1"):
            assert str(private) not in text
        assert not re.search(rf"(?<![:\w]){getpass.getuser()}\b", text)  # CSS has a :root
    assert f"### `{folder.name}`" in example("contributed_tables").tables([folder])
