"""The search for each group's scale, zero point and offset: those that leave the least weighted squared error.

Rounding between a group's extremes wastes levels on them, and takes no notice of where the other weights fall. So
several grids near that one are tried. Each gives codes, and least squares then gives the best grid for those codes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[Any]  # one for each group

# How many steps past the outermost level a group's extreme weight may lie.
_OVERHANGS = (0.0, -0.9, -0.6, -0.3, 0.3, 0.6, 0.9)
_PAIRED_OVERHANGS = (0.0, -0.4, 0.4)  # each is tried at the low end with each at the high end
# Where a group has many weights to a level, it pays to give up its extremes for much finer steps.
_CROWDED, _SHRINKS = 4, (0.85, 0.7, 0.55, 0.4)
_POLISHES = 2
# A squared miss counts for 1 + _EMPHASIS * (weight / its group's root mean square)**2. Models lean on their large
# weights: with no emphasis, Q4_0's weights come closer and yet its perplexity rises. With fewer levels than 16,
# emphasis did harm.
_EMPHASIS, _LEVELS_FOR_EMPHASIS = 0.25, 16
_LONG_GROUP = 256  # along a longer one, numpy is quicker than across the groups


class Grid(NamedTuple):
    """The weights that a group can hold: `scale * (level - zero) + offset`."""

    scale: Reals
    zero: Reals
    offset: Reals


@dataclass(frozen=True)
class Levels:
    """What the codes stand for, rising: themselves, or a codebook's entries."""

    values: tuple[int, ...]

    def nearest(self, positions: Reals) -> Reals:
        lowest, highest = self.values[0], self.values[-1]
        inside = positions.clip(lowest, highest)
        if highest - lowest + 1 == len(self.values):
            return np.asarray(np.rint(inside, out=inside))
        return np.asarray(self._by_halves.take((2 * (inside - lowest)).astype(np.intp), mode="clip"))

    def codes(self, levels: Reals) -> NDArray[np.uint8]:
        return (levels if self.values[0] == 0 else np.searchsorted(self.values, levels)).astype(np.uint8)

    @cached_property
    def _by_halves(self) -> Reals:
        """The nearest level to each half of a unit. Levels are whole, so it changes only between halves."""
        values = np.array(self.values, np.float32)
        centres = np.arange(values[0], values[-1] + 0.5, 0.5) + 0.25
        return np.asarray(values[np.abs(centres[:, None] - values).argmin(1)])


