"""`tmac run`, `tmac compare` and `export --ggml`, with no llama.cpp. test_llama_cpp.py has the rest."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from stored.making import write_gguf
from tools import attempt, run

import tmac_codegen as tmac
from tmac_codegen.cli import main
from tmac_codegen.llama_cpp import running
from tmac_codegen.llama_cpp.saved_logits import SavedLogits
from tmac_codegen.planning import records

RUN = sys.executable, "-m", "tmac_codegen", "run"
UNUSED = "tmac: not used: the program loaded no model through ggml's shared libraries."


def test_arguments_streams_and_status_pass_through(tmp_path):
    script = 'cat; printf "[%s]" "$@"; echo own >&2; exit 3'
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = attempt(*RUN, "sh", "-c", script, "sh", "--help", "--", "", "a b", "--bundle", input="in", env=environment)
    assert (done.returncode, done.stdout) == (3, "in[--help][--][][a b][--bundle]")
    assert [line[: len(UNUSED)] for line in done.stderr.splitlines()] == ["own", UNUSED]
    assert not list(tmp_path.iterdir())


def test_it_says_so_even_after_the_program_closed_its_streams():
    assert attempt(*RUN, "--", "cat", os.devnull).stderr.startswith(UNUSED)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_a_signal_reaches_the_program_itself(number, tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [*RUN, "sh", "-c", "echo $$; exec sleep 60"], stdout=subprocess.PIPE, env=environment
    ) as child:
        assert int(child.stdout.readline()) == child.pid
        child.send_signal(number)
        assert child.wait() == -number


def test_a_second_start_imports_no_compiler():
    run(*RUN, "true")
    imported = attempt(sys.executable, "-X", "importtime", *RUN[1:], "true").stderr
    assert "tmac_codegen.llama_cpp.running" in imported
    assert " tvm" not in imported


def test_new_tuning_results_lead_to_new_kernels(monkeypatch):
    before = running.environment()["TMAC_RUN_FOLDER"]
    monkeypatch.setattr(records, "user_logs", lambda: records.shipped_logs()[:1])
    assert running.environment()["TMAC_RUN_FOLDER"] != before


def test_a_program_that_cannot_start(tmp_path):
    for program, status, cause in (("no-such-program", 127, "No such file"), (tmp_path, 126, "Permission denied")):
        done = attempt(*RUN, program)
        assert done.returncode == status
        assert done.stderr.startswith(f"tmac: {program}: {cause}")


def test_the_program_runs_even_where_the_plug_in_cannot(tmp_path):
    (home := tmp_path / "a:b").symlink_to(os.environ["TMAC_HOME"])
    done = attempt(*RUN, "echo", "ran", env=os.environ | {"TMAC_HOME": str(home)})
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert re.fullmatch("tmac: not used: .* has a colon.*\n", done.stderr)


def test_a_static_program(tmp_path):
    run("gcc", "-static", "-xc", "-", "-o", tmp_path / "static", input="int main(void) { return 4; }")
    done = attempt(*RUN, tmp_path / "static")
    assert done.returncode == 4
    assert "is linked statically" in done.stderr


def test_a_ggml_that_the_plug_in_does_not_know(tmp_path):
    source = """
        static int registration;
        void *ggml_backend_cpu_reg(void) { return &registration; }
        const char *ggml_backend_reg_name(void *backend) { return "CPU"; }
        long ggml_backend_reg_get_proc_address(void *backend, const char *name) { return 42; }
    """
    for name in ("base", "cpu"):
        run("gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / f"libggml-{name}.so", input=source)
    program = """
        void *ggml_backend_cpu_reg(void);
        long ggml_backend_reg_get_proc_address(void *, const char *);
        int main(void) { return ggml_backend_reg_get_proc_address(ggml_backend_cpu_reg(), ""); }
    """
    run("gcc", "-xc", "-", "-xnone", tmp_path / "libggml-cpu.so", "-o", tmp_path / "program", input=program)
    done = attempt(*RUN, tmp_path / "program")
    assert (done.returncode, done.stderr) == (42, "tmac: not used: this ggml's shared libraries lack ggml_init\n")
    with pytest.raises(tmac.TmacError, match=r"can't join the ggml in .* lack ggml_init"):
        tmac.export("Q4_0:64x256", tmp_path / "out", ggml=tmp_path / "program")
    assert not list(tmp_path.glob("out/*"))


def test_a_folder_with_no_llama_cpp(tmp_path):
    with pytest.raises(tmac.TmacError, match=r"is no llama\.cpp"):
        tmac.export("Q4_0:64x256", tmp_path / "out", ggml=tmp_path)
    assert not (tmp_path / "out").exists()


def test_the_divergence_of_saved_logits(tmp_path):
    def saved(*positions):
        """As llama-perplexity writes them, for a vocabulary of three."""
        data = b"_logits_" + np.array([2, 3, 1, 7, 9], "<i4").tobytes()
        for probabilities in positions:
            logits = np.maximum(np.log(probabilities) - np.log(max(probabilities)) + 16, 0)
            data += (
                np.array([16 / 65535, 0], "<f4").tobytes() + np.rint([*logits / 16 * 65535, 0]).astype("<u2").tobytes()
            )
        (tmp_path / "logits").write_bytes(data)
        return SavedLogits.read(tmp_path / "logits")

    stock, other = saved([0.5, 0.5, 1e-9], [0.2, 0.3, 0.5]), saved([0.25, 0.75, 1e-12], [0.2, 0.3, 0.5])
    assert stock.divergence_of(other) == pytest.approx(0.5 * np.log(4 / 3) / 2, rel=1e-3)
    with pytest.raises(tmac.TmacError, match="doesn't know"):
        saved()


def test_compare_says_how_to_install_llama_cpp(tmp_path, monkeypatch, capsys):
    write_gguf(tmp_path / "model.gguf")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["compare", str(tmp_path / "model.gguf")]) == 1
    assert "conda install -c conda-forge llama.cpp" in capsys.readouterr().err
