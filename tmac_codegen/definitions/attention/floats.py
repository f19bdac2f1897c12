"""Attention's products in float32. A few rows read the cache itself, and a prompt a tile that was widened once."""

from tvm import te

from ..definition import Definition, axis
from ..types import Tensor
from .operands import Matrix, Operands, Tile
from .softmax import Products

PREPARING = (
    "keys",
    "values",
    "keys_starts",
    "values_starts",
    "prepared",
)  # the pointers of a kernel that prepares a tile


class FromCache(Products):
    def rows_of(self, name: str) -> Tensor:
        return self.given.cached(name, getattr(self.tile.cache, name))

    def scores(self) -> Matrix:
        size = self.tile.cache.keys.size
        (_, q), keys, channel = self.given.by_row("queries", "q", size), self.rows_of("keys"), axis(size, "channel")

        return self.given.stage(
            "scores", "key", self.tile.keys, lambda row, key: te.sum(q(row, channel) * keys[key, channel], channel)
        )[1]

    def mixed(self, weights: Matrix) -> Matrix:
        values, key, size = self.rows_of("values"), axis(self.tile.keys, "key"), self.tile.cache.values.size
        return self.given.stage(
            "mixed", "channel", size, lambda row, channel: te.sum(weights(row, key) * values[key, channel], key)
        )[1]


class FromFloats(FromCache):
    """`keys` points to what `widen` left."""

    def rows_of(self, name: str) -> Tensor:
        return self.given.given("keys", name, (self.tile.keys, getattr(self.tile.cache, name).size))


def widen(tile: Tile) -> Definition:
    given = Operands(tile)
    given.store("prepared", given.cached("keys", tile.cache.keys))
    given.store("prepared", given.cached("values", tile.cache.values))
    return given.definition(PREPARING)
