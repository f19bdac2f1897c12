"""`tmac run` becomes the program, as `env` does. Windows has no way to, so there it waits for the program.

Another process finds the plug-in, so that no failure there can stop the program, not even a crash or a lack of memory.
This one imports only the standard library.
"""

import contextlib
import ctypes
import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_PASS_SIGNALS_ON = "sh", "ash", "bash", "busybox", "dash", "ksh", "mksh", "zsh", "systemd"
# Metal says that it would take any product of this many tokens, even where the program doesn't use it.
OFF_METAL = {"GGML_OP_OFFLOAD_MIN_BATCH": str(2**31 - 1)} if sys.platform == "darwin" else {}
FOR_BUILDER = "TMAC_RUN_BUILDER_"  # comes before the name of each variable that is for the builder of kernels
MODELS, _MOST_MODELS = "TMAC_RUN_MODELS", 8  # one of those, which lists the files that the command names
_ON_THE_CPU = " -dev none ", " --device none ", " --no-op-offload ", " -nopo 1 ", " --no-host "


def launch(command: Sequence[str], bundle: str | None, memory: float | None) -> int:
    """Returns the status that a shell would give: if the program did not start or, on Windows, once it ends."""
    variables = _first_environment()
    answer = _set_up(variables, bundle, memory)
    if "mistake" in answer:
        print(f"tmac: {answer['mistake']}", file=sys.stderr)
        return 1
    if "failure" in answer:
        with contextlib.suppress(OSError):  # standard error may be closed
            os.write(2, os.fsencode(f"tmac: not used: {answer['failure']}\n"))
    else:
        variables = (OFF_METAL if keeps_prompts_on_the_cpu(command, variables) else {}) | variables | answer
        models = (Path(word.removeprefix("--model=")).absolute() for word in command if word.lower().endswith(".gguf"))
        variables[FOR_BUILDER + MODELS] = json.dumps([*map(str, models)][:_MOST_MODELS])
        variables["TMAC_RUN_CONTEXT"] = context_asked_for(command, variables)
    try:
        return _start(command, variables)
    except OSError as error:
        print(f"tmac: {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if error.errno == errno.ENOENT else 126


def keeps_prompts_on_the_cpu(command: Sequence[str], variables: dict[str, str]) -> bool:
    """Whether llama.cpp is told to, for the weights that are in the CPU's memory."""
    line = f" {' '.join(command)} "
    return variables.get("LLAMA_ARG_DEVICE") == "none" or any(option in line for option in _ON_THE_CPU)


def context_asked_for(command: Sequence[str], variables: dict[str, str]) -> str:
    """In tokens, or nothing if the command leaves it to the model. The last word on it wins, as in llama.cpp."""
    line = f" -c {variables.get('LLAMA_ARG_CTX_SIZE', '')} {' '.join(command)} "
    return str(["", *re.findall(r" (?:-c|--ctx[-_]size) ([0-9]{1,9})(?= )", line)][-1])


if sys.platform == "win32":

    def _start(command: Sequence[str], variables: dict[str, str]) -> int:
        """Ctrl-C reaches the program from its console. A job ends it if this process is killed."""
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, signal.SIG_IGN)
        program = subprocess.Popen(
            [shutil.which(command[0]) or command[0], *command[1:]], env=variables, close_fds=False
        )
        system, limits = ctypes.windll.kernel32, (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
        limits[4] = 0x2000 | 0x1000  # it is killed on closing, and its own children are not in it
        job = system.CreateJobObjectW(None, None)
        system.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
        system.AssignProcessToJobObject(job, system.OpenProcess(0x0101, False, program.pid))
        return ctypes.c_int32(program.wait()).value  # Python exits only with a signed status

else:

    def _start(command: Sequence[str], variables: dict[str, str]) -> int:
        ignored = _ignored_by_parent()
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_IGN if ignored >> number - 1 & 1 else signal.SIG_DFL)
        if sys.platform != "linux":
            os.execvpe(command[0], list(command), variables)
        # The C library's call, unlike Python's, gives a script with no #! to the shell.
        words, entries = _c_list(command), _c_list([f"{name}={value}" for name, value in variables.items()])
        ctypes.CDLL(None, use_errno=True).execvpe(words[0], words, entries)
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _first_environment() -> dict[str, str]:
    """As this process was given it. Python has since changed the locale, if that was C's."""
    if sys.platform != "linux":
        return dict(os.environ)
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return dict(entry.split("=", 1) for entry in entries if "=" in entry)


def _set_up(variables: dict[str, str], bundle: str | None, memory: float | None) -> dict[str, str]:
    """The variables to set, or else the user's "mistake" or our "failure"."""
    request = str(os.getpid()), "variables", json.dumps([bundle, memory])
    command = sys.executable, "-Pm", "tmac_codegen.cli.behind_run", *request
    try:
        done = subprocess.run(
            command, env=variables | {"OPENBLAS_NUM_THREADS": "1"}, input="", capture_output=True, errors="replace"
        )
        return dict(json.loads(done.stdout.splitlines()[-1]))
    except OSError as error:
        return {"failure": str(error)}
    except (IndexError, ValueError):
        last_words = done.stderr.strip().rpartition("\n")[2]
        return {"failure": f"setting up failed: {last_words or f'status {done.returncode}'}"}


def _ignored_by_parent() -> int:
    """A mask of signals. Python ignores SIGPIPE and SIGXFSZ as it starts, and forgets whether they already were.

    A shell or systemd passes on its own choice. Most other programs that ignore them restore them for a child.
    """
    parent = Path(f"/proc/{os.getppid()}")
    with contextlib.suppress(OSError, KeyError):
        status = dict(line.split(":", 1) for line in (parent / "status").read_text(errors="replace").splitlines())
        if status["Name"].strip() in _PASS_SIGNALS_ON or (parent / "exe").readlink().name in _PASS_SIGNALS_ON:
            return int(status["SigIgn"], 16)
    return 0


def _c_list(texts: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * (len(texts) + 1))(*map(os.fsencode, texts), None)
