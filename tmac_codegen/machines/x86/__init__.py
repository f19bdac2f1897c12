"""x86-64."""

import ctypes
import functools
import re
from pathlib import Path

from ...runtime import cpu
from ..target import Architecture, Target

_V3 = frozenset({"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm"})
_AVX2 = Target("avx2", "x86-64 with AVX2, FMA and F16C (Haswell, Zen)", "x86_64", "x86-64-v3", "znver3", _V3)
_AVX_VNNI = _AVX2.extended("avx-vnni", "AVX2 and AVX-VNNI (Alder Lake)", "alderlake", {"avx_vnni": "avxvnni"})
_AVX512_VNNI = _AVX2.extended(
    "avx512-vnni",
    "AVX-512 with VNNI and no VBMI (Cascade Lake)",
    "cascadelake",
    {name: name for name in ("avx512f", "avx512bw", "avx512dq", "avx512vl")} | {"avx512_vnni": "avx512vnni"},
)
_AVX512 = _AVX512_VNNI.extended(
    "avx512", "AVX-512 with VNNI and VBMI (Ice Lake, Zen 4)", "znver4", {"avx512vbmi": "avx512vbmi"}, fallback="avx2"
)
_AMX = _AVX512.extended(
    "amx",
    "AVX-512 and AMX (Sapphire Rapids)",
    "sapphirerapids",
    {"amx_tile": "amx-tile", "amx_int8": "amx-int8"},
    fallback="avx512",
    needs_leave=True,
)

_TILES = {"amx_tile", "amx_int8"}
_ASK_FOR_TILES = 158, 0x1023, 18  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)


@functools.cache
def _usable(listed: frozenset[str]) -> frozenset[str]:
    if cpu.SYSTEM in ("windows", "macos"):  # they list nothing, and bundles use no tiles there
        from archspec.cpu.detect import CpuidInfoCollector

        return frozenset(CpuidInfoCollector().features) - _TILES
    if "amx_tile" in listed and ctypes.CDLL(None).syscall(*map(ctypes.c_long, _ASK_FOR_TILES)):
        return listed - _TILES
    return listed


def _frame(assembly: str) -> int:
    return sum(map(int, re.findall(r"subq\s+\$(\d+), %rsp", assembly)))


def _most_frame(code: bytes) -> int:
    """From all the bytes that could be that subtraction, in its long form or its short one."""
    forms = re.findall(rb"(?s)\x48(?=\x81\xec(....)|\x83\xec(.))", code)
    return sum(int.from_bytes(long or short, "little") for long, short in forms)


ARCHITECTURE = Architecture(
    "x86_64",
    (_AMX, _AVX512, _AVX512_VNNI, _AVX_VNNI, _AVX2),
    Path(__file__).parent,
    spill=r"^(?=.*%[xyz]mm).*%rsp",
    llvm_flags=(
        "-x86-machine-combiner:bool=false",  # it would split VNNI's 16-bit dot product in two
        "-misched-regpressure:bool=false",  # it would reorder to save registers, and spill more
    ),
    zig_headers="x86",
    windows_name="x64",
    ggml_names={"avx512f": "avx512"} | {name: name for name in ("avx2", "avx512_vnni", "avx_vnni", "amx_int8")},
    usable=_usable,
    frame=_frame,
    most_frame=_most_frame,
)
