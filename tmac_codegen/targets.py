"""Targets: the CPUs that kernels are generated for."""

from dataclasses import dataclass

from .runtime import cpu
from .runtime.errors import TmacError


@dataclass(frozen=True)
class Target:
    name: str
    description: str
    triple: str
    cpu: str  # LLVM's name
    features: frozenset[str]  # as Linux names them

    @property
    def runs_here(self) -> bool:
        return self.features <= cpu.features()


# Each instruction set's better targets come first.
TARGETS = {
    target.name: target
    for target in (
        Target(
            "avx2",
            "x86-64 with AVX2, FMA and F16C (x86-64-v3)",
            "x86_64-linux-gnu",
            "x86-64-v3",
            frozenset({"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm"}),
        ),
    )
}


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
