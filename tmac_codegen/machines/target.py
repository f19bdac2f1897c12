"""Targets, and the architectures that they belong to. Nothing here loads TVM."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from ..runtime import cpu
from ..runtime.cpu import SYSTEM, SYSTEMS
from ..runtime.errors import TmacError


@dataclass(frozen=True)
class Target:
    name: str
    description: str
    arch: str
    cpu: str  # LLVM's name for the CPU whose instructions it may use
    core: str  # LLVM's name for a typical core, for estimates
    features: frozenset[str]  # all that it needs, as Linux names them
    attributes: tuple[str, ...] = ()  # LLVM's names for what it has beyond `cpu` or, after a -, what it lacks
    fallback: str | None = None  # what its bundles also hold, for CPUs that lack a feature
    parts: tuple[str, ...] = ()  # how the maker's and the part's numbers of the chip's cores begin
    needs_leave: bool = False  # whether the system may refuse a process its instructions
    has_float16: bool = True  # whether it converts vectors of them
    system: str = SYSTEM
    emulated: bool = False

    @property
    def triple(self) -> str:
        return f"{self.arch}-{SYSTEMS[self.system]}"

    @property
    def features_in_c(self) -> str:
        """As an expression of machine.h's flags."""
        return " | ".join(f"HAS_{feature.upper()}" for feature in sorted(self.features)) or "0"

    @property
    def runs_here(self) -> bool:
        return (self.arch, self.system) == (cpu.ARCH, SYSTEM) and self.features <= features_here()

    def emulation(self) -> "Target":
        """The same kernels for this machine's plainest target, with each instruction's scalar meaning in its place."""
        return replace(architecture(cpu.ARCH).targets[-1], name=self.name, emulated=True)

    def extended(self, name: str, description: str, core: str, more: dict[str, str], **changes: Any) -> "Target":
        """`more` maps Linux's names of features to LLVM's."""
        features, attributes = self.features.union(more), (*self.attributes, *more.values())
        return replace(
            self, name=name, description=description, core=core, features=features, attributes=attributes, **changes
        )


@dataclass(frozen=True)
class Architecture:
    """A family of CPUs. It is found through the `tmac.machines` entry points."""

    name: str  # as LLVM and `uname -m` have it
    targets: tuple[Target, ...]  # the better ones first
    folder: Path  # holds machine.h, which names the features in C, features.c, which finds them, and peak.c
    systems: tuple[str, ...] = tuple(SYSTEMS)  # that its bundles are made for
    qemu_cpu: str = "max"  # QEMU's model of a CPU that runs its best target
    newer_qemu: tuple[int, str] | None = None  # the release from which another model takes its place, and that model
    llvm_flags: tuple[str, ...] = ()  # for kernels
    c_flags: tuple[str, ...] = ()  # for the hand-written C
    zig_headers: str = ""  # how zig's folders of its C headers begin, if not with its name
    windows_name: str = ""
    ggml_names: Mapping[str, str] = field(default_factory=dict)  # for the features that select llama.cpp's kernels
    # What this process may use, from what Linux lists. A device is asked with features.c instead.
    usable: Callable[[frozenset[str]], frozenset[str]] = lambda listed: listed
    frame: Callable[[str], int] = lambda assembly: 0  # the bytes of stack that a kernel for Linux takes, if it can tell
    # No less than `frame`, from the object file. It saves generating the code again, as assembly, for most kernels.
    most_frame: Callable[[bytes], float] = lambda code: math.inf
    # The rest is for estimates, which read the assembly.
    spill: str = "$^"  # a pattern for the lines that move a vector to or from the stack
    mode: str = "$^"  # a pattern for the lines that set the vectors' shape, which llvm-mca must meet first
    stand_in: Callable[[str], str] | None = None  # for a line that llvm-mca's model lacks


@functools.cache
def architectures() -> dict[str, Architecture]:
    """One that another package names again gains that package's targets, and keeps its own C."""
    found: dict[str, Architecture] = {}
    points = entry_points(group="tmac.machines")
    for point in sorted(points, key=lambda point: (not point.module.startswith(f"{__package__}."), point.name)):
        family = point.load()
        if known := found.get(family.name):  # the best have the most features
            targets = sorted((*known.targets, *family.targets), key=lambda target: -len(target.features))
            family = replace(known, targets=tuple(targets))
        found[family.name] = family
    return dict(sorted(found.items(), reverse=True))


def architecture(name: str) -> Architecture:
    if name not in architectures():
        raise TmacError(f"there are no targets for {name} CPUs, only for {', '.join(architectures())}")
    return architectures()[name]


def features_here() -> frozenset[str]:
    """Those that this process may use."""
    family = architectures().get(cpu.ARCH)
    return family.usable(cpu.features()) if family else frozenset()
