"""`tmac run` becomes the program, as `env` does.

Another process finds the plug-in, so that no failure there can stop the program, not even a crash or a lack of memory.
This one imports only the standard library.
"""

import contextlib
import ctypes
import errno
import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

_PASS_SIGNALS_ON = "sh", "ash", "bash", "busybox", "dash", "ksh", "mksh", "zsh", "systemd"


def launch(command: Sequence[str], bundle: str | None, memory: float | None) -> int:
    """Returns only if the program did not start, with the status that a shell would give."""
    variables = _first_environment()
    answer = _set_up(variables, bundle, memory)
    if "mistake" in answer:
        print(f"tmac: {answer['mistake']}", file=sys.stderr)
        return 1
    if "failure" in answer:
        with contextlib.suppress(OSError):  # standard error may be closed
            os.write(2, os.fsencode(f"tmac: not used: {answer['failure']}\n"))
    else:
        variables |= answer
    ignored = _ignored_by_parent()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_IGN if ignored >> number - 1 & 1 else signal.SIG_DFL)
    # The C library's call, unlike Python's, gives a script with no #! to the shell.
    words, entries = _c_list(command), _c_list([f"{name}={value}" for name, value in variables.items()])
    ctypes.CDLL(None, use_errno=True).execvpe(words[0], words, entries)
    error = ctypes.get_errno()
    print(f"tmac: {command[0]}: {os.strerror(error)}", file=sys.stderr)
    return 127 if error == errno.ENOENT else 126


def _first_environment() -> dict[str, str]:
    """As this process was given it. Python has since changed the locale, if that was C's."""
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
