"""A machine: all that the lookup, dot and matrix schedules need to know of a CPU."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ..definitions.arithmetic import Arithmetic
from ..definitions.types import Expr
from ..layouts.sized_planes import SIZES
from ..runtime.errors import TmacError
from ..runtime.formats import Format
from ..runtime.layout import USUAL_TABLE_SIZE, Layout
from .instruction import Instruction


@dataclass(frozen=True)
class Lookup:
    """A CPU's table lookup. `instruction(layout, steps, tokens)` may take up to that many steps and tokens at once."""

    layout: Callable[[Format], Layout]
    instruction: Callable[[Layout, int, int], Instruction]
    build_tables: Instruction
    sum_bits: int
    weighs: bool = False  # whether the instruction also multiplies by sub-scales
    slot_of: Callable[[Expr], Expr] | None = None  # where it leaves a row's sum, if they are out of order
    widen: Instruction | None = None  # makes its sums 32 bits wide
    weigh_sums: Instruction | None = None  # multiplies its sums by sub-scales
    resized: "Callable[[int], Lookup] | None" = None  # its like for tables of other sizes

    def of_size(self, size: int) -> "Lookup":
        """For tables of so many inputs."""
        if size == USUAL_TABLE_SIZE:
            return self
        if type(size) is not int or size not in SIZES:
            raise TmacError(f"a table's size is a whole number from {min(SIZES)} to {max(SIZES)}, not {size!r}")
        if not self.resized:
            raise TmacError(f"this machine has tables of {USUAL_TABLE_SIZE} inputs only, not {size}")
        return self.resized(size)


@dataclass(frozen=True)
class Dot:
    """A CPU's byte dot product."""

    layout: Callable[[Format], Layout]
    instruction: Instruction
    look_up_codebook: Instruction
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    widen: Instruction | None = None  # adds up pairs of 16-bit sums
    has_long_tables: bool = False  # whether looking a grid up is quicker than reading its levels from memory
    has_bit_fields: bool = False  # whether one scalar operation takes any byte out of a word
    look_up_grid: Callable[[Layout], Instruction | None] = lambda layout: None  # with none, entries are loaded singly
    # For an arithmetic that `fuses`: like `widen`, given whether it also corrects the sums, and whether it weighs them.
    fused_widen: Callable[[bool, bool], Instruction] | None = None


@dataclass(frozen=True)
class Matrix:
    """A CPU's product of byte matrices. `instruction(streams, tokens, quads)` takes all of a group's quads."""

    instruction: Callable[[int, int, int], Instruction]
    fewest_tokens: int  # that repay expanding the codes beforehand
    most_tokens: int  # whose sums it holds together
    weave: Instruction | None = None  # puts several quads of a row side by side, if it wants them so
    abreast: int = 1  # tokens that share each vector of its sums


@dataclass(frozen=True)
class Machine:
    """Where an optional instruction is left out, LLVM's own vector operations do its work."""

    vector_bytes: int
    registers: int
    lookup: Lookup
    dot: Dot
    matrix: Matrix | None = None
    weigh_totals: Instruction | None = None  # multiplies what all rows share by each row's sub-scales

    def lanes(self, dtype: str) -> int:
        return self.vector_bytes // np.dtype(dtype).itemsize

    def can_hold(self, sums: int, bits: int) -> bool:
        """Whether so many sums leave a quarter of the registers for codes, tables and activations."""
        return sums * bits // 8 <= self.vector_bytes * self.registers * 3 // 4
