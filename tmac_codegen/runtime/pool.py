"""The process's one thread pool. Every library shares it, so that their workers never compete for cores."""

import ctypes
import numbers
import os

from . import cpu
from .abi import Code
from .errors import TmacError

_handles: list[int] = []
if cpu.SYSTEM != "windows":
    os.register_at_fork(after_in_child=_handles.clear)  # threads don't survive a fork


def default_threads() -> int:
    return cpu.cores().default_threads


def thread_count(threads: int | None) -> int:
    """Those that a call uses, where its caller asked for `threads`."""
    if threads is not None and not (isinstance(threads, numbers.Integral) and threads >= 1):
        raise TmacError(f"threads must be a whole number from 1, not {threads!r}")
    return default_threads() if threads is None else min(int(threads), cpu.usable_cores())


def shared_pool(code: Code) -> int:
    if not _handles:
        handle = ctypes.c_void_p()
        if code.pool_create(cpu.usable_cores(), ctypes.byref(handle)):
            raise TmacError("the thread pool: the system refused a thread or its memory")
        _handles.append(handle.value or 0)  # should two threads race here, the loser's workers only ever sleep
    return _handles[0]
