"""Interleaved timing, so that the machine's noise falls on all alike."""

import random
import time
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray


def turns(runs: int, rounds: int) -> list[list[int]]:
    """Each round's order. It is shuffled, so that no run always follows the same other."""
    shuffler = random.Random(0)
    return [shuffler.sample(range(runs), runs) for _ in range(rounds)]


def time_in_turn(
    runs: Sequence[Callable[[], object]], rounds: int, before: Callable[[int], object] = lambda index: None
) -> NDArray[np.float64]:
    """(runs, rounds) seconds."""
    seconds = np.empty((len(runs), rounds))
    for round_, order in enumerate(turns(len(runs), rounds)):
        for index in order:
            before(index)
            start = time.perf_counter()
            runs[index]()
            seconds[index, round_] = time.perf_counter() - start
    return seconds


def steady(seconds: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each run's time: the first run's median, times the median of its ratio to the first within a round."""
    return np.asarray(np.median(seconds / seconds[0], axis=1) * np.median(seconds[0]))


def in_order_of_runs(seconds: NDArray[np.float64], order: NDArray[np.int64]) -> NDArray[np.float64]:
    """(runs, rounds), from seconds that are laid out as `turns` is."""
    return np.take_along_axis(seconds, order.argsort(1), 1).T
