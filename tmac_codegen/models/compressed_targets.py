"""compressed-tensors' targets, which choose modules by name, by a pattern after `re:`, or by class."""

from collections.abc import Iterable

from .dense import is_embedding
from .settings import matches


def class_of(module: str) -> str:
    return "Embedding" if is_embedding(f"{module}.weight") else "Linear"


class Targets:
    def __init__(self, targets: Iterable[str]) -> None:
        self._all = set(targets)
        self._patterns = sorted(target for target in self._all if target.startswith("re:"))

    def naming(self, module: str) -> str | None:
        """The module's own name if that is a target, or else the first pattern that matches it."""
        if module in self._all:
            return module
        return next((pattern for pattern in self._patterns if matches(pattern[3:], module)), None)

    def __contains__(self, module: str) -> bool:
        return class_of(module) in self._all or self.naming(module) is not None
