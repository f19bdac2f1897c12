"""The two processes that `tmac run` leads to: one finds the plug-in, and the other builds the kernels that it lacks."""

import ctypes
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

from ..llama_cpp import running
from ..runtime.errors import TmacError

_SET_PARENT_DEATH_SIGNAL = 1  # for prctl
_WIDE = " wide "  # comes before the workloads of a library that may spend memory


def variables(request: str) -> None:
    """Answers llama_cpp/launching.py."""
    try:
        answer = running.variables(*json.loads(request))
    except running.Unavailable as error:
        answer = {"failure": str(error)}
    except TmacError as error:
        answer = {"mistake": str(error)}
    print(json.dumps(answer))


def kernels(path: str, listed: str) -> None:
    """For llama_cpp/c/kernels_on_demand.c."""
    from . import printing

    workloads, is_wide = listed.removeprefix(_WIDE).split(), listed.startswith(_WIDE)
    types = ", ".join(dict.fromkeys(workload.partition(":")[0] for workload in workloads))
    print(f"tmac: building this CPU's kernels for {types}. They are kept for the next run.", file=sys.stderr)
    try:
        with printing.bar() as bar:
            task = bar.add_task("Building kernels", total=None, note="")
            running.write_kernels(
                workloads, is_wide, Path(path), lambda done, of: bar.update(task, completed=done, total=of)
            )
    except (TmacError, OSError, MemoryError) as error:
        print(f"tmac: the kernels could not be built: {error}", file=sys.stderr)


def main(parent: str, job: str, *arguments: str) -> None:
    if _stop_with(int(parent)):
        (kernels if job == "kernels" else variables)(*arguments)


def _stop_with(parent: int) -> bool:
    """Whatever the parent had done with its signals. False if it has ended already."""
    if sys.platform == "win32":  # where the parent sees to it
        return True
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that drafts are removed
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGTERM))
    else:
        threading.Thread(target=_watch, args=[parent], daemon=True).start()
    return os.getppid() == parent


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        raise SystemExit(130) from None
