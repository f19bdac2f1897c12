"""Quantised weights as plain arrays, checked once on the way in."""

import copy
import operator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import reals
from .errors import TmacError
from .formats import SMALL_ENTRY, WHOLE_ROW, Format, Real, Zeros
from .grids import NO_GRID, Grid


class QuantizedWeights:
    """W = scales * (codes - zeros) + offsets.

    codes: (outputs, inputs) integers of `bits` bits.
    scales, offsets: (outputs, groups). The last group may be short. A `group_size` of -1 is the whole row.
    zeros: a number, or (outputs, groups).
    codebook: (2**bits,) values that stand in for the codes.
    order: a permutation of the inputs. Column j of `codes` multiplies input `order[j]`.
    sub_scales, sub_offsets: (outputs, groups) integers of `sub_bits` bits, signed if their dtype is. They multiply
        scales and offsets, which then have one column for every `super_group` inputs. With `sub_odd`, they are
        odd numbers, and `sub_bits` hold (n - 1) / 2.
    factors: (outputs,) reals that multiply each output's scales, which must then be 8-bit floats, as in NVFP4.
    grid: the runs of codes that are allowed, and perhaps values that stand in for the codes.

    `format` is the smallest format that holds these values exactly.
    """

    # From `quantize`, (outputs, 2): for each output, the sum of squares of its errors, and that of its dense weights.
    rounding: NDArray[np.float64] | None = None

    def __init__(
        self,
        codes: ArrayLike,
        scales: ArrayLike,
        bits: int,
        group_size: int,
        zeros: ArrayLike | None = 0,
        offsets: ArrayLike | None = None,
        codebook: ArrayLike | None = None,
        order: ArrayLike | None = None,
        *,
        sub_scales: ArrayLike | None = None,
        sub_offsets: ArrayLike | None = None,
        sub_bits: int = 8,
        super_group: int = 256,
        sub_odd: bool = False,
        grid: Grid = NO_GRID,
        factors: ArrayLike | None = None,
    ) -> None:
        shape = np.shape(codes)
        if len(shape) != 2 or 0 in shape:
            raise TmacError(f"codes have shape {shape}: they must be (outputs, inputs), with at least one of each")
        self.outputs, self.inputs = shape
        bits, group = _whole("bits", bits), _whole("group_size", group_size)
        group = WHOLE_ROW if group == -1 else group
        levels: dict[str, Any] = {}
        if sub_scales is not None:
            signed = np.asarray(sub_scales).dtype.kind == "i" and not sub_odd
            levels = {"super_group": super_group, "sub_bits": sub_bits, "sub_signed": signed, "sub_odd": sub_odd}
        if (sub_offsets is not None) != (sub_scales is not None and offsets is not None):
            raise TmacError("sub_offsets go with weights that have both sub_scales and offsets, and with no others")
        if not isinstance(grid, Grid) or (grid and not grid.entries):
            raise TmacError(f"grid must be a Grid with entries, not {grid!r}")
        outline = Format(bits, group, codebook=codebook is not None, grid=grid, **levels)
        per_group = self.outputs, outline.groups(self.inputs)
        per_scale = self.outputs, outline.scale_groups(self.inputs)

        self.codes = _integers("codes", codes, shape, 0, (1 << bits) - 1)
        self.scales = _reals("scales", scales, per_scale)
        self.offsets = None if offsets is None else _reals("offsets", offsets, per_scale)
        self.codebook = None if codebook is None else _reals("codebook", codebook, (1 << bits,))
        self.sub_scales, self.sub_offsets = (
            None if values is None else _integers(name, values, per_group, *outline.sub_range)
            for name, values in (("sub_scales", sub_scales), ("sub_offsets", sub_offsets))
        )
        self.factors = None if factors is None else _reals("factors", factors, (self.outputs,))
        if self.factors is not None and not reals.is_exact(self.scales, "e4m3"):
            raise TmacError("with factors, the scales must be E4M3 floats, and none negative")
        self.order = None if order is None else _permutation(order, self.inputs)
        zeros = 0 if zeros is None else zeros
        self.zeros: float | NDArray[np.float32] = (
            _reals("zeros", zeros, per_group) if np.ndim(zeros) else float(_reals("zeros", zeros, ()))
        )
        if outline.sub_odd and not self._has_odd_subs():
            raise TmacError("with sub_odd, every one of sub_scales and sub_offsets must be odd")
        if grid and (fault := grid.fault(self.codes, bits)):
            raise TmacError(f"these codes are not in the grid {grid.name}: {fault}")
        if grid.values and (isinstance(self.zeros, np.ndarray) or self.zeros):
            raise TmacError(f"the grid {grid.name} has values, so it takes no zero points")

        kind: Zeros = "constant"
        if isinstance(self.zeros, np.ndarray):
            kind = "integer" if _are_codes(self.zeros, bits) else "real"
        candidates: list[Real] = ["float16", "bfloat16", "float32"] if factors is None else ["e4m3"]
        if factors is None and np.asarray(scales).dtype.name == "bfloat16":
            candidates.insert(0, "bfloat16")  # so that all the layers of a model share one format
        real = next(real for real in candidates if self._is_exact(real, kind))
        self.format = replace(outline, zeros=kind, offsets=offsets is not None, real=real)
        if factors is not None and self._has_small_codebook():  # as NVFP4 has
            self.format = replace(self.format, small_codebook=True)

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.inputs

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def group_size(self) -> int:
        return self.format.group or self.inputs

    @property
    def error(self) -> float | None:
        """The NMSE against the dense weights, if `quantize` made these."""
        return None if self.rounding is None else rounding_error(self.rounding)

    def __repr__(self) -> str:
        return f"<QuantizedWeights {self.format}:{self.outputs}x{self.inputs}>"

    def dequantize(self) -> NDArray[np.float32]:
        """The weights as (outputs, inputs) floats, with the inputs in their original order."""
        group = np.arange(self.inputs) // self.group_size
        grid = self.format.grid
        values = np.array(grid.values, np.float32) / np.float32(grid.divisor) if grid.values else self.codebook
        dense = self.codes.astype(np.float32) if values is None else values[self.codes]
        dense -= self.zeros.take(group, 1) if isinstance(self.zeros, np.ndarray) else np.float32(self.zeros)
        scales = self.scales if self.factors is None else self.scales * self.factors[:, None]
        dense *= self._per_group(scales, self.sub_scales).take(group, 1)
        if self.offsets is not None:
            dense += self._per_group(self.offsets, self.sub_offsets).take(group, 1)
        return dense if self.order is None else dense.take(np.argsort(self.order), 1)

    def take(self, outputs: slice | NDArray[np.integer[Any]]) -> "QuantizedWeights":
        """Some of the outputs, in the same format."""
        part = copy.copy(self)
        for name in ("codes", "scales", "factors", "zeros", "offsets", "sub_scales", "sub_offsets", "rounding"):
            if isinstance(values := getattr(self, name), np.ndarray):
                setattr(part, name, np.ascontiguousarray(values[outputs]))
        part.outputs = len(part.codes)
        return part

    def fits(self, other: Format) -> bool:
        """Whether `other` holds these weights exactly."""
        own = self.format
        if (
            (other.bits, other.codebook, other.super_group) != (own.bits, own.codebook, own.super_group)
            or min(other.group or self.inputs, self.inputs) != min(self.group_size, self.inputs)
            or (other.small_codebook and not self._has_small_codebook())
            or (own.offsets and not other.offsets)
            or (self.factors is not None and not other.factors)
            or (other.grid.values, other.grid.divisor) != (own.grid.values, own.grid.divisor)
        ):
            return False
        lowest, highest = other.sub_range
        subs = [values for values in (self.sub_scales, self.sub_offsets) if values is not None]
        zeros = np.asarray(self.zeros)
        return (
            all(lowest <= int(values.min()) and int(values.max()) <= highest for values in subs)
            and (other.zeros != "constant" or zeros.min() == zeros.max())
            and (other.zeros != "integer" or _are_codes(zeros, own.bits))
            and self._is_exact(other.real, other.zeros)
            and (not other.sub_odd or self._has_odd_subs())
            and (other.grid in (NO_GRID, own.grid) or not other.grid.fault(self.codes, own.bits))
        )

    def _has_small_codebook(self) -> bool:
        return self.codebook is not None and bool(np.abs(self.codebook).max() <= SMALL_ENTRY)

    def _has_odd_subs(self) -> bool:
        return all((values & 1).all() for values in (self.sub_scales, self.sub_offsets) if values is not None)

    def _is_exact(self, real: Real, zeros: Zeros) -> bool:
        stored = self.scales, self.offsets, np.atleast_1d(self.zeros) if zeros == "real" else None
        return all(reals.is_exact(values, real) for values in stored if values is not None)

    def _per_group(self, values: NDArray[np.float32], sub: NDArray[Any] | None) -> NDArray[np.float32]:
        if sub is None:
            return values
        owner = np.arange(sub.shape[1]) * self.group_size // self.format.super_group
        return values.take(owner, 1) * sub.astype(np.float32)


