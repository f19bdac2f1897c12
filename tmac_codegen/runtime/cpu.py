"""What the operating system says of a processor."""

import functools
import os
import platform
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

from . import cores as account
from . import windows
from .cores import Cores

SYSTEMS = {"linux": "linux-gnu", "android": "linux-android", "macos": "apple-macos11", "windows": "pc-windows-msvc"}
SYSTEMS |= {"ios": "apple-ios15", "ios-simulator": "apple-ios15-simulator"}
SYSTEM = {"darwin": "macos", "win32": "windows", "android": "android"}.get(sys.platform, "linux")
# This process's. Windows names the machine's, which differs for an x64 Python on ARM.
_MACHINE = sysconfig.get_platform().removeprefix("win-") if SYSTEM == "windows" else platform.machine()
ARCH = {"arm64": "aarch64", "amd64": "x86_64"}.get(_MACHINE, _MACHINE)

_PARTS_WITH_VARIANTS = {"51001"}  # Qualcomm gave two generations of Oryon one part number


class Processor:
    """From the text of /proc/cpuinfo."""

    def __init__(self, text: str) -> None:
        def all_of(key: str) -> list[str]:
            return re.findall(rf"^{key}\s*:[ \t]*(.*)", text, re.MULTILINE)

        self.cores = [int(number) for number in all_of("processor")]
        self.features = frozenset("".join((all_of("flags") or all_of("Features"))[:1]).split())
        makers_and_parts = zip(all_of("CPU implementer"), all_of("CPU part"), strict=False)
        parts = [f"{int(maker, 16):02x}{int(part, 16):03x}" for maker, part in makers_and_parts]
        for core, variant in enumerate(all_of("CPU variant")[: len(parts)]):
            if parts[core] in _PARTS_WITH_VARIANTS:
                parts[core] += f"v{int(variant, 16):x}"
        self.parts = sorted(set(parts))
        # A name fit for a folder. Virtual machines hide an x86 model's name, so its numbers follow.
        model = " ".join(value for key in ("model name", "cpu family", "model") for value in all_of(key)[:1])
        model = model or " ".join(sorted(set(all_of("uarch") or all_of("marchid"))))
        words = re.findall(r"[a-z0-9]+", re.sub(r"\((r|tm)\)|\bcpu\b|\bprocessor\b|@ *\S+", "", model.lower()))
        self.name = "-".join(["arm", *self.parts] if self.parts else words) or "unknown"


@functools.cache
def processor() -> Processor:
    if SYSTEM == "macos":
        brand = subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)
        return Processor(f"model name: {brand}")
    if sys.platform == "win32":
        return Processor(windows.read_cpuinfo())
    return Processor(_read("/proc/cpuinfo"))


def features() -> frozenset[str]:
    """Those that Linux lists."""
    return processor().features


def name() -> str:
    return processor().name


def cores() -> Cores:
    """Those that the calling thread may use."""
    return _cores(frozenset(os.sched_getaffinity(0) if SYSTEM in ("linux", "android") else range(os.cpu_count() or 1)))


@functools.cache
def _cores(allowed: frozenset[int]) -> Cores:
    if SYSTEM in ("linux", "android"):
        return account.linux_cores(_read, allowed)
    if sys.platform == "win32":
        return windows.cores(windows.read_topology())
    fast = len(allowed)
    if SYSTEM == "macos":
        fast = account.macos_fast_cores(subprocess.getoutput("/usr/sbin/sysctl hw"))
    return Cores(tuple(sorted(allowed)), fast)


def usable_cores() -> int:
    return cores().usable


def last_cache_bytes() -> int:
    if sys.platform == "win32":
        return windows.last_cache_bytes(windows.read_topology())
    return account.last_cache_bytes(_read, cores().order)


def _read(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
