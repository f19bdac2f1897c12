import os
import pty
import shlex
import subprocess
import sys

import pytest
from stored.making import WORKLOAD, logged, shipped, write_gguf  # noqa: F401

from tmac_codegen.cli import main, printing
from tmac_codegen.runtime import cpu

pytestmark = pytest.mark.usefixtures("shipped")
TMAC = [sys.executable, "-m", "tmac_codegen"]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tmac(capsys):
    def run(command):
        assert main(shlex.split(command)[1:]) == 0
        return capsys.readouterr().out

    return run


def test_targets(tmac):
    assert ["avx2", "yes"] in [line.split()[:2] for line in tmac("tmac targets").splitlines()]


def test_tune_prints_an_export_command_that_uses_its_results(tmac):
    tuned = tmac(f"tmac tune {WORKLOAD} w2g128z:64x256 --minutes 0.001 --threads 1 -o 'my öut'")
    assert "after 1 of 2 searches" in tuned
    assert "All " in tmac("tmac check 'my öut'")
    exported = tmac(tuned.splitlines()[-1])
    assert f"batch 1: your results for {cpu.name()}\n" in exported
    assert f"borrowed from {WORKLOAD}" in exported
    assert "Wrote my öut" in exported


def test_export_takes_a_preset(tmac):
    assert "w2g128z:4096x11008, avx2" in tmac("tmac export w2g128z:Llama-2-7B -o out")


def test_a_model_is_tuned_and_exported_and_the_rest_is_listed(tmac, tmp_path):
    write_gguf(tmp_path / "my model.gguf")
    tuned = tmac("tmac tune 'my model.gguf' --minutes 0.001 --threads 1")
    assert {(r.problem.workload.outputs, r.problem.workload.inputs) for r in logged()} == {(200, 256)}
    exported = tmac(f"{tuned.splitlines()[-1]} --weights")
    for output in (tuned, exported):
        assert "Not covered: 64.0%" in output
        assert "64.0%  'output.weight'" in output
    assert "your results" in exported
    assert (tmp_path / "out" / "weights.safetensors").is_file()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("export 4096x4096 -o out", "FORMAT:OUTPUTSxINPUTS"),
        ("export w2g128z:4096 -o out", "FORMAT:OUTPUTSxINPUTS"),
        ("export w2g128z:0x4096 -o out", "from 1 to"),
        ("export w9g128:64x64 -o out", "1 to 8 bits"),
        ("export llama-2-7b -o out", "needs a format"),
        ("export w2g128z:llama-9 -o out", "llama-2-7b"),
        ("export ./missing.gguf -o out", "missing.gguf"),
        ("export file -o out", "file"),
        (f"export {'x' * 300} -o out", "xxx"),
        (f"export {WORKLOAD} -o file", "is a file"),
        (f"export {WORKLOAD} -o file/out", "file/out"),
        (f"export {WORKLOAD} -o out --target z80", "choose from"),
        (f"export {WORKLOAD} -o out --schedule best", "avx2-lookup"),
        (f"export {WORKLOAD} -o out --name my-lib", "C name"),
        (f"export {WORKLOAD} -o out --tuned-for z80", "z80"),
        (f"export {WORKLOAD} -o out --weights", "one model"),
        (f"tune {WORKLOAD} --minutes -1", "minutes"),
        (f"tune {WORKLOAD} --threads 9999", "threads"),
        (f"tune {WORKLOAD} --batch 999999999", "too large"),
        (f"tune {WORKLOAD} --minutes 0.001 -o file", "is a file"),
        ("tune w2g128z:9999999x9999999", "too large"),
        ("check missing", "not a bundle"),
        ("check file", "not a bundle"),
        (f"bench {WORKLOAD} --against blas", "llama.cpp"),
        (f"bench {WORKLOAD} --threads 9999", "cores"),
        (f"bench {WORKLOAD} --bundle missing", "not a bundle"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_mistake_gets_one_line_and_changes_nothing(capsys, tmp_path, command, cause):
    (tmp_path / "file").write_text("mine")
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("tmac: ")
    assert cause in line
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
    assert not logged()


@pytest.mark.parametrize("command", ["", "tunes", "tune", f"export {WORKLOAD}", f"bench {WORKLOAD} --batch 1,,2"])
def test_bad_grammar_gets_the_usage(capsys, command):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert capsys.readouterr().err.startswith("usage: tmac")


def test_a_closed_pipe_is_no_error_message(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        done = subprocess.run([*TMAC, "targets"], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_path_that_is_not_utf_8_is_printed_as_it_is(capfdbinary):
    assert main(["export", WORKLOAD, "-o", os.fsdecode(b"caf\xe9")]) == 0
    assert b"Wrote caf\xe9." in capfdbinary.readouterr().out


def test_results_reach_a_file_while_the_bar_is_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with os.fdopen(screen, "rb", 0) as shown, os.fdopen(terminal, "w") as errors, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", errors)
        with printing.bar() as bar:
            bar.add_task("Working", note="")
            print("a result")
        assert shown.read(1) == b"\x1b"
    assert capsys.readouterr().out == "a result\n"
