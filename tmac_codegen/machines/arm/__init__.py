"""64-bit ARM."""

import functools
import re
import subprocess
from pathlib import Path

from ...runtime import cpu
from ..target import Architecture, Target
from .stand_ins import stand_in

# LLVM's names for Armv9 cores switch SVE on, which Snapdragons lack. So code is for the last big core before them.
_NEON = Target("neon", "64-bit ARM (Armv8.0)", "aarch64", "cortex-a72", "cortex-a72", frozenset({"asimd"}))
_DOTPROD = _NEON.extended(
    "neon-dotprod",
    "Armv8.2 with the dot product",
    "cortex-x1",
    {"asimddp": "dotprod"},
    cpu="cortex-x1",
    fallback="neon",
)
_SNAPDRAGONS = [
    _DOTPROD.extended(f"snapdragon-{name}", f"the dot product and i8mm ({core})", core, {"i8mm": "i8mm"}, parts=parts)
    for name, core, parts in (
        ("8-gen-3", "cortex-x4", ("41d80", "41d81", "41d82")),
        ("8-gen-2", "cortex-x3", ("41d46", "41d47", "41d4d", "41d4e")),
        ("8-elite", "oryon-1", ("51001v3", "51001v4", "51002")),
        ("x-elite", "oryon-1", ("51001v1", "51001v2")),
    )
]
# It has newer instructions too, but using them would need more than the dot product to be detected.
_APPLE_M1 = _DOTPROD.extended("apple-m1", "the dot product (apple-m1)", "apple-m1", {}, parts=("6102",))
_APPLE_M2 = _DOTPROD.extended(
    "apple-m2", "the dot product and i8mm (apple-m2)", "apple-m2", {"i8mm": "i8mm"}, parts=("6103", "6104", "6105")
)

_APPLE_FEATURES = {"FEAT_DotProd": "asimddp", "FEAT_I8MM": "i8mm"}


def from_sysctl(text: str) -> frozenset[str]:
    """Apple silicon's features, from the text of `sysctl hw.optional`."""
    present = re.findall(r"(\w+): 1$", text, re.MULTILINE)
    return frozenset({"asimd", *(name for key, name in _APPLE_FEATURES.items() if key in present)})


@functools.cache
def _usable(listed: frozenset[str]) -> frozenset[str]:
    if cpu.SYSTEM == "macos":
        return from_sysctl(subprocess.check_output(["/usr/sbin/sysctl", "hw.optional"], text=True))
    return listed


def _frame(assembly: str) -> int:
    """LLVM lowers the stack pointer in two steps, through x9 if it then aligns it."""
    steps = re.findall(r"sub\s+(?:sp|x9), (?:sp|x9), #(\d+)(, lsl #12)?", assembly.partition(".LBB")[0])
    return sum(int(count) << (12 if in_pages else 0) for count, in_pages in steps)


ARCHITECTURE = Architecture(
    "aarch64",
    (*_SNAPDRAGONS, _APPLE_M2, _APPLE_M1, _DOTPROD, _NEON),
    Path(__file__).parent,
    qemu_cpu="max,sve=off",
    spill=r"\bq\d+\b.*\b(sp|x29)\b",
    stand_in=stand_in,
    c_flags=("-mno-outline-atomics",),
    windows_name="arm64",
    ggml_names={"asimd": "neon", "asimddp": "dotprod", "i8mm": "matmul_int8"},
    usable=_usable,
    frame=_frame,
)
