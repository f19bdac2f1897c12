"""An accumulation: the plan by which a dot kernel sums its products, and the proof that no sum overflows.

Activations are rounded to whole numbers q. The decoder gives each weight as a byte b = value + bias, where the bias
makes every value fit. A group with the zero point z needs

    Σ (value - z)·q  =  Σ b·q  -  (bias + z)·Σ q.

The last term is the same for every output, so the precompute finds it once for each token.

Some CPUs add products into 16-bit sums, which are widened to 32 bits after each *stint* of quads. Such a sum may wrap
around, provided that the result is in range when it is widened. So a plan may first add a *correction*, -centre·Σ q,
which turns Σ b·q into Σ (b - centre)·q. That is about half as large, and lets a stint be twice as long. What is then
left for the precompute's term is (bias - centre + z)·Σ q. The bounds are

    max b            · max Σ|q| over one instruction's products  ≤  32767,  since x86's instruction saturates
    max |b - centre| · max Σ|q| over one sum of a stint          ≤  32767.

A 32-bit sum takes at most a span, which is 256 · 255 · 127, or 32 · 255 · 4095 with 16-bit activations.

With two levels of scales, a group's sum is also multiplied by an integer sub-scale, in one of four places:

    after the sum      Each group has a 32-bit sum of its own, which `scaling.py` multiplies.
    in the bytes       The decoder is `folded`, and a span has one sum.
    while widening     Widening is a multiplication anyway. Each 16-bit sum must then stay within one group.
    in the sum         A matrix instruction takes a whole span, and multiplies as each group ends.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from ..runtime.layout import Layout
from .arithmetic import Arithmetic
from .decoder import Decoding
from .rounding import Rounding, zero_in_base
from .types import Index

MOST_IN_16_BITS = 32767


@dataclass(frozen=True)
class Accumulation:
    """`machines/plans.py` lists those that a CPU allows for a layout."""

    decoder: Decoding
    arithmetic: Arithmetic
    rounding: Rounding
    stint: int = 0  # the quads that 16-bit sums take before they are widened. With 0, sums have 32 bits throughout.
    centre: int = 0
    weighs: bool = False  # whether sub-scales are applied while widening or, with no stints, in the sum
    shorts: bool = False  # whether codes and activations are multiplied as 16-bit numbers

    @property
    def layout(self) -> Layout:
        return self.decoder.layout

    @property
    def sums_in_span(self) -> int:
        """How many 32-bit sums a row has in each span."""
        return 1 if self.decoder.folded or self.weighs else self.layout.groups

    @property
    def quads_alike(self) -> int:
        """How many consecutive quads need the same sub-scales applied to their sums."""
        layout = self.layout
        return (layout.span if self.decoder.folded else max(layout.span // layout.groups, self.decoder.reach)) // 4

    @property
    def excess(self) -> int:
        """The multiple of Σ q that the precompute's `base` takes off a sum. Folded bytes have no zero point left."""
        left = self.decoder.bias - self.centre
        return left if self.decoder.folded else zero_in_base(self.layout, left)

    @property
    def as_floats(self) -> bool:
        """Whether sums start from ROUNDER's bits, and so can be read as floats with no conversion.

        The zero point's term is then rounded. From four bits that adds under 1% to the error, and nothing where the
        zero point is whole.
        """
        format = self.layout.format
        plain = format.zeros == "constant" and not format.super_group and not format.grid
        fits = self.layout.span * self.largest_byte() * self.rounding.largest < 1 << 22  # in ROUNDER's low bits
        return self.arithmetic.any_start and format.bits >= 4 and plain and fits

    @property
    def total_shift(self) -> int:
        """The bits that are rounded off the total of one of several groups, so that it fits in 16.

        Only mixed activations need that, whose totals count in sixteenths of a usual unit and reach 17 times as far.
        """
        groups = self.layout.groups
        most = 17 * self.layout.span // groups * self.rounding.largest if self.decoder.mixes and groups > 1 else 0
        return (most // MOST_IN_16_BITS).bit_length()

    def inputs_of_sum(self, first_quad: Index, quads: int, pair: Index) -> list[Any]:
        """The inputs of some quads whose products go to one of a row's 16-bit sums."""
        count = self.arithmetic.products
        places = [(quad, count * pair + place) for quad in range(quads) for place in range(count)]
        return [self.decoder.input_of(first_quad + quad, place) for quad, place in places]

    def largest_byte(self, centre: int = 0) -> int:
        return max(abs(value + self.decoder.bias - centre) for value in self.decoder.value_range)

    @property
    def is_sound(self) -> bool:
        """Whether it keeps to the bounds above, for any weights and activations."""
        lowest, highest = (
            value + self.decoder.bias + 128 * self.arithmetic.signed for value in self.decoder.value_range
        )
        if lowest < 0 or highest > 255:
            return False
        if not self.stint:
            return self.layout.span * self.largest_byte() * self.rounding.largest < 1 << 31
        if self.quads_alike % self.stint:
            return False
        if self.weighs and any(len(self._groups_of(inputs)) > 1 for inputs in self._sums(self.quads_alike)):
            return False
        return self._fits(1, centre=0) and self._fits(self.stint, self.centre)

    def _sums(self, quads: int) -> list[list[int]]:
        """The inputs of each 16-bit sum of a span, if a sum takes so many quads."""
        pairs = range(4 // self.arithmetic.products)
        return [self.inputs_of_sum(at, quads, pair) for at in range(0, self.layout.span // 4, quads) for pair in pairs]

    def _groups_of(self, inputs: list[int]) -> set[int]:
        return {input // self.layout.format.group for input in inputs}

    def _fits(self, quads: int, centre: int) -> bool:
        def greatest_total(inputs: list[int]) -> int:
            taken = Counter(input // self.rounding.run for input in inputs)  # from each of the rounding's runs
            return sum(min(count * self.rounding.largest, self.rounding.largest_total) for count in taken.values())

        return self.largest_byte(centre) * max(map(greatest_total, self._sums(quads))) <= MOST_IN_16_BITS
