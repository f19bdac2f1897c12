"""A machine: all that the schedules need to know of a CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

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
    build_tables: Instruction | None  # weights in base 3 need none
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
class LongLookup:
    """A CPU's lookup in a constant table of over 16 bytes. `code(table, low, high)` takes the indices' two bytes."""

    name: str
    code: Callable[[Sequence[int], Expr, Expr], Expr]
    lanes: int
    most_entries: int  # past which loading each entry from memory is quicker


@dataclass(frozen=True, eq=False)
class Dot:
    """A CPU's byte dot product. `plans.py` works out how its instructions can be put together."""

    layout: Callable[[Format], Layout]
    instruction: Instruction
    look_up_codebook: Instruction
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    widen: Instruction | None = None  # adds each row's 16-bit sums to its 32-bit sum
    fused_widen: Callable[[bool, bool], Instruction] | None = None  # the same, given whether it corrects and weighs
    multiply_shorts: Instruction | None = None  # a dot product of 16-bit numbers
    long_lookup: LongLookup | None = None
    has_bit_fields: bool = False  # whether taking a byte out of a word costs less than loading it

    @cached_property
    def rows(self) -> int:
        """In a block of its own layout."""
        return self.layout(Format(4, 32)).rows

    @property
    def has_long_tables(self) -> bool:
        """Whether it looks up tables as long as llama.cpp's grids in registers."""
        return bool(self.long_lookup and self.long_lookup.most_entries >= 256)


@dataclass(frozen=True)
class Matrix:
    """A CPU's product of byte matrices. `instruction(streams, tokens, quads)` takes all of a group's quads."""

    instruction: Callable[[int, int, int], Instruction]
    fewest_tokens: int  # that repay expanding the codes beforehand
    most_tokens: int  # whose sums it holds together
    weave: Instruction | None = None  # puts several quads of a row side by side, if it wants them so
    abreast: int = 1  # tokens that share each vector of its sums
    weighed: Callable[[int, int, int, int], Instruction] | None = None  # takes so many groups, and their sub-scales


@dataclass(frozen=True)
class Outer:
    """A unit that sums outer products of bytes in `tiles` squares of its own, each of `side` tokens by `side` rows."""

    transpose: Callable[[int], Instruction]  # so many quads of a square's tokens. It spoils the sums.
    multiply: Callable[[int, int, int], Instruction]  # as a `Matrix` does, but the sums stay in the unit
    read: Instruction  # copies one token's sums out
    clear: Instruction  # one token's sums in memory
    side: int
    tiles: int
    read_several: Instruction | None = None  # as `read`, for several tokens at once
    move_several: Callable[[str], tuple[Instruction, Instruction]] | None = None  # loads and stores as many, of a type


@dataclass(frozen=True)
class Machine:
    """It lists only what the CPU has. Without an optional instruction, LLVM's own vector operations do the work."""

    vector_bytes: int
    registers: int
    lookup: Lookup | None
    dot: Dot
    matrix: Matrix | None = None
    outer: Outer | None = None
    weigh_totals: Instruction | None = None  # multiplies what all rows share by each row's sub-scales

    def lanes(self, dtype: str) -> int:
        return self.vector_bytes // np.dtype(dtype).itemsize

    def can_hold(self, sums: int, bits: int) -> bool:
        """Whether so many sums leave a quarter of the registers for codes, tables and activations."""
        return sums * bits // 8 <= self.vector_bytes * self.registers * 3 // 4
