"""Formats: how a matrix of weights is quantised, whatever its shape and its arrangement in memory."""

import re
from dataclasses import dataclass, field, replace
from typing import Literal

from .errors import TmacError
from .ggml_grids import find_grid
from .grids import NO_GRID, Grid

Real = Literal["float16", "bfloat16", "float32", "e8m0", "e4m3"]  # reals.py describes the last two
Zeros = Literal["constant", "integer", "real"]

WHOLE_ROW = 0
MAX_GROUP = 65536
SMALL_ENTRY = 12  # the greatest of FP4's values, doubled to be whole

_ZEROS: dict[str, Zeros] = {"": "constant", "z": "integer", "r": "real"}
_REALS: dict[str, Real] = {"": "float16", "-bf16": "bfloat16", "-f32": "float32", "-e8m0": "e8m0", "-e4m3": "e4m3"}
_NAME = re.compile(
    r"w(?P<bits>[0-9])g(?P<group>[1-9][0-9]{0,8}|row)(?P<zeros>[zr]?)(?P<offsets>o?)(?P<codebook>[cf]?)"
    r"(-k(?P<super>[1-9][0-9]{0,8})(?P<sign>[sud])(?P<sub_bits>[1-8]))?(?P<real>-bf16|-f32|-e8m0|-e4m3|)"
    r"(-(?P<grid>[a-z][a-z0-9_]*))?"
)

GGUF_TYPES = {
    "Q1_0": "w1g128",
    "Q2_0": "w2g64",
    "TQ1_0": "w2g256-ternary",
    "TQ2_0": "w2g256",
    "Q2_K": "w2g16o-k256u4",
    "Q3_K": "w3g16-k256s6",
    "Q4_0": "w4g32",
    "Q4_1": "w4g32o",
    "Q4_K": "w4g32o-k256u6",
    "Q5_0": "w5g32",
    "Q5_1": "w5g32o",
    "Q5_K": "w5g32o-k256u6",
    "Q6_K": "w6g16-k256s8",
    "Q8_0": "w8g32",
    "IQ4_NL": "w4g32c",
    "IQ4_XS": "w4g32c-k256s6",
    "MXFP4": "w4g32f-e8m0",
    "NVFP4": "w4g16f-e4m3",
    "IQ1_S": "w3g32-k256d3-iq1_s",
    "IQ1_M": "w3g16-k256d3-iq1_m",
    "IQ2_XXS": "w3g32-k256d4-iq2_xxs",
    "IQ2_XS": "w3g16-k256d4-iq2_xs",
    "IQ2_S": "w3g16-k256d4-iq2_s",
    "IQ3_XXS": "w4g32-k256d4-iq3_xxs",
    "IQ3_S": "w4g32-k256d4-iq3_s",
}


