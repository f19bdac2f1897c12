"""Which llama.cpp a figure was measured against, and whether it was built to use all of the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..machines.target import architecture
from ..targets import Target

_NO_INSTRUCTIONS = "LLAMAFILE", "OPENMP", "REPACK", "ACCELERATE", "CPU_HBM", "AARCH64_REPACK"


@dataclass(frozen=True)
class Baseline:
    version: str
    instruction_sets: list[str] | None  # by ggml's names, unless it didn't say
    lacks: list[str]  # those that our kernels use on this CPU, and that its own kernels could

    @staticmethod
    def of(version: str, features: Sequence[str] | None, target: Target) -> "Baseline":
        """`features` are those that ggml lists for its CPU backend."""
        if features is None:
            return Baseline(version, None, [])
        wanted = [name.upper() for own, name in architecture(target.arch).ggml_names.items() if own in target.features]
        sets = [name for name in features if name not in _NO_INSTRUCTIONS]
        return Baseline(version, sets, [name for name in wanted if name not in features])

    def __str__(self) -> str:
        if self.instruction_sets is None:
            return f"The baseline is {self.version}, which did not say what instructions it uses."
        text = f"The baseline is {self.version}, with {', '.join(self.instruction_sets) or 'no vector instructions'}."
        if self.lacks:
            text += f" It was built without this CPU's {', '.join(self.lacks)}"
            text += ": a native build would be faster, and our lead smaller."
        return text
