"""What Linux says of this machine's processor."""

import ctypes
import functools
import os
import re
from pathlib import Path

_ASK_FOR_TILES = 158, 0x1023, 18  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)


@functools.cache
def _first_core() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().partition("\n\n")[0].splitlines() if path.exists() else []
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


@functools.cache
def features() -> frozenset[str]:
    """Those that this process may use."""
    flags = frozenset(_first_core().get("flags", "").split())
    if "amx_tile" in flags and ctypes.CDLL(None).syscall(*map(ctypes.c_long, _ASK_FOR_TILES)):
        return flags - {"amx_tile", "amx_int8"}
    return flags


def name() -> str:
    """A name fit for a folder. Virtual machines hide the model's name, so it ends in the family and model numbers."""
    core = _first_core()
    model = re.sub(r"\((r|tm)\)|\bcpu\b|\bprocessor\b|@.*", "", core.get("model name", "unknown").lower())
    return "-".join(re.findall(r"[a-z0-9]+", f"{model} {core.get('cpu family', '')} {core.get('model', '')}"))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def last_cache_bytes() -> int:
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().strip().removesuffix("K")) << 10 for size in sizes), default=0)