@dataclass(frozen=True, order=True)
class Format:
    """W = scale * (code - zero) + offset, with one scale, zero and offset for each group of inputs.

    With two levels, the real scale and offset belong to a super-group, and each group multiplies them by
    small integers. The value of a constant zero point, and a codebook's entries, belong to the weights.
    """

    bits: int
    group: int
    zeros: Zeros = "constant"
    offsets: bool = False
    real: Real = "float16"  # the type of scales, offsets and real zero points
    codebook: bool = False
    super_group: int = 0
    sub_bits: int = 0
    sub_signed: bool = False
    sub_odd: bool = False  # whether the second-level scales are the odd numbers from 1
    grid: Grid = NO_GRID
    small_codebook: bool = False  # whether its entries lie within ±SMALL_ENTRY, which lets 16-bit sums run longer
    called: str = field(default="", compare=False, repr=False)  # a name for it that starts with its GGUF type

    def __post_init__(self) -> None:
        if not 1 <= self.bits <= 8:
            raise TmacError(f"codes have 1 to 8 bits, not {self.bits}")
        if not 0 <= self.group <= MAX_GROUP or self.super_group > MAX_GROUP:
            size = self.super_group if self.super_group > MAX_GROUP else self.group
            raise TmacError(f"a group has 1 to {MAX_GROUP} inputs, or is the whole row, not {size}")
        if self.super_group and (self.group == WHOLE_ROW or self.super_group < 0 or self.super_group % self.group):
            raise TmacError(f"a super-group of {self.super_group} inputs is no multiple of the group, {self.group}")
        if self.super_group and not 1 <= self.sub_bits <= 8:
            raise TmacError(f"second-level scales have 1 to 8 bits, not {self.sub_bits}")
        if self.sub_odd and (self.sub_signed or not self.super_group or self.sub_bits == 8):
            raise TmacError("odd second-level scales are unsigned, and have 1 to 7 bits")
        if self.real_bits == 8 and (self.offsets or self.zeros == "real" or self.super_group):
            raise TmacError(
                f"{self.real} is for scales alone: it goes with no offsets, real zero points or second level"
            )
        if self.small_codebook and not self.codebook:
            raise TmacError("small_codebook is for a format that has a codebook")
        if self.grid.entries:
            self._check_grid()

    def _check_grid(self) -> None:
        grid, scaled = self.grid, self.super_group or self.group
        if self.codebook:
            raise TmacError("a format has a grid or a codebook, and not both")
        if int(grid.levels.max()) >> self.bits - bool(grid.flag_run):
            flag = " and a flag" * bool(grid.flag_run)
            raise TmacError(
                f"codes of {self.bits} bits can't hold the levels of {grid.name}, to {grid.levels.max()}{flag}"
            )
        if grid.values and len(grid.values) != 1 << self.bits:
            raise TmacError(
                f"codes of {self.bits} bits need {1 << self.bits} values, and {grid.name} has {len(grid.values)}"
            )
        if scaled % max(grid.run, grid.flag_run):
            raise TmacError(f"a scale is for {scaled} inputs, which is no whole number of the runs of {grid.name}")

    @staticmethod
    def parse(name: "str | Format", any_grid: bool = False) -> "Format":
        """With `any_grid`, a grid that this process hasn't met is kept as a name alone."""
        if isinstance(name, Format):
            return name
        found = _NAME.fullmatch(GGUF_TYPES.get(str(name).upper(), str(name).lower()))
        if not found:
            raise TmacError(
                f"{name!r} is not a format: write w{{bits}}g{{group}}, with z for zero points or o for offsets "
                "(w2g128z), or a GGUF type (Q4_0)"
            )
        grid = find_grid(found["grid"]) if found["grid"] else NO_GRID
        if grid is None and not any_grid:
            raise TmacError(
                f"{name!r} is not a format: no grid is named {found['grid']}. "
                "Make the Grid first, or load a bundle or weights that have it"
            )
        return Format(
            bits=int(found["bits"]),
            group=WHOLE_ROW if found["group"] == "row" else int(found["group"]),
            zeros=_ZEROS[found["zeros"]],
            offsets=bool(found["offsets"]),
            real=_REALS[found["real"]],
            codebook=bool(found["codebook"]),
            small_codebook=found["codebook"] == "f",
            super_group=int(found["super"] or 0),
            sub_bits=int(found["sub_bits"] or 0),
            sub_signed=found["sign"] == "s",
            sub_odd=found["sign"] == "d",
            grid=Grid((), name=found["grid"]) if grid is None else grid,
            called=str(name).upper() if str(name).upper() in GGUF_TYPES else "",
        )

    def __str__(self) -> str:
        zeros = next(letter for letter, kind in _ZEROS.items() if kind == self.zeros)
        real = next(suffix for suffix, kind in _REALS.items() if kind == self.real)
        kind = "s" if self.sub_signed else "d" if self.sub_odd else "u"
        levels = f"-k{self.super_group}{kind}{self.sub_bits}" if self.super_group else ""
        codebook = "f" if self.small_codebook else "c" * self.codebook
        name = f"w{self.bits}g{self.group or 'row'}{zeros}{'o' * self.offsets}{codebook}{levels}{real}"
        return f"{name}-{self.grid.name}" if self.grid else name

    @property
    def label(self) -> str:
        """What messages call it: the name that it was given. Files have `str(format)`."""
        return self.called if GGUF_TYPES.get(self.called.partition(" ")[0]) == str(self) else str(self)

    def with_both_names(self) -> "Format":
        """For one that was read from a file, which doesn't say what its user called it."""
        names = (f"{name} ({own})" for name, own in GGUF_TYPES.items() if own == str(self))
        return replace(self, called=next(names, ""))

    @property
    def version(self) -> int:
        """The least format version of a file that holds it. Earlier releases still read the files that they can."""
        if self.small_codebook:
            return 4
        return 2 if self.grid or self.sub_odd or self.real_bits == 8 else 1

    @property
    def codebook_range(self) -> tuple[int, int]:
        """The least and the greatest entry."""
        return (-SMALL_ENTRY, SMALL_ENTRY) if self.small_codebook else (-128, 127)

    @property
    def with_any_codebook(self) -> "Format":
        return replace(self, small_codebook=False)

    @property
    def real_bits(self) -> int:
        return {"float32": 32, "e8m0": 8, "e4m3": 8}.get(self.real, 16)

    @property
    def factors(self) -> bool:
        """Whether a float32 for each output multiplies its scales, whose own range is too narrow."""
        return self.real == "e4m3"

    @property
    def middle(self) -> float:
        """The zero point that symmetric quantisation uses. One bit needs 0.5, to stand for a sign."""
        return 0.5 if self.bits == 1 else float(1 << (self.bits - 1))

    @property
    def fixed_zero(self) -> float | None:
        """Two-level kernels build the zero point into their integer sums, and a grid's values need none."""
        if self.grid.values:
            return 0
        if not self.super_group:
            return None
        return 0 if self.offsets or self.codebook else 1 << (self.bits - 1)

    @property
    def sub_range(self) -> tuple[int, int]:
        """The least and greatest second-level scale."""
        if self.sub_odd:
            return 1, (2 << self.sub_bits) - 1
        lowest = -(1 << (self.sub_bits - 1)) if self.sub_signed else 0
        return lowest, lowest + (1 << self.sub_bits) - 1

    def groups(self, inputs: int) -> int:
        """Groups in a row. The last may be short."""
        return -(-inputs // (self.group or inputs))

    def scale_groups(self, inputs: int) -> int:
        """Real scales in a row."""
        return -(-inputs // self.super_group) if self.super_group else self.groups(inputs)

    def nbytes(self, outputs: int, inputs: int) -> int:
        """The size of a matrix with no bit wasted."""
        zero_bits = {"constant": 0, "integer": self.bits, "real": self.real_bits}[self.zeros]
        row = self._code_bits(inputs) + self.groups(inputs) * (zero_bits + self.sub_bits * (1 + self.offsets))
        row += self.scale_groups(inputs) * self.real_bits * (1 + self.offsets) + 32 * self.factors
        return -(-outputs * row // 8)

    def _code_bits(self, inputs: int) -> int:
        grid = self.grid
        if not grid.entries:
            return inputs * self.bits
        flags = -(-inputs // grid.flag_run) if grid.flag_run else 0
        return -(-inputs // grid.run) * (len(grid.entries) - 1).bit_length() + flags
