"""`tmac run`, `tmac compare` and `export --ggml`, with no llama.cpp. test_llama_cpp.py has the rest."""

import os
import re
import shlex
import signal
import subprocess
import sys

import numpy as np
import pytest
from stored.making import write_gguf
from tools import attempt, require, run

import tmac_codegen as tmac
from tmac_codegen.cli import main
from tmac_codegen.llama_cpp import running
from tmac_codegen.llama_cpp.saved_logits import SavedLogits
from tmac_codegen.planning import records

RUN = sys.executable, "-m", "tmac_codegen", "run"


def test_arguments_streams_and_status_pass_through():
    script = 'cat; printf "[%s]" "$@"; echo own >&2; exit 3'
    done = attempt(*RUN, "--", "sh", "-c", script, "sh", "--help", "--", "", "a b", "--bundle", input="in")
    assert (done.returncode, done.stdout, done.stderr) == (3, "in[--help][--][][a b][--bundle]", "own\n")


@pytest.mark.parametrize(
    "script",
    [
        "$WAY bash -c 'exec 200>out; echo data >&200; cat out'",
        "$WAY ls /proc/self/fd",
        "$WAY ls /proc/self/fd <&- 2>&-",
        "unset LANG LC_ALL LC_CTYPE; printf 'é' | $WAY wc -m",
        "unset LANG LC_ALL LC_CTYPE; $WAY env | grep -v '^TMAC_RUN_\\|^LD_PRELOAD=\\|^ASAN_OPTIONS=\\|^_='",
        "$WAY grep '^Sig[IB]' /proc/self/status",
        "trap '' PIPE; $WAY grep '^Sig[IB]' /proc/self/status",
        "trap '' XFSZ INT CHLD; $WAY grep '^Sig[IB]' /proc/self/status",
        "echo 'echo no first line' > bare; chmod +x bare; $WAY ./bare; PATH=.:$PATH $WAY bare",
        "echo 'int main(){}' | gcc -xc - -fsanitize=address; ASAN_OPTIONS=detect_leaks=0 $WAY sh -c ./a.out",
        "echo 'int main(){}' | gcc -xc - -static; $WAY ./a.out",
    ],
)
def test_a_program_behaves_as_under_env(script, tmp_path):
    if "gcc" in script:
        require("gcc")
    (temporary := tmp_path / "temporary").mkdir()
    stock, ours = (
        attempt("bash", "-ec", f"{script.replace('$WAY', way)}; echo done", cwd=tmp_path, env=variables)
        for variables in [os.environ | {"TMPDIR": str(temporary)}]
        for way in ("env", shlex.join(RUN))
    )
    assert stock.stdout.endswith("done\n")
    assert (ours.stdout, ours.stderr) == (stock.stdout, stock.stderr)
    assert not list(temporary.iterdir())


def test_the_plug_in_runs_nothing_and_displaces_nothing_until_it_meets_a_ggml():
    plugin = running.environment()["LD_PRELOAD"].split(":")[0]
    names = run("nm", "--dynamic", "--defined-only", "--just-symbols", plugin).split()
    assert names == ["ggml_backend_init", "ggml_backend_reg_get_proc_address"]
    assert not re.search("INIT|FINI", run("readelf", "--dynamic", plugin))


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
    assert " numpy" not in attempt(sys.executable, "-X", "importtime", *RUN[1:], "true").stderr
    code = "import sys, tmac_codegen.cli.behind_run as it; it.variables('[null, null]'); print('tvm' in sys.modules)"
    assert re.fullmatch(r'{.*"LD_PRELOAD".*}\nFalse\n', run(sys.executable, "-c", code))


def test_new_tuning_results_lead_to_new_kernels(monkeypatch):
    before = running.environment()["TMAC_RUN_FOLDER"]
    monkeypatch.setattr(records, "user_logs", lambda: records.shipped_logs()[:1])
    assert running.environment()["TMAC_RUN_FOLDER"] != before


