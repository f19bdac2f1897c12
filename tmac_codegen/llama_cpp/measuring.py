"""Runs a command, and then prints a line with its status, its seconds and its peak of memory in bytes.

A child's peak starts from its parent's, so this is a script of its own, which imports little.
"""

import os
import sys
import time


def measure(command: list[str]) -> tuple[int, int]:
    if sys.platform == "win32":
        import ctypes
        import subprocess

        child, counters = subprocess.Popen(command), (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS
        status, handle = child.wait(), ctypes.c_void_p(int(child._handle))  # type: ignore[attr-defined]
        ctypes.windll.kernel32.K32GetProcessMemoryInfo(handle, counters, ctypes.sizeof(counters))
        return status, counters[1]
    else:
        _, status, usage = os.wait4(os.posix_spawn(command[0], command, os.environ), 0)
        return os.waitstatus_to_exitcode(status), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    start = time.perf_counter()
    status, peak = measure(sys.argv[1:])
    print(f"\n{status} {time.perf_counter() - start} {peak}")