def rounding_error(rounding: NDArray[np.float64]) -> float:
    """The NMSE of some rows of `QuantizedWeights.rounding`, taken together."""
    errors, squares = rounding.sum(0)
    return float(errors / squares) if squares else 0.0


def as_floats(name: str, values: ArrayLike) -> NDArray[np.float32]:
    """Any array of real numbers as contiguous, aligned float32. A torch tensor will do, wherever it is."""
    if hasattr(values, "detach"):
        tensor: Any = values
        values = (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
    array = np.asarray(values)
    if array.dtype.kind not in "fiu" and array.dtype.name != "bfloat16":
        raise TmacError(f"{name} must be real numbers, not {array.dtype}")
    with np.errstate(over="ignore"):
        return np.require(array, np.float32, ["C", "A", "E"])


def _whole(name: str, value: int) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TmacError(f"{name} must be an integer, not {value!r}") from None


def _check_shape(name: str, array: NDArray[Any], shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise TmacError(f"the shape of {name} is {array.shape}, but these codes, bits and groups need {shape}")


def _reals(name: str, values: ArrayLike, shape: tuple[int, ...]) -> NDArray[np.float32]:
    array = as_floats(name, values)
    _check_shape(name, array, shape)
    if not np.isfinite(array).all():
        raise TmacError(f"there is a NaN or an infinity in {name}")
    return array


def _integers(name: str, values: ArrayLike, shape: tuple[int, ...], lowest: int, highest: int) -> NDArray[Any]:
    array = np.asarray(values)
    if array.dtype.kind not in "iub":
        raise TmacError(f"{name} must be integers, not {array.dtype}; `quantize` turns dense weights into codes")
    _check_shape(name, array, shape)
    least, greatest = int(array.min()), int(array.max())
    if least < lowest or greatest > highest:
        raise TmacError(f"{name} run from {least} to {greatest}, outside their bits' range, {lowest} to {highest}")
    return np.require(array, np.int8 if lowest < 0 else np.uint8, ["C", "E"])


def _permutation(order: ArrayLike, inputs: int) -> NDArray[np.int32]:
    array = np.asarray(order)
    if array.dtype.kind not in "iu" or array.ndim != 1 or not np.array_equal(np.sort(array), np.arange(inputs)):
        raise TmacError(f"order must list each of the inputs, 0 to {inputs - 1}, once")
    return array.astype(np.int32)


def _are_codes(values: NDArray[Any], bits: int) -> bool:
    return bool(values.min() >= 0 and values.max() < 1 << bits and (values == np.rint(values)).all())
