"""What goes into a bundle. `c/catalogue.h` has the same shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..knobs import Knobs
from ..runtime.layout import Layout
from ..schedule import Schedule
from ..targets import Target
from .kernels import Kernel


@dataclass(frozen=True)
class Choice:
    """Serves batches from `batch` up to the next choice's."""

    batch: int
    schedule: Schedule
    knobs: Knobs
    origin: str
    elastic: bool = False  # whether each of its batches is one tile, which the kernel cuts short


@dataclass(frozen=True)
class Plan:
    """Also serves the shapes and thread counts that are nearest to it."""

    outputs: int
    inputs: int
    threads: int
    choices: Sequence[Choice]


@dataclass(frozen=True)
class Entry:
    """One format on one target."""

    target: Target
    layout: Layout
    plans: Sequence[Plan]

    def kernel(self, choice: Choice) -> Kernel:
        return Kernel(self.target, choice.schedule, self.layout, choice.knobs, elastic=choice.elastic)

    def to_json(self, prefix: str) -> dict[str, Any]:
        kernels = [
            {
                "outputs": plan.outputs,
                "inputs": plan.inputs,
                "threads": plan.threads,
                "from_batch": choice.batch,
                "schedule": choice.schedule.name,
                "knobs": dict(choice.knobs),
                "elastic": choice.elastic,
                "symbol": self.kernel(choice).symbol(prefix),
                "origin": choice.origin,
            }
            for plan in self.plans
            for choice in plan.choices
        ]
        return {
            "format": str(self.layout.format),
            "target": self.target.name,
            "features": sorted(self.target.features),
            "layout": self.layout.to_json(),
            "kernels": kernels,
        }
