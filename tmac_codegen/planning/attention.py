"""Attention's kernels, and the choice among them for each number of rows."""

from dataclasses import dataclass

from ..compiler.scheduling import Scheduler
from ..definitions.attention.operands import Tile
from ..definitions.definition import Definition
from ..knobs import Knobs
from ..runtime.caches import Cache
from ..schedule.attention import AttentionSchedule
from .programs import Program, Role

MOST_STACK = 30 << 10  # tmac.h promises 32 KB, and the driver needs the rest


@dataclass(frozen=True)
class AttentionKernel(Program):
    schedule: AttentionSchedule
    cache: Cache
    knobs: Knobs
    part: str = "attend"

    @property
    def tile(self) -> Tile:
        return self.schedule.tile(self.cache, self.knobs)

    @property
    def role(self) -> Role:
        steps, description = (
            self.schedule.parts()[self.part].schedule,
            f"{self.part} with {self.knobs} for {self.cache}",
        )
        return Role(self.part, self.part, self.schedule, steps, description, MOST_STACK)

    def definition(self) -> Definition:
        return self.schedule.parts()[self.part].define(self.tile)

    def scheduler(self, definition: Definition) -> Scheduler:
        sch = Scheduler(definition.function(), self.target.emulated)
        self.role.steps(sch, self.tile, self.knobs)
        return sch
