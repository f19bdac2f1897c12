"""The accumulations that a CPU allows for a layout. `definitions/accumulation.py` derives their terms and bounds.

    plain     Every layout that the CPU can multiply at all has this one.
    centred   Signed bytes have their zero point taken off, so that no group's sum needs a base.
    fused     16-bit sums are corrected, or multiplied by their sub-scales, as they are widened.

The last two spend more on each weight to spend less on each token, which only a batch repays.
"""

import functools
from dataclasses import replace

from ..definitions.accumulation import MOST_IN_16_BITS, Accumulation
from ..definitions.decoder import Decoding
from ..definitions.rounding import Rounding, zero_in_base
from ..layouts.fields import SLAB
from .machine import Dot

BYTES = Rounding(1, 127)
BY_PAIRS = Rounding(2, 63)  # coarser, so that two products with whole bytes fit in 16 bits
SHORTS = Rounding(1, 4095)
SELDOM_REACHED = 80  # by the mean of two neighbours, where the largest activation is 127


@functools.cache
def plans(decoder: Decoding, dot: Dot) -> dict[str, Accumulation]:
    """By name. Each is sound."""
    plain = _plain(decoder, dot)
    found = {"plain": plain, "centred": plain and _centred(plain), "fused": _fused(decoder, dot, plain)}
    return {name: plan for name, plan in found.items() if plan}


def _plain(decoder: Decoding, dot: Dot) -> Accumulation | None:
    """In bytes with the finest rounding that fits, or else in 16-bit numbers."""
    layout = decoder.layout
    decoder = _biased(replace(decoder, folded=decoder.can_fold and layout.groups > 1), dot)
    in_bytes = Accumulation(decoder, dot.arithmetic, BYTES)
    if dot.arithmetic.sum_bits == 32:
        return _if_sound(in_bytes)
    in_shorts = None
    if dot.multiply_shorts and not decoder.folded:
        # Where a span has several groups, their totals of q are kept in 16 bits.
        in_shorts = _if_sound(replace(in_bytes, shorts=True, rounding=SHORTS if layout.span <= SLAB else BYTES))
    # Weights of 8 bits in short groups are so exact that coarser activations would be most of a model's error.
    is_exacting = layout.format.bits == 8 and layout.span <= SLAB and in_shorts
    by_pairs = None if is_exacting else _longest(replace(in_bytes, rounding=BY_PAIRS))
    finest = _longest(in_bytes)
    return (finest and _doubled(finest)) or by_pairs or in_shorts


def _doubled(plan: Accumulation) -> Accumulation:
    """With stints twice as long, if those need only a limit on the mean of two activations that is seldom reached."""
    limit = (MOST_IN_16_BITS // (2 * plan.stint * plan.largest_byte()) - 1) // 2  # two roundings add 1
    if not SELDOM_REACHED <= limit < BYTES.limit:
        return plan
    return _if_sound(replace(plan, rounding=Rounding(2, limit, cap=BYTES.limit), stint=2 * plan.stint)) or plan


def _centred(plain: Accumulation) -> Accumulation | None:
    zero = int(plain.layout.format.fixed_zero or 0)
    if not (plain.arithmetic.signed and zero and plain.sums_in_span > 1):
        return None
    return _if_sound(replace(plain, decoder=replace(plain.decoder, bias=-zero)))


def _fused(decoder: Decoding, dot: Dot, plain: Accumulation | None) -> Accumulation | None:
    if not dot.fused_widen:
        return None
    if decoder.layout.groups > 1 and (weighed := _weighed(_biased(decoder, dot), dot)):
        return weighed
    # A correction alone trades a multiplication for an addition, which pays only in a long span of one-quad stints.
    if plain and plain.stint == 1 and plain.layout.span > SLAB:
        return _longest(replace(plain, centre=(plain.largest_byte() + 1) // 2))
    return None


def _weighed(decoder: Decoding, dot: Dot) -> Accumulation | None:
    """The correction takes off the zero point, since there is no later place for that."""
    plan = Accumulation(decoder, dot.arithmetic, BYTES, centre=zero_in_base(decoder.layout, decoder.bias), weighs=True)
    usual = _longest(plan)
    if not usual:
        return _longest(replace(plan, rounding=BY_PAIRS))
    # Where a sum takes whole runs of four activations, a limit on their mean, which they seldom reach, doubles a stint.
    limit = (MOST_IN_16_BITS // (2 * plan.largest_byte(plan.centre)) - 2) // 4  # four roundings add 2
    if BY_PAIRS.limit <= limit < BYTES.limit:
        limited = _longest(replace(plan, rounding=Rounding(4, limit, cap=BYTES.limit)))
        if limited and limited.stint > usual.stint:
            return limited
    return usual


def _biased(decoder: Decoding, dot: Dot) -> Decoding:
    lowest, highest = decoder.value_range
    return replace(decoder, bias=min(0, 127 - highest) if dot.arithmetic.signed else -lowest)


def _if_sound(plan: Accumulation) -> Accumulation | None:
    return plan if plan.is_sound else None


def _longest(plan: Accumulation) -> Accumulation | None:
    """With the longest stint that is sound, if any is."""
    return next(filter(_if_sound, (replace(plan, stint=stint) for stint in (8, 4, 2, 1))), None)
