"""A matrix product's kernel: one definition, scheduled for one target."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from ..compiler import estimating
from ..compiler.sampling import Decisions, Sampled
from ..compiler.scheduling import Scheduler
from ..definitions.definition import Definition
from ..definitions.resuming import resumable
from ..knobs import Knobs
from ..runtime.errors import TmacError
from ..runtime.layout import Layout
from ..schedule import PRECOMPUTE_PREFIX, Schedule
from .programs import Program, Role
from .records import source_of

Result = TypeVar("Result")
_NONE = Knobs()


@dataclass(frozen=True)
class Kernel(Program):
    """An accumulate with these knobs or, with none, the precompute."""

    schedule: Schedule
    layout: Layout
    knobs: Knobs | None = None
    precompute_knobs: Knobs = _NONE  # of a precompute
    elastic: bool = False  # whether it takes one tile, of any number of tokens up to its own

    @property
    def role(self) -> Role:
        schedule, knobs, format = self.schedule, self.knobs, self.layout.format.label
        # A library's tables describe a kernel by its knobs too. The panel and the threads are the driver's alone.
        threads = {"matrix_threads": 0} if knobs and "matrix_threads" in knobs else {}
        identity = schedule.name, self.layout.id, knobs and knobs.but(panel=0, panel_inputs=0, **threads)
        if not knobs:
            return Role("precompute", identity, schedule, schedule.precompute, f"precompute for {format}")
        role = Role("accumulate", identity, schedule, schedule.accumulate, f"accumulate with {knobs} for {format}")
        most_stack = schedule.most_stack if knobs["tokens"] > 1 else 0
        return role._replace(most_stack=most_stack, tokens=knobs["tokens"], elastic=self.elastic)

    @property
    def source(self) -> str:
        """What a tuning record knows this accumulate by: its machine code, and that of the kernels that run with it."""
        others = self.precompute, self.plainest, self.on_cores
        return source_of([kernel.code_digest for kernel in others if kernel], self.code_digest)

    @property
    def precompute(self) -> "Kernel":
        if self.knobs is None:
            return self
        shared = {name: self.knobs[name] for name in self.schedule.precompute_knobs if name in self.knobs}
        return Kernel(self.target, self.schedule, self.layout, None, Knobs(**shared))

    @property
    def plainest(self) -> "Kernel":
        """It reads the same workspace."""
        knobs = self.schedule.plainest().but(**self.precompute.precompute_knobs)
        return Kernel(self.target, self.schedule, self.layout, knobs)

    @property
    def on_cores(self) -> "Kernel | None":
        """If this one needs a matrix unit, the kernel for the threads that don't use it."""
        if not self.knobs or "matrix_threads" not in self.knobs or self.target.emulated:
            return None
        return Kernel(
            self.target, self.schedule, self.layout, self.schedule.without_matrix_unit(self.layout, self.knobs)
        )

    @property
    def span_bytes(self) -> int:
        return self.precompute._with_knobs(self.schedule.span_bytes)(self.layout)

    def _with_knobs(self, method: Callable[..., Result]) -> Callable[..., Result]:
        """A method for the precompute, given those of its knobs that it has parameters for."""
        names = inspect.signature(method).parameters
        return functools.partial(method, **{name: v for name, v in self.precompute_knobs.items() if name in names})

    def definition(self) -> Definition:
        if self.knobs is None:
            return self._with_knobs(self.schedule.define_precompute)(self.layout)
        whole = self.schedule.define_accumulate(self.layout, self.knobs)
        return resumable(whole) if self.knobs.get("panel_inputs") else whole

    def samples(self) -> dict[str, Sampled]:
        """The choices that the schedule leaves open as it makes this kernel."""
        with self.blaming_the_schedule():
            return self.scheduler(self.definition()).decisions.met

    def scheduler(self, definition: Definition) -> Scheduler:
        decisions = Decisions(self.knobs) if self.knobs else Decisions(self.precompute_knobs, PRECOMPUTE_PREFIX)
        sch = Scheduler(definition.function(), self.target.emulated, decisions)
        if self.knobs is None:
            self._with_knobs(self.schedule.on(self.target).precompute)(sch, self.layout)
        else:
            self.schedule.on(self.target).accumulate(sch, self.layout, self.knobs)
        return sch

    def estimate(self) -> estimating.Estimate:
        assert self.knobs
        if self.on_cores:
            raise TmacError("llvm-mca has no model of a matrix unit: name another schedule with --schedule")
        weights = self.layout.rows * self.layout.inputs * self.knobs["streams"] * self.knobs["tokens"]
        return estimating.estimate(self.module("tmac"), weights, self.target)
