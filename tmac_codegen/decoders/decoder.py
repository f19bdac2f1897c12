"""What the dot and matrix schedules need from a decoder, besides its maths."""

from abc import abstractmethod
from typing import NamedTuple

from tvm import tirx

from ..compiler.prefetching import Reads
from ..compiler.scheduling import Loop, Scheduler
from ..definitions.decoder import Decoding
from ..definitions.types import Expr
from ..machines.machine import Machine
from ..runtime.formats import Format
from ..runtime.layout import Layout


class Turns(NamedTuple):
    """The loops around a kernel's expansion of its codes, outermost first."""

    span: Loop
    slab: Loop  # unrolled. Each turn takes the decoder's `slab` of inputs, if it has one.
    quad: Loop  # unrolled
    quads_a_turn: int  # of the last


class Decoder(Decoding):
    """A schedule calls `expand`, orders its loops, and then calls `unpack`."""

    @staticmethod
    @abstractmethod
    def reads(layout: Layout) -> bool: ...

    @staticmethod
    def layouts(format: Format, machine: Machine) -> list[Layout]:
        """Those of its kind for a format, the fastest first, or none if the format is for another kind."""
        return []

    @property
    def slab(self) -> int:
        """The inputs that must be unpacked together, before any of their quads is expanded. With 0, there are none."""
        return 0

    @abstractmethod
    def expand(self, sch: Scheduler, machine: Machine, quad: Loop) -> None:
        """Schedules the work on one quad. Its own stage has been placed, and `quad` is that stage's loop over them."""

    def unpack(self, sch: Scheduler, machine: Machine, turns: Turns) -> Reads:
        """Schedules the work that several quads share. Returns the loop that reads the weights from memory."""
        return Reads(turns.quad, 4 * turns.quads_a_turn / self.layout.step)


def byte(value: int) -> Expr:
    return tirx.const(value % 256, "uint8")
