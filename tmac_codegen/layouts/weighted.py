"""Weighted planes: a grid's values as sums of bits, so that lookup can multiply them.

    value  =  least  +  Σ plane   weight[plane] · bit[plane]

Plain codes have the weights 1, 2 and 4. IQ2's ±8, ±25 and ±43 have 18, 35 and 33, from a least of -43.
"""

import functools
from collections.abc import Iterator

from ..runtime.errors import TmacError
from ..runtime.formats import Format
from ..runtime.layout import Planes, subset_sums

# Heavy planes would overflow a 16-bit sum. So a sum takes fewer inputs, down to SHORTEST_SUM, and those are rounded
# to a mean magnitude of at most MEAN. A table's own limit, on four of them, is nearly always the tighter one.
SHORTEST_SUM, MEAN = 16, 47
WIDEST = 65535 // (SHORTEST_SUM * MEAN + SHORTEST_SUM // 2)  # range of values


@functools.cache
def weighted_planes(format: Format) -> Planes | None:
    """None for a format whose codes are their own values."""
    grid, count = format.grid, 1 << format.bits
    if not grid.values:
        return None
    if grid.flag_run > 1:
        raise TmacError(f"{format.label} has no kernel on planes, which would store a shared flag for every code")
    flags = (0, count // 2) if grid.flag_run else (0,)
    used = sorted({level | flag for entry in grid.entries for level in entry for flag in flags})
    least = min(grid.values[code] for code in used)
    code_of = {grid.values[code] - least: code for code in used}
    found = (Planes(weights, least, ()) for weights in _weights(set(code_of), (), format.bits))
    planes = next((each for each in found if reach(each) <= WIDEST), None)
    if not planes or len(code_of) < len(used):
        raise TmacError(
            f"{format.label} has no kernel on planes: its values must all differ, lie within ±{WIDEST // 2}, "
            f"and be sums of {format.bits} weighted bits"
        )
    unused = (code for code in range(count) if code not in used)
    codes = (code_of.pop(total) if total in code_of else next(unused) for total in subset_sums(planes.weights))
    return planes._replace(codes=tuple(codes))


def _weights(wanted: set[int], chosen: tuple[int, ...], count: int) -> Iterator[tuple[int, ...]]:
    """Each further weight makes the least of the wanted sums that the chosen ones can't."""
    sums = set(subset_sums(chosen))
    if wanted <= sums:
        yield chosen + (0,) * (count - len(chosen))
    elif len(chosen) < count:
        missing = min(wanted - sums)
        for rest in sorted(each for each in sums if each < missing):
            yield from _weights(wanted, (*chosen, missing - rest), count)


def reach(planes: Planes) -> int:
    """The range that an input's term needs for each unit of its activation, whether the sum is signed or not."""
    return max(sum(planes.weights), -2 * planes.least, 2 * (planes.least + sum(planes.weights)))


def longest_sum(planes: Planes, most: int) -> int:
    """The inputs that a 16-bit sum may take, up to `most`."""
    lengths = (SHORTEST_SUM << doublings for doublings in range(4))
    return min(most, max(length for length in lengths if reach(planes) * (length * MEAN + length // 2) < 1 << 16))
