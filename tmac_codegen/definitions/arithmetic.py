"""What a CPU's byte products take and give, and what follows from that for a layout's bytes and sums."""

import math
from dataclasses import dataclass

from ..runtime.layout import Layout
from . import planes
from .rounding import Rounding, zero_in_base

_PLAIN, _BY_PAIRS = Rounding(1, 127), Rounding(2, 63)


@dataclass(frozen=True)
class Arithmetic:
    sum_bits: int = 32  # with 16, a quad has several sums
    signed: bool = False  # whether it reads the expanded codes as signed bytes
    any_start: bool = False  # whether a sum starts from any number as cheaply as from zero
    products: int = 2  # the neighbouring products of a quad that share a 16-bit sum: 1 or 2
    centred: bool = False  # whether signed bytes have a fixed zero point taken off, which only a batch repays
    fuses: bool = False  # whether the step that widens a quad's two 16-bit sums can also correct them and weigh them

    def weighs(self, layout: Layout) -> bool:
        """Whether each 16-bit sum is multiplied by its sub-scale as it is widened. It must then be of one group."""
        return self.fuses and layout.groups > 1 and (not planes.has_planes(layout) or planes.pairs_keep_apart(layout))

    def folds(self, layout: Layout) -> bool:
        """Whether each byte is its code times its sub-scale."""
        return planes.has_planes(layout) and layout.groups > 1 and not self.weighs(layout)

    def sums_in_span(self, layout: Layout) -> int:
        """The dot products that are scaled apart, once they are 32 bits wide."""
        return 1 if self.folds(layout) or self.weighs(layout) else layout.groups

    def quads_alike(self, layout: Layout) -> int:
        """The quads in a row whose sums are scaled alike. A quad of planes takes from all of its slab."""
        if self.folds(layout):
            return layout.span // 4
        width = layout.span // layout.groups
        return (max(width, planes.SLAB) if planes.has_planes(layout) else width) // 4

    def value_range(self, layout: Layout) -> tuple[int, int]:
        """The least and greatest number that a code stands for. Folded, it includes its zero point and sub-scale."""
        format = layout.format
        if format.grid.values:
            return min(0, *format.grid.values), max(format.grid.values)
        if format.codebook:
            return -128, 127
        if not self.folds(layout):
            return 0, (1 << format.bits) - 1
        zero = int(format.fixed_zero or 0)
        corners = [sub * (code - zero) for sub in format.sub_range for code in (0, (1 << format.bits) - 1)]
        return min(corners), max(corners)

    def bias(self, layout: Layout) -> int:
        """What is added to each value, so that it fits a byte or, if `centred`, so that its sums need no base."""
        lowest, highest = self.value_range(layout)
        if self.centred and self.sums_in_span(layout) > 1 and layout.format.fixed_zero:
            return -int(layout.format.fixed_zero)
        return min(0, 127 - highest) if self.signed else -lowest

    def sums_as_floats(self, layout: Layout) -> bool:
        """A sum that starts from ROUNDER's bits is a float already, but the zero point's term is then rounded.

        From four bits that adds under 1% to the error, and nothing where the zero point is whole.
        """
        format = layout.format
        plain = format.zeros == "constant" and not format.super_group and not format.grid
        return self.any_start and format.bits >= 4 and plain

    def rounding(self, layout: Layout) -> Rounding:
        """Full bytes times two activations fit in 16 bits only if those are small.

        A grid's sums take runs of four neighbours. A limit on those, which they seldom reach, lets a sum take two.
        """
        if self.sum_bits == 16 and self.products * self._largest_byte(layout) > 256:
            return _BY_PAIRS
        if layout.table and self.weighs(layout):
            limit = (32767 // (2 * self._largest_byte(layout, self.centre(layout))) - 2) // 4  # four roundings add 2
            if _BY_PAIRS.limit <= limit < _PLAIN.limit:
                return Rounding(4, limit, cap=127)
        return _PLAIN

    def can_multiply(self, layout: Layout) -> bool:
        """Whether every value fits a byte. The coarser `rounding` bounds only pairs that are neighbours in x."""
        lowest, highest = self.value_range(layout)
        in_order = not (layout.table or planes.has_planes(layout))
        return highest - lowest < 256 and (in_order or self.rounding(layout) != _BY_PAIRS)

    def centre(self, layout: Layout) -> int:
        """A 16-bit sum is *corrected* by so many times its Σ q, as if its bytes had been that much smaller.

        It may wrap around before that, so only the corrected sum has to fit, and a run can be twice as long.
        """
        if self.weighs(layout):  # which leaves no later place for the zero point
            return zero_in_base(layout, self.bias(layout))
        # Elsewhere it trades a multiplication for an addition, which pays only in a long span of single quads.
        pays = self.fuses and layout.span > planes.SLAB and self._longest_run(layout, 0) == 1
        return (self._largest_byte(layout) + 1) // 2 if pays else 0

    def quads_in_run(self, layout: Layout) -> int:
        """The quads that 16-bit sums can take, as a power of two."""
        return self._longest_run(layout, self.centre(layout))

    def _longest_run(self, layout: Layout, centre: int) -> int:
        run, limit, _ = self.rounding(layout)
        most_in_run = run * limit + run // 2  # units, once rounded
        most = max(1, 32767 * run // (self.products * most_in_run * self._largest_byte(layout, centre)))
        return math.gcd(1 << most.bit_length() - 1, self.quads_alike(layout), 8)

    def _largest_byte(self, layout: Layout, centre: int = 0) -> int:
        return max(abs(value + self.bias(layout) - centre) for value in self.value_range(layout))