def test_a_program_that_cannot_start(tmp_path):
    for program, status, cause in (("no-such-program", 127, "No such file"), (tmp_path, 126, "Permission denied")):
        done = attempt(*RUN, program)
        assert done.returncode == status
        assert done.stderr.startswith(f"tmac: {program}: {cause}")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("ulimit -v 60000", "setting up failed"),
        ("touch file; export TMAC_HOME=file/home", "Not a directory"),
        ("ln -s $TMAC_HOME a:b; export TMAC_HOME=a:b XDG_CACHE_HOME=$PWD/c:d XDG_RUNTIME_DIR=", "a space or a colon"),
    ],
)
def test_the_program_runs_even_where_the_plug_in_cannot(setting, cause, tmp_path):
    done = attempt("bash", "-c", f"{setting}; {shlex.join(RUN)} sh -c 'echo ran $LD_PRELOAD'", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert re.fullmatch(f"tmac: not used: .*{cause}.*\n", done.stderr)


def test_a_mistake_in_the_options_runs_nothing(tmp_path):
    for option, cause in (("--memory=0.5", "at least 1"), (f"--bundle={tmp_path}", str(tmp_path))):
        done = attempt(*RUN, option, "echo", "ran")
        assert (done.returncode, done.stdout) == (1, "")
        assert re.fullmatch(f"tmac: .*{cause}.*\n", done.stderr)


@pytest.mark.parametrize("name", ["a b", "a:b"])
def test_any_home_can_be_preloaded_from(name, tmp_path):
    (tmp_path / name).symlink_to(os.environ["TMAC_HOME"])
    variables = os.environ | {"TMAC_HOME": str(tmp_path / name), "XDG_CACHE_HOME": str(tmp_path)}
    assert "libggml-tmac.so" in run(*RUN, "env", "LD_LIBRARY_PATH=/nowhere", "cat", "/proc/self/maps", env=variables)


def test_export_suggests_only_what_its_kernels_would_serve(tmp_path, capsys):
    assert main(["export", "w4g128z:64x256", "-o", str(tmp_path), "--ggml"]) == 0
    printed = capsys.readouterr().out
    assert "will serve no model" in printed and "tmac run" not in printed
    assert main(["export", "w4g128z:64x256", "Q4_0:64x256", "-o", str(tmp_path), "--ggml"]) == 0
    assert re.search(r"GGUF model's Q4_0 matrices.*\n  tmac run --bundle", capsys.readouterr().out)


def test_a_ggml_that_the_plug_in_does_not_know(tmp_path):
    source = """
        static int registration;
        void *ggml_backend_cpu_reg(void) { return &registration; }
        void *ggml_backend_reg_by_name(const char *name) { return &registration; }
        void ggml_backend_load_all_from_path(const char *folder) {}
        const char *ggml_backend_reg_name(void *backend) { return "CPU"; }
        long ggml_backend_reg_get_proc_address(void *backend, const char *name) { return 42; }
    """
    run("gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libggml.so", input=source)
    program = """
        void *ggml_backend_cpu_reg(void);
        long ggml_backend_reg_get_proc_address(void *, const char *);
        int main(void) { return ggml_backend_reg_get_proc_address(ggml_backend_cpu_reg(), ""); }
    """
    run("gcc", "-xc", "-", "-xnone", tmp_path / "libggml.so", "-o", tmp_path / "program", input=program)
    done = attempt(*RUN, tmp_path / "program")
    assert (done.returncode, done.stderr) == (42, "tmac: not used: this ggml's shared libraries lack ggml_init\n")
    with pytest.raises(tmac.TmacError, match=r"can't join the ggml in .* lack ggml_init"):
        tmac.export("Q4_0:64x256", tmp_path / "out", ggml=tmp_path / "program")
    assert not list(tmp_path.glob("out/*"))


def test_a_folder_with_no_llama_cpp(tmp_path):
    with pytest.raises(tmac.TmacError, match=r"is no llama\.cpp"):
        tmac.export("Q4_0:64x256", tmp_path / "out", ggml=tmp_path)
    assert not (tmp_path / "out").exists()


def test_the_divergence_of_saved_logits():
    def saved(*positions):
        """As llama-perplexity writes them, for a vocabulary of three."""
        data = b"_logits_" + np.array([6, 3, 1, 0, 0, 0, 0, 1, 2], "<i4").tobytes()
        for probabilities in positions:
            logits = np.maximum(np.log(probabilities) - np.log(max(probabilities)) + 16, 0)
            data += (
                np.array([16 / 65535, np.log(max(probabilities)) - 16], "<f4").tobytes()
                + np.rint([*logits / 16 * 65535, 0]).astype("<u2").tobytes()
            )
        return SavedLogits.parse(data)

    stock, other = saved([0.5, 0.5, 1e-9], [0.2, 0.3, 0.5]), saved([0.25, 0.75, 1e-12], [0.2, 0.3, 0.5])
    assert stock.divergence_of(other) == pytest.approx(0.5 * np.log(4 / 3) / 2, rel=1e-3)
    assert (stock.perplexity, other.perplexity) == pytest.approx([2, (0.75 * 0.5) ** -0.5], rel=1e-3)
    with pytest.raises(tmac.TmacError, match="only some"):
        saved([0.2, 0.3, 0.5])
    with pytest.raises(tmac.TmacError, match="doesn't know"):
        saved()


def test_compare_says_how_to_install_llama_cpp(tmp_path, monkeypatch, capsys):
    write_gguf(tmp_path / "model.gguf")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["compare", str(tmp_path / "model.gguf")]) == 1
    assert "conda install -c conda-forge llama.cpp" in capsys.readouterr().err
