"""What a CPU's byte products take and give, and what follows from that for a layout's bytes and sums."""

import math
from dataclasses import dataclass

from ..runtime.layout import Layout
from . import planes


def value_range(layout: Layout) -> tuple[int, int]:
    """The least and the greatest number that a code stands for. Folded, it includes its zero point and sub-scale."""
    format = layout.format
    if format.grid.values:
        return min(0, *format.grid.values), max(format.grid.values)
    if format.codebook:
        return -128, 127
    if not planes.are_folded(layout):
        return 0, (1 << format.bits) - 1
    zero = int(format.fixed_zero or 0)
    corners = [sub * (code - zero) for sub in format.sub_range for code in (0, (1 << format.bits) - 1)]
    return min(corners), max(corners)


def sums_in_span(layout: Layout) -> int:
    """The dot products that are scaled apart."""
    return 1 if planes.are_folded(layout) else layout.groups


@dataclass(frozen=True)
class Arithmetic:
    sum_bits: int = 32  # with 16, a quad has several sums
    signed: bool = False  # whether it reads the expanded codes as signed bytes
    any_start: bool = False  # whether a sum starts from any number as cheaply as from zero
    products: int = 2  # the neighbouring products of a quad that share a 16-bit sum: 1 or 2
    centred: bool = False  # whether signed bytes have a fixed zero point taken off, which only a batch repays

    def bias(self, layout: Layout) -> int:
        """What is added to each value, so that it fits a byte or, if `centred`, so that its sums need no base."""
        lowest, highest = value_range(layout)
        if self.centred and sums_in_span(layout) > 1 and layout.format.fixed_zero:
            return -int(layout.format.fixed_zero)
        return min(0, 127 - highest) if self.signed else -lowest

    def sums_as_floats(self, layout: Layout) -> bool:
        """A sum that starts from ROUNDER's bits is a float already, but the zero point's term is then rounded.

        From four bits that adds under 1% to the error, and nothing where the zero point is whole.
        """
        format = layout.format
        plain = format.zeros == "constant" and not format.super_group and not format.grid
        return self.any_start and format.bits >= 4 and plain

    def rounding(self, layout: Layout) -> tuple[int, int]:
        """A run and a limit for `Rounded`. Full bytes times two activations fit in 16 bits only if those are small."""
        return (2, 63) if self.sum_bits == 16 and self.products * self._largest_byte(layout) > 256 else (1, 127)

    def can_multiply(self, layout: Layout) -> bool:
        """Whether every value fits a byte. The coarser `rounding` bounds only pairs that are neighbours in x."""
        lowest, highest = value_range(layout)
        in_order = not (layout.table or planes.has_planes(layout))
        return highest - lowest < 256 and (in_order or self.rounding(layout)[0] == 1)

    def quads_in_run(self, layout: Layout) -> int:
        """The quads that 16-bit sums can take, as a power of two."""
        most = max(1, 32767 // (self.products * 127 * self._largest_byte(layout)))
        return math.gcd(1 << most.bit_length() - 1, layout.span // sums_in_span(layout) // 4, 8)

    def _largest_byte(self, layout: Layout) -> int:
        return max(abs(value + self.bias(layout)) for value in value_range(layout))
