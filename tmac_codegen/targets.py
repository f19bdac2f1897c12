"""Targets: the CPUs that kernels are generated for."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .runtime import cpu
from .runtime.cpu import SYSTEM, SYSTEMS
from .runtime.errors import TmacError


@dataclass(frozen=True)
class Target:
    name: str
    description: str
    arch: str
    cpu: str  # LLVM's name for the CPU whose instructions it may use
    core: str  # LLVM's name for a typical core, for estimates
    features: frozenset[str]  # all that it needs, as Linux names them
    attributes: tuple[str, ...] = ()  # LLVM's names for what it has beyond `cpu`
    fallback: str | None = None  # what its bundles also hold, for CPUs that lack a feature
    parts: tuple[str, ...] = ()  # ARM's numbers for the maker and the part of the chip's cores
    system: str = SYSTEM
    emulated: bool = False

    @property
    def triple(self) -> str:
        return f"{self.arch}-{SYSTEMS[self.system]}"

    @property
    def runs_here(self) -> bool:
        return self.system == SYSTEM and self.features <= cpu.features()

    def emulation(self) -> "Target":
        """The same kernels for this machine's plainest target, with each instruction's scalar meaning in its place."""
        return replace(plainest_target(cpu.ARCH), name=self.name, emulated=True)

    def extended(self, name: str, description: str, core: str, more: dict[str, str], **changes: Any) -> "Target":
        """`more` maps Linux's names of features to LLVM's."""
        features, attributes = self.features.union(more), (*self.attributes, *more.values())
        return replace(
            self, name=name, description=description, core=core, features=features, attributes=attributes, **changes
        )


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
)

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
        ("8-elite", "oryon-1", ()),
        ("x-elite", "oryon-1", ()),
    )
]

# Each architecture's better targets come first.
TARGETS = {
    target.name: target for target in (_AMX, _AVX512, _AVX512_VNNI, _AVX_VNNI, _AVX2, *_SNAPDRAGONS, _DOTPROD, _NEON)
}
ARCHITECTURES = "aarch64", "x86_64"


def plainest_target(arch: str) -> Target:
    return [target for target in TARGETS.values() if target.arch == arch][-1]


def with_feature(feature: str) -> tuple[str, ...]:
    return tuple(name for name, target in TARGETS.items() if feature in target.features)


def best_target(features: Collection[str], processor: cpu.Processor) -> Target:
    """Snapdragons all have the same instructions, so among them it goes by the cores' makers and parts."""
    usable = [target for target in TARGETS.values() if target.features.issubset(features)]
    if not usable:
        raise TmacError(f"no target runs on {processor.name}: the targets are {', '.join(TARGETS)}")
    qualcomms = any(part.startswith("51") for part in processor.parts)
    like = (t for t in usable if set(t.parts) & set(processor.parts) or (qualcomms and t.core == "oryon-1"))
    return next(like, usable[0])


def find_target(name: str | Target) -> Target:
    if isinstance(name, Target):
        return name
    if name == "host":
        return best_target(cpu.features(), cpu.processor())
    if name not in TARGETS:
        raise TmacError(f"{name!r} is not a target: choose from host, {', '.join(TARGETS)}")
    return TARGETS[name]


def bundle_targets(names: str | Sequence[str] | Target, system: str = SYSTEM) -> list[Target]:
    """Those in a list such as "avx2,amx", each with its fallback, the best first. `host` is this CPU's."""
    if isinstance(names, Target):
        return [names]
    if not names:
        raise TmacError("there is no target: name one, such as host")
    if system not in SYSTEMS:
        raise TmacError(f"{system!r} is not a system that bundles are made for: choose from {', '.join(SYSTEMS)}")
    chosen = set()
    for name in map(str.strip, names.split(",") if isinstance(names, str) else names):
        target = find_target(name)
        # Linux may refuse AMX to a process even where it granted it to this one.
        chosen |= {target.name, target.fallback if name != "host" or target is _AMX else None}
    found = [replace(target, system=system) for target in TARGETS.values() if target.name in chosen]
    if found[0].arch != found[-1].arch:
        raise TmacError(
            f"{found[0].name} and {found[-1].name} are for different architectures: export a bundle for each"
        )
    for first, second in itertools.pairwise(found):
        if first.features == second.features:
            raise TmacError(
                f"{first.name} and {second.name} have the same instructions, so either serves both: name one"
            )
    return found
