"""Rounds dense weights to a format. `fitting` finds each group's grid, and this keeps it to what the format stores."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..runtime import reals
from ..runtime.errors import TmacError
from ..runtime.formats import Format
from ..runtime.weights import QuantizedWeights, as_floats
from .fitting import Grid, Groups, Levels, Reals, best, ratio

_TERNARY = {"TQ1_0", "TQ2_0", "Q2_0"}  # GGUF types whose zero point is 1, not 2
_TRITS = Format.parse("w2g256-ternary").grid
_IQ4_FORMATS = Format.parse("IQ4_NL"), Format.parse("IQ4_XS")
_IQ4_CODEBOOK = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # as GGUF defines it
_WEIGHTS_AT_ONCE = 1 << 16  # the search passes over them many times, so they should stay in cache

Fields = dict[str, NDArray[Any]]  # arguments of QuantizedWeights


def quantize(dense: ArrayLike, format: str | Format, *, search: bool = True) -> QuantizedWeights:
    """Rounds (outputs, inputs) floats, in an array or a torch tensor, to `format`.

    It searches for the scales that leave the least error. Without `search`, which is several times quicker,
    they follow from each group's extremes.
    """
    ternary = str(format).upper() in _TERNARY
    format = Format.parse(format)
    if format.codebook and format not in _IQ4_FORMATS:
        raise TmacError(
            f"{format.label} has a codebook, and `quantize` knows only that of IQ4_NL and IQ4_XS: "
            "pass yours to QuantizedWeights"
        )
    if format.sub_odd or (format.grid and format != Format(2, format.group, real=format.real, grid=_TRITS)):
        raise TmacError(
            f"`quantize` can't search a grid, as {format.label} needs: pass your own codes to QuantizedWeights"
        )
    if format.real_bits == 8:
        raise TmacError(
            f"`quantize` chooses no 8-bit scales, as {format.label} needs: pass your own to QuantizedWeights"
        )
    ternary |= bool(format.grid)
    values = as_floats("dense weights", dense)
    if values.ndim != 2 or not values.size:
        raise TmacError(f"dense weights have shape {values.shape}: they must be (outputs, inputs), and not empty")
    if not np.isfinite(values).all():
        raise TmacError("there is a NaN or an infinity in the dense weights")

    levels = Levels(_IQ4_CODEBOOK if format.codebook else tuple(range(3 if ternary else 1 << format.bits)))
    zero = 0 if format.offsets or format.codebook else 1 if ternary else format.middle
    rounder, rows = _Rounder(format, levels, zero, search), max(1, _WEIGHTS_AT_ONCE // values.shape[1])
    chunks = [slice(start, start + rows) for start in range(0, len(values), rows)]
    with np.errstate(over="ignore", invalid="ignore"):  # a grid that overflows is never the best
        parts = [rounder.fields(values[part]) for part in chunks]
    rounder.require_scales_to_fit()
    fields: dict[str, Any] = {"zeros": zero} | {name: np.vstack([part[name] for part in parts]) for name in parts[0]}
    weights = QuantizedWeights(
        bits=format.bits,
        group_size=format.group,
        codebook=levels.values if format.codebook else None,
        sub_bits=format.sub_bits,
        super_group=format.super_group,
        **fields,
    )
    weights.format = format  # even where these values happen to fit a smaller one
    weights.rounding = np.empty((len(values), 2))
    for part in chunks:
        exact = values[part].astype(np.float64)
        misses = exact - weights.take(part).dequantize()
        weights.rounding[part] = np.stack([np.square(misses).sum(1), np.square(exact).sum(1)], 1)
    return weights


@dataclass
class _Rounder:
    format: Format
    levels: Levels
    zero: float  # where the format has one for the whole matrix
    search: bool
    largest_scale: float = 0.0  # or offset, of those that were wanted so far

    def fields(self, rows: NDArray[np.float32]) -> Fields:
        format, inputs = self.format, rows.shape[1]
        groups = Groups(rows, min(format.group or inputs, inputs), self.levels)
        wanted = self._wanted(groups)
        if format.super_group:
            grid, fields = self._in_two_levels(groups, wanted[-1], len(rows))
        else:
            self._note(wanted[0].scale, wanted[0].offset if format.offsets else wanted[0].scale)
            stored = [self._in_one_level(grid) for grid in wanted]
            grid = best((grid, groups.error(grid)) for grid in stored) if self.search else stored[0]
            fields = {"scales": grid.scale} | ({"offsets": grid.offset} if format.offsets else {})
        if format.zeros != "constant":
            fields["zeros"] = grid.zero
        return {name: values.reshape(len(rows), -1) for name, values in fields.items()} | {"codes": groups.codes(grid)}

    def require_scales_to_fit(self) -> None:
        real, largest = self.format.real, self.largest_scale
        # Below 2**-20, float16 keeps fewer than four bits of a scale.
        if not np.isfinite(self._real(np.array([largest]))).all() or (real == "float16" and 0 < largest < 2**-20):
            raise TmacError(
                f"these weights need scales near {largest:.3g}, which {real} can't hold: end the format's name in -f32"
            )

    def _wanted(self, groups: Groups) -> list[Grid]:
        """The plain grid and then the search's, both before their reals are rounded."""
        format, low, high = self.format, groups.low, groups.high
        highest_offset: float | None = None
        starts: Iterator[Grid]
        if format.zeros != "constant" or (format.offsets and format.super_group):  # zero must be in range
            starts = groups.spanning_starts(np.minimum(low, 0), np.maximum(high, 0))
            if format.zeros == "integer":
                starts = map(self._with_zero_point, starts)
            else:
                highest_offset = 0
        elif format.offsets:
            starts, highest_offset = groups.spanning_starts(low, high), np.inf
        elif format.bits == 1 and not format.super_group:  # the codes are the signs, so this can't be bettered
            return [Grid(2 * groups.mean_magnitude(), np.full_like(low, self.zero), np.zeros_like(low))]
        else:
            symmetric = self.levels.values[0] + self.levels.values[-1] == 2 * self.zero
            signed = not symmetric and (format.sub_signed or not format.super_group)
            starts = groups.centred_starts(self.zero, signed)
        plain = next(starts)
        grids = [plain, groups.search([plain, *starts], highest_offset)] if self.search else [plain]
        return [self._with_zero_point(grid) for grid in grids] if format.zeros == "real" else grids

    def _with_zero_point(self, grid: Grid) -> Grid:
        """A zero point in place of the offset."""
        zero = ratio(-grid.offset, grid.scale).clip(0, self.levels.values[-1])
        zero = np.rint(zero) if self.format.zeros == "integer" else self._real(zero)
        return Grid(grid.scale, zero, np.zeros_like(zero))

    def _in_one_level(self, grid: Grid) -> Grid:
        return Grid(self._real(grid.scale), grid.zero, self._real(grid.offset))

    def _in_two_levels(self, groups: Groups, wanted: Grid, rows: int) -> tuple[Grid, Fields]:
        """Each scale and offset becomes a whole multiple of its super-group's unit: the one below it, or above."""
        scales, scale_unit = self._units(wanted.scale, rows)
        offsets, offset_unit = self._units(wanted.offset, rows)
        grids = []
        for scale in self._multiples(wanted.scale, scale_unit):
            if self.format.offsets:  # the offset follows the scale, so that the middle of the grid stays put
                centred = wanted.offset + (wanted.scale - scale) * np.float32(self.levels.values[-1] / 2)
                grids += [Grid(scale, wanted.zero, offset) for offset in self._multiples(centred, offset_unit)]
            else:
                grids.append(Grid(scale, wanted.zero, wanted.offset))
        grid = best((grid, groups.error(grid)) for grid in grids) if self.search else grids[0]
        whole = np.int8 if self.format.sub_signed else np.uint8
        fields = {"scales": scales, "sub_scales": np.rint(ratio(grid.scale, scale_unit)).astype(whole)}
        if self.format.offsets:
            fields |= {"offsets": offsets, "sub_offsets": np.rint(ratio(grid.offset, offset_unit)).astype(whole)}
        return grid, fields

    def _units(self, wanted: Reals, rows: int) -> tuple[Reals, Reals]:
        """The real of each super-group, and the same for each of its groups."""
        count, (lowest, highest) = self.format.super_group // self.format.group, self.format.sub_range
        by_row = wanted.reshape(rows, -1)
        starts = np.arange(0, by_row.shape[1], count)
        low, high = np.minimum.reduceat(by_row, starts, 1), np.maximum.reduceat(by_row, starts, 1)
        units = np.where(high > -low, high, low) / np.float32(lowest or highest)
        self._note(units)
        units = self._real(units)
        return units, units.take(np.arange(by_row.shape[1]) // count, 1).ravel()

    def _multiples(self, wanted: Reals, unit: Reals) -> list[Reals]:
        """The nearest that can be stored, and the nearest on the other side."""
        exact = ratio(wanted, unit)
        nearest = np.rint(exact)
        return [unit * sub.clip(*self.format.sub_range) for sub in (nearest, nearest + np.sign(exact - nearest))]

    def _note(self, *wanted: Reals) -> None:
        self.largest_scale = float(np.max([self.largest_scale, *(np.abs(values).max() for values in wanted)]))

    def _real(self, values: Reals) -> Reals:
        return reals.rounded(values, self.format.real)
