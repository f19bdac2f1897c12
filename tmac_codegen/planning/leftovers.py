"""Tiles for the batches that a range's own tile doesn't divide.

Each tile expands the codes afresh, so 5 tokens cost more as 4 + 1 than as one tile. Where a kernel goes through its
tile two tokens at a time, an elastic one like it takes each small batch whole.

Elsewhere, a kernel for every size would take too long to compile. A plan therefore gains the few sizes that do most to
keep the time for each token from rising with the batch, by the estimate in `_tile_cost`, and says which tile each small
batch starts with.
"""

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..knobs import Problem
from .contents import Choice
from .kernels import Kernel
from .registry import Lineup

MOST_ADDED = 3  # kernels in a plan
TOLERATED_RISE = 1.05
_WORTH_A_CHANGE = 0.98  # of the cost with the range's own tile
_PRICE = 0.002  # of a kernel: it must spare a batch of 20 a rise of 4%, or the like
LARGEST_TILE = 64  # that an untuned plan may hold, and whose leftovers are planned


class Tile(NamedTuple):
    schedule: str
    tokens: int
    elastic: bool = False


def with_leftovers(ranges: Sequence[Choice], problem: Problem, rivals: Lineup, tuned: Collection[int]) -> list[Choice]:
    """`ranges`, with a choice for each batch below two of their largest tiles. A `tuned` batch keeps its knobs."""
    usual = _usual(ranges, problem, rivals, tuned)
    end = len(usual)
    kernels: dict[Tile, Choice] = {}
    for choice in ranges:
        if choice in usual and choice.schedule.accepts(replace(problem, batch=end), choice.knobs):
            kernels.setdefault(_tile(choice), choice)
    held = tuple(kernels)
    for tokens, choice in enumerate(usual[: end - 1], 1):
        is_served = choice.elastic or Tile(choice.schedule.name, tokens) in held
        if not is_served and (found := _resized(choice, replace(problem, batch=tokens))):
            kernels[_tile(found)] = found

    while True:
        offered = tuple(tile for tile in kernels if tile not in held)
        firsts = first_tiles(tuple(map(_tile, usual)), held, offered, frozenset(tuned))
        broken = [tile for tile in offered if tile in firsts and not _builds(kernels[tile], rivals)]
        if not broken:
            break
        del kernels[broken[0]]
    small = [
        replace(choice if first == _tile(choice) else kernels[first], batch=batch)
        for batch, (choice, first) in enumerate(zip(usual, firsts, strict=True), 1)
    ]
    return [*small[:-1], replace(usual[-1], batch=end), *(choice for choice in ranges if choice.batch > end)]


def _usual(ranges: Sequence[Choice], problem: Problem, rivals: Lineup, tuned: Collection[int]) -> list[Choice]:
    """For each small batch from 1, its range's choice or an elastic one like it. The last is never elastic."""
    widened = {choice: wide for choice in ranges if (wide := elastic(choice, problem, rivals))}
    largest = min(max(choice.knobs["tokens"] for choice in ranges), LARGEST_TILE)
    end = max([2 * largest, *(wide.knobs["tokens"] for wide in widened.values())])
    usual = [[choice for choice in ranges if choice.batch <= batch][-1] for batch in range(1, end + 1)]
    for batch, choice in enumerate(usual[:-1], 1):
        is_own_tile = batch in tuned and batch == choice.knobs["tokens"]
        if choice in widened and batch <= widened[choice].knobs["tokens"] and not is_own_tile:
            usual[batch - 1] = widened[choice]
    return usual


def _tile(choice: Choice) -> Tile:
    return Tile(choice.schedule.name, choice.knobs["tokens"], choice.elastic)


