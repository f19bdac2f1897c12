"""What a CPU's byte products take and give. `accumulation.py` has what follows from that."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Arithmetic:
    sum_bits: int = 32  # of the sums that products are added to. With 16, each quad is spread over several sums.
    signed: bool = False  # whether it reads the expanded codes as signed bytes
    any_start: bool = False  # whether a sum starts from any number as cheaply as from zero
    products: int = 2  # how many neighbouring products of a quad go to the same 16-bit sum: 1 or 2
    short_exponents: bool = False  # whether E8M0 scales are decoded in 16 bits, twice as many to a vector
