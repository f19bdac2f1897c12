"""Cuts a batch into stretches, each a whole number of one kernel's tiles. The C driver only looks the cuts up."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from .contents import Choice, Entry


def left_over(batch: int, tile: int, first_tile: Callable[[int], int]) -> int:
    """The tokens that a kernel with this tile leaves of a batch. `first_tile` gives the one that a batch starts with.

    Besides the remainder, it leaves its last whole tile if the two together start with another: 13 may be 4 + 4 + 5.
    """
    count, remainder = divmod(batch, tile)
    if remainder and count > 1 and first_tile(tile + remainder) != tile:
        return tile + remainder
    return remainder


def driver_choices(entry: Entry, choices: Sequence[Choice]) -> list[tuple[Choice, list[int]]]:
    """A plan's choices as the driver takes them, each with `left_over` for the batches from one tile up to three.

    None starts below its own tile, so the plainest kernel is added for any batches that are then without one.
    """

    def least_batch(choice: Choice) -> int:
        return 1 if choice.elastic else choice.knobs["tokens"]

    first, *rest = choices
    listed = [replace(first, batch=least_batch(first))]
    listed += [replace(choice, batch=max(choice.batch, least_batch(choice))) for choice in rest]
    if listed[0].batch > 1:
        plainest = entry.kernel(first).plainest.knobs
        assert plainest
        listed.insert(0, replace(first, batch=1, knobs=plainest.but(panel=first.knobs["panel"])))

    def first_tile(batch: int) -> int:
        return next(choice.knobs["tokens"] for choice in reversed(listed) if choice.batch <= batch)

    return [
        (choice, [left_over(batch, tile, first_tile) for batch in range(tile, 3 * tile)])
        for choice, tile in zip(listed, map(least_batch, listed), strict=True)
    ]
