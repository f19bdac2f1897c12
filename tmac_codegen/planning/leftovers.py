"""Extra kernels for small batches that are no multiple of the usual tile of tokens.

Each tile decodes the weights again, so 5 tokens cost more as 4 + 1 than as one tile of 5. Where a schedule has an
elastic kernel, which stops after the batch's last token, that kernel takes every small batch.

Otherwise a kernel for every size would take too long to compile. The plan gains only the few sizes that do most to keep
the estimated time per token from rising with the batch, and lists the tile that each small batch starts with.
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
from .stretches import left_over

MOST_ADDED = 3  # kernels in a plan
TOLERATED_RISE = 1.05
_WORTH_A_CHANGE = 0.98  # another tile must cost less than this share of the usual one
_PRICE = 0.002  # of each kernel, in `excess`: it equals a rise of 4% at a batch of 20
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
    """A choice whose tile is the whole batch, with the heuristic's knobs if untuned, or else the nearest valid ones."""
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
    """The tile that each batch from 1 starts with: its `usual` one, another that is `held`, or one of few `offered`."""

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
    """Each batch's first tile, and the estimated cost of all its tiles."""
    firsts: list[Tile] = []
    costs = [0.0]

    def cost(batch: int, tile: Tile) -> float:
        if tile.elastic:
            return _tile_cost(batch + batch % 2)
        if batch < tile.tokens:
            return math.inf
        left = left_over(batch, tile.tokens, lambda smaller: firsts[smaller - 1].tokens)
        # The range's own tile was preferred to any wider one, so a wider one is costed as no better for each token.
        like = min(tile.tokens, usual[batch - 1].tokens)
        return (batch - left) * _tile_cost(like) / like + costs[left]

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