def elastic(choice: Choice, problem: Problem, rivals: Lineup) -> Choice | None:
    """The same knobs with the widest tile that they allow. One tile has no use for blocking over inputs."""
    schedule, prompt = choice.schedule, replace(problem, batch=LARGEST_TILE)
    if not schedule.is_elastic(choice.knobs):
        return None
    unblocked = choice.knobs.but(panel_inputs=0) if "panel_inputs" in choice.knobs else choice.knobs
    for tokens in sorted((count for count in schedule.knobs["tokens"] if count > choice.batch), reverse=True):
        wide = replace(choice, knobs=unblocked.but(tokens=tokens), elastic=True)
        if schedule.accepts(prompt, wide.knobs) and schedule.is_elastic(wide.knobs) and _builds(wide, rivals):
            return wide
    return None


def _resized(choice: Choice, problem: Problem) -> Choice | None:
    """One tile for the whole batch: the heuristic's if it has one and nothing was tuned, or the nearest knobs."""
    schedule, tokens = choice.schedule, problem.batch
    if tokens not in schedule.knobs["tokens"]:
        return None
    untuned = schedule.untuned(problem)
    wanted = untuned if choice.origin.startswith("heuristic") and untuned["tokens"] == tokens else choice.knobs
    knobs = schedule.points(problem).nearest(wanted, tokens=tokens)
    return replace(choice, knobs=knobs) if knobs else None


def _builds(choice: Choice, rivals: Lineup) -> bool:
    return Kernel(rivals.target, choice.schedule, rivals.layout, choice.knobs, elastic=choice.elastic).builds


@functools.lru_cache(256)
def first_tiles(
    usual: tuple[Tile, ...], held: tuple[Tile, ...], offered: tuple[Tile, ...], tuned: frozenset[int]
) -> list[Tile]:
    """For each batch from 1, given its `usual` tile. The plan already holds some tiles, and may add some on offer."""

    def excess(tiles: tuple[Tile, ...]) -> float:
        each = [cost / batch for batch, cost in enumerate(_cut(usual, tiles, tuned)[1], 1)]
        rises = (now / least for now, least in zip(each, itertools.accumulate(each, min), strict=True))
        # Small batches are the common ones.
        felt = sum(max(0, rise - TOLERATED_RISE) / batch for batch, rise in enumerate(rises, 1))
        return felt + _PRICE * len(tiles)

    for _ in range(MOST_ADDED):
        held = min([held, *((*held, tile) for tile in offered)], key=excess)
    return _cut(usual, held, tuned)[0]


def _cut(usual: Sequence[Tile], tiles: Sequence[Tile], tuned: Collection[int]) -> tuple[list[Tile], list[float]]:
    """Each batch's first tile, and its whole cost as the driver's `next_stretch` would cut it."""
    firsts: list[Tile] = []
    costs = [0.0]

    def cost(batch: int, tile: Tile) -> float:
        if tile.elastic:
            return _tile_cost(batch + batch % 2)
        count, over = divmod(batch, tile.tokens)
        if not count:
            return math.inf
        if over and count > 1 and firsts[tile.tokens + over - 1].tokens != tile.tokens:
            count -= 1
        # A tile may be wider than its range's own, but that one was chosen, so this is taken to be no better.
        like = min(tile.tokens, usual[batch - 1].tokens)
        return count * tile.tokens * _tile_cost(like) / like + costs[batch - count * tile.tokens]

    for batch, own in enumerate(usual, 1):
        options = {own: cost(batch, own) * _WORTH_A_CHANGE}
        if batch % own.tokens and batch not in tuned and not own.elastic:  # another family's costs can't be compared
            widest_first = sorted((tile for tile in tiles if tile.schedule == own.schedule), reverse=True)
            options |= {tile: round(cost(batch, tile), 6) for tile in widest_first if tile != own}
        firsts.append(min(options, key=options.__getitem__))
        costs.append(cost(batch, firsts[-1]))
    return firsts, costs[1:]


def _tile_cost(tokens: int) -> float:
    """Expanding or indexing the codes costs about as much as two tokens do, and a narrow tile hides less latency."""
    return 2 + tokens + 0.5 / tokens
