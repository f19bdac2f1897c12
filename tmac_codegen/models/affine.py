"""Zero points and group indices. Several formats store them in full even when they are constant, or in order."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..runtime import Format, QuantizedWeights, TmacError
from ..runtime.formats import WHOLE_ROW, Zeros
from .tensors import REALS

Rows = Callable[[int, int], NDArray[Any]]  # for the outputs from start to stop


def outline(bits: int, group_size: int) -> Format:
    """A format with these bits and groups. In configs, a group of -1 is the whole row."""
    return Format(bits, WHOLE_ROW if group_size == -1 else group_size)


def decoder(
    format: Format, dtype: str, outputs: int, codes: Rows, scales: Rows, zeros: Rows, order: NDArray[np.intp] | None
) -> tuple[Format, Callable[[int, int], QuantizedWeights]]:
    """A layer's whole format and its `decode`, from its outline, its scales' type and a reader of each field."""
    kind, constant = _classify_zeros(zeros(0, outputs), format.bits)

    def decode(start: int, stop: int) -> QuantizedWeights:
        ordered = codes(start, stop) if order is None else codes(start, stop).take(order, 1)
        points = zeros(start, stop) if constant is None else constant
        return QuantizedWeights(ordered, scales(start, stop), format.bits, format.group, points, order=order)

    return replace(format, zeros=kind, real=REALS[dtype]), decode


def _classify_zeros(zeros: NDArray[Any], bits: int) -> tuple[Zeros, float | None]:
    """The cheapest kind of zero point that holds a whole layer's, and its value if it is a constant."""
    if not np.isfinite(zeros).all():
        raise TmacError("there is a NaN or an infinity in its zero points")
    least, greatest = float(zeros.min()), float(zeros.max())
    if least == greatest:
        return "constant", least
    whole = zeros.dtype.kind in "iu" or bool((zeros == np.rint(zeros)).all())
    return "integer" if whole and least >= 0 and greatest < 1 << bits else "real", None


def input_order(group_of_input: NDArray[Any], format: Format) -> NDArray[np.intp] | None:
    """The permutation that brings each group's inputs together, or None if they are together already."""
    inputs = len(group_of_input)
    size = format.group or inputs
    in_order = np.arange(inputs) // size
    if np.array_equal(group_of_input, in_order):
        return None
    order = np.argsort(group_of_input, kind="stable")
    if not np.array_equal(group_of_input[order], in_order):
        raise TmacError(f"its g_idx does not share the {inputs} inputs among groups of {size}")
    return order
