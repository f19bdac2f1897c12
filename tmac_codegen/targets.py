"""Targets: the CPUs that kernels are generated for."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .runtime import cpu
from .runtime.errors import TmacError


@dataclass(frozen=True)
class Target:
    name: str
    description: str
    triple: str
    cpu: str  # LLVM's name
    attributes: tuple[str, ...]  # LLVM's names for what it has beyond that CPU
    features: frozenset[str]  # all that it needs, as Linux names them
    fallback: str | None = None  # what its bundles also hold, for CPUs that lack a feature
    emulated: bool = False

    @property
    def runs_here(self) -> bool:
        return self.features <= cpu.features()

    def emulation(self) -> "Target":
        """The same kernels for the plainest target, with each instruction's scalar meaning in its place."""
        return replace(_AVX2, name=self.name, emulated=True)


def _beyond(base: Target, name: str, description: str, features: dict[str, str], fallback: str | None = None) -> Target:
    """`features` maps Linux's names to LLVM's."""
    attributes = *base.attributes, *features.values()
    return Target(name, description, base.triple, base.cpu, attributes, base.features.union(features), fallback)


_AVX2 = Target(
    "avx2",
    "x86-64 with AVX2, FMA and F16C (Haswell, Zen)",
    "x86_64-linux-gnu",
    "x86-64-v3",
    (),
    frozenset({"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm"}),
)
_AVX_VNNI = _beyond(_AVX2, "avx-vnni", "AVX2 and AVX-VNNI (Alder Lake)", {"avx_vnni": "avxvnni"})
_AVX512_VNNI = _beyond(
    _AVX2,
    "avx512-vnni",
    "AVX-512 with VNNI and no VBMI (Cascade Lake)",
    {name: name for name in ("avx512f", "avx512bw", "avx512dq", "avx512vl")} | {"avx512_vnni": "avx512vnni"},
)
_AVX512 = _beyond(
    _AVX512_VNNI, "avx512", "AVX-512 with VNNI and VBMI (Ice Lake, Zen 4)", {"avx512vbmi": "avx512vbmi"}, "avx2"
)
_AMX = _beyond(
    _AVX512, "amx", "AVX-512 and AMX (Sapphire Rapids)", {"amx_tile": "amx-tile", "amx_int8": "amx-int8"}, "avx512"
)

# Better targets come first.
TARGETS = {target.name: target for target in (_AMX, _AVX512, _AVX512_VNNI, _AVX_VNNI, _AVX2)}


def find_target(name: str | Target) -> Target:
    if isinstance(name, Target):
        return name
    if name == "host":
        for target in TARGETS.values():
            if target.runs_here:
                return target
        raise TmacError(f"no target runs on this machine ({cpu.name()}): the targets are {', '.join(TARGETS)}")
    if name not in TARGETS:
        raise TmacError(f"{name!r} is not a target: choose from host, {', '.join(TARGETS)}")
    return TARGETS[name]


def bundle_targets(names: str | Sequence[str] | Target) -> list[Target]:
    """Those in a list such as "avx2,amx", each with its fallback, the best first. `host` is this CPU's."""
    if isinstance(names, Target):
        return [names]
    if not names:
        raise TmacError("there is no target: name one, such as host")
    chosen = set()
    for name in map(str.strip, names.split(",") if isinstance(names, str) else names):
        target = find_target(name)
        # Linux may refuse AMX to a process even where it granted it to this one.
        chosen |= {target.name, target.fallback if name != "host" or target is _AMX else None}
    return [target for target in TARGETS.values() if target.name in chosen]
