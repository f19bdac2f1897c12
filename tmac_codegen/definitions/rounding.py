"""Activations become whole multiples q of a `unit`, one unit for each span. This is the kernels' only error."""

from collections.abc import Callable
from typing import NamedTuple

from tvm import te, tirx

from .definition import Expr, Tensor, axis

TINIEST = 2.0**-149
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000  # adding it leaves the nearest integer in a float's low bits


class Rounded(NamedTuple):
    q: Tensor  # (spans, span) int32
    unit: Tensor  # (spans,), and not finite where an activation isn't


def run_mean(value: Callable[[Expr], Expr], i: Expr, run: int) -> Expr:
    """The mean magnitude of the `run` activations around `i`, as bits: NaN > infinity > all else."""
    sizes = [tirx.abs(value(i // run * run + j)) * (1 / run) for j in range(run)]
    while len(sizes) > 1:
        sizes = [first + second for first, second in zip(sizes[::2], sizes[1::2], strict=True)]
    return tirx.reinterpret("int32", sizes[0])


def rounded(x: Tensor, run: int, limit: int) -> Rounded:
    """Takes the finest unit at which no run of `run` activations has a mean magnitude over `limit` units."""
    spans, span = x.shape
    i = axis(span, "i")

    def unit_of(s: Expr) -> Expr:  # rounded up, so that a denormal unit still keeps q in range
        return tirx.Select(peak[s] == 0, 0.0, tirx.reinterpret("float32", peak[s]) / limit + TINIEST)

    def nearest(s: Expr, i: Expr) -> Expr:
        ratio = x[s, i] / tirx.Select(quantum[s] == 0, 1.0, quantum[s])
        return tirx.reinterpret("int32", ratio + ROUNDER) - ROUNDER_BITS

    mean = te.compute((spans, span), lambda s, i: run_mean(lambda at: x[s, at], i, run), "mean")
    peak = te.compute((spans,), lambda s: te.max(mean[s, i], i), "peak")
    quantum = te.compute((spans,), unit_of, "quantum")
    return Rounded(te.compute((spans, span), nearest, "q"), te.compute((spans,), lambda s: quantum[s], "unit"))
