"""Attention, one tile of keys at a time.

    y  =  Σ key  softmax(logits) · values,      logits  =  cap · tanh(q · keys / cap)  +  bias

A row's state is the greatest logit so far, `top`, and two sums that are relative to it: `total`, of its weights, and
`out`, of its weighted values. Each tile updates them, and in the end y = out / total. Logits are in powers of two: the
driver multiplies q, the cap and the bias by log₂e. A bias of -∞ hides a key, whatever its score is.
"""

from abc import ABC, abstractmethod

import numpy as np
from tvm import te, tirx

from ..definition import Definition, axis, size
from ..rounding import ROUNDER
from ..types import Expr
from .operands import Matrix, Operands, Tile

POINTERS = "queries", "keys", "values", "keys_starts", "values_starts", "bias", "state", "keys_ahead", "values_ahead"
_FAINTEST = -60.0  # Smaller weights are 0, which keeps denormal numbers out of the products.
_TWO_TO = np.polynomial.Chebyshev.interpolate(np.exp2, 4, (-0.5, 0.5)).convert(kind=np.polynomial.Polynomial).coef


class Products(ABC):
    """The two matrix products, in some kind of numbers."""

    def __init__(self, given: Operands) -> None:
        self.given, self.tile = given, given.tile

    @abstractmethod
    def scores(self) -> Matrix:
        """(row, key)  ->  Σ channel  q · keys"""

    @abstractmethod
    def mixed(self, weights: Matrix) -> Matrix:
        """(row, channel)  ->  Σ key  weights · values"""


def attend(tile: Tile, kind: type[Products]) -> Definition:
    given = Operands(tile)
    products, rows, channels = kind(given), (tile.rows,), tile.cache.values.size
    cap, has_bias = te.var("cap", "float32"), size("has_bias")
    old_top, old_total = given.given("state", "old_top", rows), given.given("state", "old_total", rows)
    old_outs, old_out = given.by_row("state", "old_out", channels)
    (_, bias), scores = given.by_row("bias", "bias", tile.keys), products.scores()

    def logit(row: Expr, key: Expr) -> Expr:
        capped = tirx.if_then_else(cap > 0, cap * tanh(scores(row, key) * (1 / cap)), scores(row, key))
        biased = tirx.Select(bias(row, key) == -np.inf, bias(row, key), capped + bias(row, key))
        return tirx.if_then_else(has_bias > 0, biased, capped)

    key, again = axis(tile.keys, "key"), axis(tile.keys, "key")
    _, logits = given.stage("logits", "key", tile.keys, logit)
    peak = te.compute(rows, lambda row: te.max(logits(row, key), key), "peak")
    highest = te.compute(rows, lambda row: tirx.max(old_top[row], peak[row]), "highest")
    shrink = te.compute(rows, lambda row: two_to(old_top[row] - highest[row]), "shrink")
    _, weights = given.stage("weights", "key", tile.keys, lambda row, key: two_to(logits(row, key) - highest[row]))
    added = te.compute(rows, lambda row: te.sum(weights(row, again), again), "added")
    mixed = products.mixed(weights)

    total = te.compute(rows, lambda row: old_total[row] * shrink[row] + added[row], "total")
    out, _ = given.stage("out", "channel", channels, lambda row, at: old_out(row, at) * shrink[row] + mixed(row, at))
    top = te.compute(rows, lambda row: highest[row], "top")
    for old, new in ((old_total, total), (old_outs, out), (old_top, top)):
        given.overwrite(old, new)
    return given.definition(POINTERS, [size("keys_step"), size("values_step"), has_bias, cap])


def two_to(x: Expr) -> Expr:
    """2**x within 4e-6 of itself, for x up to 0. NaN stays NaN."""
    exponent = tirx.reinterpret("int32", x + (ROUNDER + 127))  # of the nearest power of two, in its low bits
    fraction = x - (tirx.reinterpret("float32", exponent) - (ROUNDER + 127))
    series: Expr = tirx.const(_TWO_TO[-1], "float32")
    for coefficient in _TWO_TO[-2::-1]:
        series = series * fraction + float(coefficient)
    whole = tirx.reinterpret("float32", exponent << 23)
    return tirx.Select(x < _FAINTEST, 0.0, series * whole)


def tanh(x: Expr) -> Expr:
    size = 2 / (1 + two_to(tirx.abs(x) * float(-2 / np.log(2)))) - 1
    return tirx.Select(x < 0, -size, size)
