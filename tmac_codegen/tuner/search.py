"""Chooses which knobs to try next. It neither builds nor times anything."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import xgboost

from ..knobs import Knobs, Problem

Observation = tuple[Problem, Knobs, float | None]  # time as a share of the heuristic's, or None for a failure

_FEWEST_TO_LEARN_FROM = 8
_FAILED = math.log(2)  # also the cap on a slow trial: how slow the slow ones are doesn't matter
_TREES = {"max_depth": 4, "eta": 0.15, "subsample": 0.8, "colsample_bynode": 0.7, "min_child_weight": 2, "nthread": 1}


class Search:
    """Gradient-boosted trees predict the logarithm of each point's time, from this problem's trials and others'."""

    def __init__(
        self, problem: Problem, space: Sequence[Knobs], earlier: Iterable[Observation] = (), seed: int = 0
    ) -> None:
        self._problem, self._space, self._random = problem, space, np.random.default_rng(seed)
        self._features = np.array([_features(problem, knobs) for knobs in space])
        self._untried = dict(zip(space, range(len(space)), strict=True))
        self._rows: list[tuple[list[float], float, float]] = []
        for observation in earlier:
            self.observe(*observation)

    def observe(self, problem: Problem, knobs: Knobs, ratio: float | None) -> None:
        own = problem == self._problem
        if own:
            self._untried.pop(knobs, None)
        self._rows.append((_features(problem, knobs), min(math.log(ratio), _FAILED) if ratio else _FAILED, own))

    def propose(self, count: int) -> list[tuple[Knobs, float | None]]:
        """Untried knobs, each with its predicted ratio. None are left when the space is spent."""
        untried = np.fromiter(self._untried.values(), int)
        if len(self._rows) < _FEWEST_TO_LEARN_FROM or not len(untried):
            return [(self._space[index], None) for index in self._random.permutation(untried)[:count]]
        features, labels, own = map(np.array, zip(*self._rows, strict=True))
        # Other problems' trials together count for no more than twenty of this one's.
        weights = np.where(own, 1, min(0.5, 20 / max(1, (~own).sum())))
        candidates = xgboost.DMatrix(self._features[untried], nthread=1)
        proposals: list[tuple[Knobs, float | None]] = []
        taken = np.zeros(len(untried), bool)
        for _ in range(min(count, len(untried))):
            # Each proposal is the favourite of a model fitted to a resampling of the trials. The models agree
            # where the evidence is strong and differ where it is thin, so the search explores just there.
            resampled = weights * self._random.exponential(size=len(weights))
            data = xgboost.DMatrix(features, labels, weight=resampled, nthread=1)
            model = xgboost.train(_TREES | {"seed": int(self._random.integers(1 << 31))}, data, 40)
            predicted = model.predict(candidates)
            best = np.argmin(np.where(taken, np.inf, predicted + self._random.normal(0, 1e-3, len(untried))))
            taken[best] = True
            proposals.append((self._space[untried[best]], math.exp(predicted[best])))
        return proposals


def _features(problem: Problem, knobs: Knobs) -> list[float]:
    workload, format = problem.workload, problem.workload.format
    shape = workload.outputs, workload.inputs, problem.batch, problem.threads
    return [*knobs.values(), *shape, format.bits, format.group or workload.inputs, format.super_group]