class Groups:
    """Some rows of dense weights. A group is a column of `values`, so that numpy works along many groups at once."""

    def __init__(self, rows: NDArray[np.float32], size: int, levels: Levels) -> None:
        self.levels, self._shape, self._size = levels, rows.shape, size
        short = -rows.shape[1] % size
        # A short last group is filled with its last weight, which leaves its extremes as they are.
        self.values = self._columns(np.pad(rows, ((0, 0), (0, short)), "edge"))
        self._present = self._columns(np.pad(np.ones_like(rows), ((0, 0), (0, short))))
        self.low, self.high = self.values.min(0), self.values.max(0)

    def mean_magnitude(self) -> Reals:
        return _dot(np.abs(self.values), self._present / self._present.sum(0))

    @cached_property
    def _stress(self) -> Reals:
        """What each weight's miss is multiplied by before it is squared."""
        if len(self.levels.values) < _LEVELS_FOR_EMPHASIS:
            return self._present
        squares = np.square(ratio(self.values, np.maximum(self.high, -self.low))) * self._present
        relative = ratio(squares, squares.sum(0) / self._present.sum(0))
        return np.asarray(np.sqrt(self._present + _EMPHASIS * relative))

    @cached_property
    def _total_stress(self) -> Reals:
        return _dot(self._stress, self._stress)

    def codes(self, grid: Grid) -> NDArray[np.uint8]:
        """As rows again."""
        codes = self.levels.codes(self.levels.nearest(self._positions(grid)))
        return codes.T.reshape(self._shape[0], -1)[:, : self._shape[1]]

    def error(self, grid: Grid) -> Reals:
        """The sum of stressed squares that rounding to a grid leaves."""
        misses = self._round(grid)[1]
        error = _dot(misses, misses) * np.square(grid.scale, dtype=np.float64)
        if not grid.scale.all():  # such a grid has one point, the offset
            flat = (self.values - grid.offset).astype(np.float64) * self._stress
            error = np.where(grid.scale == 0, _dot(flat, flat), error)
        return np.asarray(error)

    def refit(self, grid: Grid, highest_offset: float | None) -> tuple[Grid, Reals]:
        """The best grid for the codes that `grid` gives, and its error. With no `highest_offset`, the offset stays."""
        levels, misses = self._round(grid)
        levels -= grid.zero
        levels *= self._stress
        # The misses are regressed on the levels, both in steps: `tilt` corrects the scale, and `lift` the offset.
        along, squares = _dot(levels, misses), _dot(levels, levels)
        if highest_offset is None:
            tilt, offset = ratio(along, squares), grid.offset
            gain = tilt * along
        else:
            total, missed = _dot(levels, self._stress), _dot(misses, self._stress)
            lift = ratio(squares * missed - total * along, squares * self._total_stress - total * total)
            lift = np.where(grid.offset + lift * grid.scale > highest_offset, ratio(-grid.offset, grid.scale), lift)
            tilt, offset = ratio(along - lift * total, squares), grid.offset + lift * grid.scale
            gain = tilt * (along - lift * total) + lift * (2 * missed - lift * self._total_stress)
        error = (_dot(misses, misses) - gain) * np.square(grid.scale, dtype=np.float64)
        return Grid(grid.scale * (1 + tilt), grid.zero, offset), error

    def search(self, starts: Iterable[Grid], highest_offset: float | None = None) -> Grid:
        grid = best(self.refit(start, highest_offset) for start in starts)
        for _ in range(_POLISHES):
            grid = self.refit(grid, highest_offset)[0]
        return grid

    def centred_starts(self, zero: float, signed: bool) -> Iterator[Grid]:
        """Grids with a fixed zero point and no offset. The first holds the extreme weight exactly.

        There are more levels below the zero point than above. A `signed` scale can turn either side to the extreme.
        """
        below, above = self.levels.values[0] - zero, self.levels.values[-1] - zero
        extreme = np.where(self.high > -self.low, self.high, self.low)
        zeros, offsets = np.full_like(extreme, zero), np.zeros_like(extreme)
        ends = [(extreme, below), (extreme, above)] if signed else [(np.abs(extreme), above or below)]
        for weight, level in (end for end in ends if end[1]):
            step = np.sign(level) * (self.levels.values[1] - self.levels.values[0])
            for reach in [level + step * over for over in _OVERHANGS] + [level / by for by in self._shrinks()]:
                if reach * level > 0:
                    yield Grid(weight / np.float32(reach), zeros, offsets)

    def spanning_starts(self, low: Reals, high: Reals) -> Iterator[Grid]:
        """Grids with an offset. The first runs from `low` to `high` exactly."""
        top = self.levels.values[-1]
        overhangs = [(under, over) for under in _PAIRED_OVERHANGS for over in _PAIRED_OVERHANGS]
        overhangs += [(top * (1 / by - 1) / 2,) * 2 for by in self._shrinks()]
        for under, over in overhangs:
            scale = (high - low) / np.float32(top + under + over)
            yield Grid(scale, np.zeros_like(low), low + np.float32(under) * scale)

    def _shrinks(self) -> tuple[float, ...]:
        return _SHRINKS if self._size > _CROWDED * len(self.levels.values) else ()

    def _positions(self, grid: Grid) -> Reals:
        """Where the weights lie among the levels."""
        positions = (self.values - grid.offset) / np.where(grid.scale == 0, np.float32(np.inf), grid.scale)
        positions += grid.zero
        return np.asarray(positions)

    def _round(self, grid: Grid) -> tuple[Reals, Reals]:
        """Each weight's nearest level, and by how many steps that misses it."""
        positions = self._positions(grid)
        levels = self.levels.nearest(positions)
        positions -= levels
        positions *= self._stress
        return levels, positions

    def _columns(self, rows: Reals) -> Reals:
        columns = rows.reshape(-1, self._size).T
        return np.ascontiguousarray(columns) if self._size <= _LONG_GROUP else columns


def best(scored: Iterable[tuple[Grid, Reals]]) -> Grid:
    """For each group, the grid with the least error. The earlier wins a tie."""
    (kept, least), *others = scored
    for grid, error in others:
        better = error < least
        kept = Grid(*(np.where(better, new, old) for new, old in zip(grid, kept, strict=True)))
        least = np.where(better, error, least)
    return kept


def ratio(above: Reals, below: Reals) -> Reals:
    """0 where `below` is."""
    return np.asarray(above / np.where(below == 0, np.float32(np.inf), below))


def _dot(first: Reals, second: Reals) -> Reals:
    return np.asarray(np.einsum("ij,ij->j", first, second))
