"""64-bit ARM."""

import ctypes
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
# The features `sme` and `sme2` stand for those at a streaming length of 512 bits, as the kernels serve no other.
_SNAPDRAGON_8_ELITE_GEN_5 = _SNAPDRAGONS[0].extended(
    "snapdragon-8-elite-gen-5",
    "i8mm and SME (oryon-1)",
    "oryon-1",
    {"sme": "sme"},
    parts=("51002",),
    fallback="snapdragon-8-elite",
)
_APPLE_M4 = _APPLE_M2.extended(
    "apple-m4",
    "i8mm and SME2 (apple-m4)",
    "apple-m4",
    {"sme": "sme", "sme2": "sme2"},
    parts=("6105",),
    fallback="apple-m2",
)

_APPLE_FEATURES = {"FEAT_DotProd": "asimddp", "FEAT_I8MM": "i8mm", "FEAT_SME": "sme", "FEAT_SME2": "sme2"}
_PR_SME_GET_VL, _STREAMING_BYTES = 64, 64


def from_sysctl(text: str) -> frozenset[str]:
    """Apple silicon's features, from the text of `sysctl hw.optional`."""
    values = dict(re.findall(r"(\w+): (\d+)$", text, re.MULTILINE))
    found = frozenset({"asimd", *(name for key, name in _APPLE_FEATURES.items() if values.get(key) == "1")})
    return _at_length(found, int(values.get("sme_max_svl_b", 0)))


def _at_length(features: frozenset[str], streaming_bytes: int) -> frozenset[str]:
    return features if streaming_bytes == _STREAMING_BYTES else features - {"sme", "sme2"}


@functools.cache
def _usable(listed: frozenset[str]) -> frozenset[str]:
    if cpu.SYSTEM == "macos":
        return from_sysctl(subprocess.check_output(["/usr/sbin/sysctl", "hw.optional"], text=True))
    return (
        _at_length(listed, ctypes.CDLL(None).prctl(_PR_SME_GET_VL, 0, 0, 0, 0) & 0xFFFF) if "sme" in listed else listed
    )


def _frame(assembly: str) -> int:
    """LLVM lowers the stack pointer in two steps, through x9 if it then aligns it, and further for SME's registers."""
    start = assembly.partition(".LBB")[0]
    steps = re.findall(r"sub\s+(?:sp|x9), (?:sp|x9), #(\d+)(, lsl #12)?", start)
    vectors = sum(map(int, re.findall(r"addvl\s+(?:sp|x9), (?:sp|x9), #-(\d+)", start)))
    return sum(int(count) << (12 if in_pages else 0) for count, in_pages in steps) + vectors * _STREAMING_BYTES


ARCHITECTURE = Architecture(
    "aarch64",
    (_APPLE_M4, _SNAPDRAGON_8_ELITE_GEN_5, *_SNAPDRAGONS, _APPLE_M2, _APPLE_M1, _DOTPROD, _NEON),
    Path(__file__).parent,
    qemu_cpu="max,sve=off",
    # Release 7.2 has SME too, but its outer product of bytes fills only every other row.
    newer_qemu=(10, f"max,sve-default-vector-length=16,sme_fa64=off,sme-default-vector-length={_STREAMING_BYTES}"),
    spill=r"\bq\d+\b.*\b(sp|x29)\b",
    stand_in=stand_in,
    c_flags=("-mno-outline-atomics",),
    windows_name="arm64",
    ggml_names={"asimd": "neon", "asimddp": "dotprod", "i8mm": "matmul_int8"},
    usable=_usable,
    frame=_frame,
)
