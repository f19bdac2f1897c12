"""Sample weights, their exact product with activations, and the check of a kernel against it."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gguf.quants import IQ4_NL, MXFP4
from numpy.typing import NDArray

from ..quantizing import quantize
from ..runtime import reals
from ..runtime.formats import Format
from ..runtime.weights import QuantizedWeights
from . import Workload

TOLERANCE = 1.2e-4  # Gaussian weights and activations give about 5e-5
SMALL_TOLERANCE = 1e-3  # with few outputs or inputs, the error of a right kernel scatters widely
_DISTINCT_ROWS = 229  # a prime, so that a row that lands in the wrong place gives a wrong answer


def product(weights: QuantizedWeights, x: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(x, np.float64) @ weights.dequantize().astype(np.float64).T


def nmse(y: NDArray[Any], exact: NDArray[np.float64]) -> float:
    """Infinite where `y` is not finite."""
    error = float(np.sum((y.astype(np.float64) - exact) ** 2) / np.sum(exact**2))
    return error if math.isfinite(error) else math.inf


def grid_codes(format: Format, outputs: int, inputs: int, random: np.random.Generator) -> NDArray[np.uint8]:
    """Entries and flags of the format's grid, all equally likely."""
    grid = format.grid
    padded = inputs + -inputs % max(grid.run, grid.flag_run)
    flags = random.integers(0, 2, (outputs, padded // (grid.flag_run or padded)), np.uint8)
    return grid.codes(random.integers(0, len(grid.entries), (outputs, padded // grid.run)), flags, format.bits)[
        :, :inputs
    ]


def _random_weights(format: Format, outputs: int, inputs: int, random: np.random.Generator) -> QuantizedWeights:
    """For the formats that `quantize` refuses. Every scale is within a few times of the others."""
    shape = outputs, inputs + -inputs % 8
    codes = grid_codes(format, *shape, random) if format.grid else random.integers(0, 1 << format.bits, shape, np.uint8)
    if format.grid.flag_run == 1:  # some of ggml's types hold only an even number of flags in each eight
        odd = np.bitwise_xor.reduce(codes.reshape(outputs, -1, 8), 2) & np.uint8(1 << format.bits - 1)
        codes[:, 7::8] ^= odd
    per_group, per_scale = (outputs, format.groups(inputs)), (outputs, format.scale_groups(inputs))

    def real() -> NDArray[np.float32]:
        return reals.rounded(random.uniform(0.02, 0.04, per_scale), format.real)

    def sub() -> NDArray[Any]:
        highest = format.sub_range[1]
        values = random.integers(highest // 3, highest, per_group, endpoint=True) | format.sub_odd
        return values.astype(np.int8 if format.sub_signed else np.uint8)

    zero = format.fixed_zero
    if zero is None:
        zero = round(float(format.grid.levels.mean())) if format.grid else 1 << format.bits - 1
    weights = QuantizedWeights(
        codes[:, :inputs],
        real(),
        format.bits,
        format.group,
        zero if format.zeros == "constant" else np.full(per_group, zero),
        real() if format.offsets else None,
        sub_scales=sub() if format.super_group else None,
        sub_offsets=sub() if format.super_group and format.offsets else None,
        sub_bits=format.sub_bits,
        super_group=format.super_group,
        sub_odd=format.sub_odd,
        grid=format.grid,
        factors=np.full(outputs, 0.5) if format.factors else None,  # as in GGUF
    )
    weights.format = format
    return weights


class Wrong(Exception):
    """A kernel gave a wrong answer."""


class Verdict(NamedTuple):
    nmse: float
    passed: bool

    def allowing(self, manifest: Mapping[str, Any]) -> "Verdict":
        """For a bundle that may hold a lossy schedule."""
        return Verdict(self.nmse, self.passed or self.nmse <= manifest.get("lossy", 0))


class Sample:
    """Gaussian weights of any size, quick to make and to multiply exactly because their rows repeat."""

    def __init__(self, workload: Workload, seed: int = 0, format_name: str | None = None, top_code: int = 255) -> None:
        self._random = np.random.default_rng(seed)
        dense = self._random.standard_normal((min(workload.outputs, _DISTINCT_ROWS), workload.inputs), np.float32)
        format = workload.format
        if format.grid or format.real_bits == 8 or format.small_codebook:
            self._distinct = _random_weights(format, len(dense), workload.inputs, self._random)
        else:
            affine = replace(format, codebook=False) if format.codebook else format_name or format
            self._distinct = quantize(dense * np.float32(0.02), affine, search=False)
        if format.codebook:  # any will do, and these are ones that peers can run too
            values = MXFP4.kvalues if format.real_bits == 8 or format.small_codebook else IQ4_NL.kvalues
            self._distinct.codebook = np.array(values[:: 16 >> format.bits], np.float32)
            self._distinct.format = format
            if format.zeros == "constant":
                self._distinct.zeros = 0.0
        np.minimum(self._distinct.codes, top_code, out=self._distinct.codes)
        self._rows = np.arange(workload.outputs) % len(dense)
        self.weights = self._distinct.take(self._rows)

    def activations(self, batch: int) -> NDArray[np.float32]:
        return self._random.standard_normal((batch, self.weights.inputs), np.float32)

    @functools.cached_property
    def _dense(self) -> tuple[NDArray[np.float64], NDArray[Any]]:
        """The distinct rows, and for each input the sum of all its weights' squares."""
        dense = self._distinct.dequantize().astype(np.float64)
        return dense, np.bincount(self._rows) @ np.square(dense)

    def judge(self, x: NDArray[Any]) -> Callable[[NDArray[np.float32]], Verdict]:
        """A function that judges outputs for these activations."""
        dense, squares = self._dense
        x = x.astype(np.float64)
        exact = (x @ dense.T)[:, self._rows]
        # Errors are set against the outputs' expected size, which a few of them can't upset by cancelling.
        expected = np.square(x).sum(0) @ squares
        # A right kernel's error scatters, as it has only so many outputs, and so many spans that each set a unit.
        scatter = math.sqrt((2 / len(dense) + 8 / dense.shape[1]) / max(1, len(x)))
        tolerance = TOLERANCE * (1 + 3 * scatter) if min(dense.shape) >= 128 else SMALL_TOLERANCE

        def verdict(y: NDArray[np.float32]) -> Verdict:
            error = float(np.sum((y - exact) ** 2) / expected)
            return Verdict(error if math.isfinite(error) else math.inf, error <= tolerance)

        return verdict
