"""Attention's products in 16-bit integers, which some CPUs multiply at twice the rate of floats.

Each query, key and value is scaled to a length of 32,700, and rounded. Every element then fits 16 bits, and by the
Cauchy-Schwarz inequality every score fits 32. A score is off by about |q| · |key| / 80,000, whatever the channels'
sizes, so the driver gives a tile to the products in floats where those lengths are too great.

A row's weights are multiplied by their values' lengths, and scaled to a sum of 32,700, so the second product fits too.
"""

from collections.abc import Callable

from tvm import te, tirx

from ..definition import Definition, axis
from ..dot import times
from ..rounding import ROUNDER
from ..types import Expr, Tensor
from .floats import PREPARING
from .operands import Matrix, Operands, Tile
from .softmax import Products

LENGTH = 32700.0
_SHORTEST = 1e-18  # Squares underflow below it. `library/c/attention.c` knows this number too.
_LIGHTEST = 1e-30  # of a row's weights together, so that its inverse is finite


def _rounded(value: Expr) -> Expr:
    """The nearest integer is in its low 16 bits."""
    return tirx.reinterpret("int32", value + ROUNDER)


def _in_pairs(name: str, count: int, lanes: int, value: Callable[[Expr, Expr], Expr]) -> Tensor:
    """The stage `name[pair, lane, input]`: `value(2 · pair + input, lane)`, rounded."""
    whole = te.compute((count, lanes), lambda index, lane: _rounded(value(index, lane)), f"{name}_whole")
    return te.compute(
        (count // 2, lanes, 2), lambda pair, lane, input: whole[2 * pair + input, lane].astype("int16"), name
    )


def _lengths(name: str, count: int, size: int, value: Callable[[Expr, Expr], Expr]) -> tuple[Tensor, Tensor]:
    """The lengths of some vectors, and the factors that scale them. NaN stays NaN."""
    channel = axis(size, "channel")
    squares = te.compute(
        (count,), lambda at: te.sum(value(at, channel) * value(at, channel), channel), f"{name}_squares"
    )
    lengths = te.compute((count,), lambda at: tirx.sqrt(squares[at]) + _SHORTEST, f"{name}_lengths")
    return lengths, te.compute((count,), lambda at: LENGTH / lengths[at], f"{name}_factors")


def round_queries(tile: Tile) -> Definition:
    given, size = Operands(tile), tile.cache.keys.size
    _, q = given.by_row("queries", "q", size)
    lengths, factors = _lengths("q", tile.rows, size, q)
    given.store("rounded", lengths)
    given.store("rounded", _in_pairs("q_shorts", size, tile.rows, lambda channel, row: q(row, channel) * factors[row]))
    return given.definition(("queries", "rounded"))


def round_tile(tile: Tile) -> Definition:
    given, cache = Operands(tile), tile.cache
    keys, values = given.cached("keys", cache.keys), given.cached("values", cache.values)
    key_lengths, key_factors = _lengths("keys", tile.keys, cache.keys.size, lambda *at: keys[at])
    value_lengths, value_factors = _lengths("values", tile.keys, cache.values.size, lambda *at: values[at])

    def key_short(key: Expr, channel: Expr) -> Expr:
        return _rounded(keys[key, channel] * key_factors[key]).astype("int16")

    def scaled_value(key: Expr, channel: Expr) -> Expr:
        return values[key, channel] * value_factors[key]

    given.store("prepared", key_lengths)
    given.store("prepared", value_lengths)
    given.store("prepared", te.compute(keys.shape, key_short, "keys_shorts"))
    given.store("prepared", _in_pairs("values_shorts", tile.keys, cache.values.size, scaled_value))
    return given.definition(PREPARING)


class FromShorts(Products):
    """`queries` points to what `round_queries` left, and `keys` to what `round_tile` did."""

    def __init__(self, given: Operands) -> None:
        super().__init__(given)
        rows, keys, cache = self.tile.rows, self.tile.keys, self.tile.cache
        self._q_lengths = given.given("queries", "q_lengths", (rows,))
        self._q = given.given("queries", "q_shorts", (cache.keys.size // 2, rows, 2), "int16")
        self._key_lengths = given.given("keys", "keys_lengths", (keys,))
        self._value_lengths = given.given("keys", "values_lengths", (keys,))
        self._keys = given.given("keys", "keys_shorts", (keys, cache.keys.size // 2, 2), "int16")
        self._values = given.given("keys", "values_shorts", (keys // 2, cache.values.size, 2), "int16")

    def scores(self) -> Matrix:
        pair, input = axis(self.tile.cache.keys.size // 2, "pair"), axis(2, "input")

        def product(row: Expr, key: Expr) -> Expr:
            return te.sum(times(self._q[pair, row, input], self._keys[key, pair, input], signed=False), [pair, input])

        _, whole = self.given.stage("scores", "key", self.tile.keys, product)
        return lambda row, key: (
            whole(row, key).astype("float32") * (self._q_lengths[row] * LENGTH**-2) * self._key_lengths[key]
        )

    def mixed(self, weights: Matrix) -> Matrix:
        rows, keys = self.tile.rows, self.tile.keys
        key, pair, input = axis(keys, "key"), axis(keys // 2, "pair"), axis(2, "input")

        def heavy(row: Expr, key: Expr) -> Expr:
            return weights(row, key) * self._value_lengths[key]

        def product(row: Expr, channel: Expr) -> Expr:
            return te.sum(
                times(shorts[pair, row, input], self._values[pair, channel, input], signed=False), [pair, input]
            )

        mass = te.compute((rows,), lambda row: te.sum(heavy(row, key), key), "mass")
        factors = te.compute((rows,), lambda row: LENGTH / (mass[row] + _LIGHTEST), "factors")
        shorts = _in_pairs("weights_shorts", keys, rows, lambda key, row: heavy(row, key) * factors[row])
        _, whole = self.given.stage("mixed", "channel", self.tile.cache.values.size, product)
        return lambda row, channel: whole(row, channel).astype("float32") * ((mass[row] + _LIGHTEST) * LENGTH**-2)
