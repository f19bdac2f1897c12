"""Chooses which candidates to try next. It neither builds nor times anything."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from random import Random
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..knobs import AnyProblem, Space
from ..runtime.errors import TmacError
from ..schedule import Tunable
from .building import Candidate
from .features import NEAR, features, likeness

_FEWEST_TO_LEARN_FROM, _MOST_TO_LEARN_FROM = 8, 1500
_FAILED = math.log(2)  # also the cap on a slow trial: how slow the slow ones are doesn't matter
_TREES = {"max_depth": 3, "eta": 0.25, "subsample": 0.8, "colsample_bynode": 0.5, "min_child_weight": 0.5, "nthread": 1}
_DRAWN, _LEADERS, _AROUND_EACH = 256, 3, 48  # candidates that each round's models choose among
_CURIOSITY = 1  # the bonus for an untried value, in standard deviations of the faster half of the trials
_OTHERS_WEIGH = 30  # other problems' trials together count for no more than so many of this one's


def load_xgboost() -> ModuleType:
    """Its wheels leave OpenMP's runtime to the system, and macOS has none."""
    try:
        import xgboost
    except ValueError as error:  # XGBoostError, which can't be imported either
        raise TmacError(
            "tuning needs XGBoost, whose library could not be loaded. It needs OpenMP's runtime: "
            "run `brew install libomp` on macOS, or install the Visual C++ Redistributable on Windows"
        ) from error
    module: ModuleType = xgboost
    return module


class _Trial(NamedTuple):
    problem: AnyProblem
    candidate: Candidate
    features: dict[str, float]
    label: float
    likeness: float  # of its problem to the one being searched


class Search:
    """Gradient-boosted trees predict the logarithm of a candidate's time, from this problem's trials and others'.

    One model serves all the schedules. It chooses among a fresh sample of their spaces, and of points near the best.
    """

    def __init__(self, problem: AnyProblem, spaces: Mapping[Tunable[Any], Space], rows: int, seed: int = 0) -> None:
        self._problem, self._spaces, self._rows = problem, spaces, rows
        self._sampling, self._random = Random(seed), np.random.default_rng(seed)
        self._tried: set[Candidate] = set()
        self._trials: list[_Trial] = []

    def observe(self, problem: AnyProblem, candidate: Candidate, ratio: float | None) -> None:
        """`ratio` is its time as a share of the heuristic's, or None for a failure."""
        if problem == self._problem:
            self._tried.add(candidate)
        label = min(math.log(ratio), _FAILED) if ratio else _FAILED
        known = features(problem, candidate, self._rows)
        self._trials.append(_Trial(problem, candidate, known, label, likeness(problem, self._problem)))

    def propose(self, count: int, among: Collection[Tunable[Any]]) -> dict[Candidate, float | None]:
        """Untried candidates, each with its predicted ratio. None are left when the spaces are spent."""
        trials = sorted(self._trials, key=lambda trial: trial.likeness)[-_MOST_TO_LEARN_FROM:]  # then the latest
        near, anywhere = self._near(among, trials), self._anywhere(among)
        pool = self._untried([*near, *anywhere])
        if len(trials) < _FEWEST_TO_LEARN_FROM or not pool:
            # Most of a space is far slower than the heuristic, so three guesses in four are made near what is known.
            guesses = [*self._some(near, count - count // 4), *self._some(anywhere, count), *pool]
            return dict.fromkeys(self._untried(guesses)[:count])
        names = sorted({name for trial in trials for name in trial.features})
        known, labels = _table([trial.features for trial in trials], names), [trial.label for trial in trials]
        unknown = _table([features(self._problem, candidate, self._rows) for candidate in pool], names)
        weights = np.array([trial.likeness for trial in trials])
        others = weights < 1
        weights[others] *= min(1, _OTHERS_WEIGH / max(1, weights[others].sum()))
        xgboost = load_xgboost()
        data, asked = xgboost.DMatrix(known, labels, nthread=1), xgboost.DMatrix(unknown, nthread=1)
        proposals: dict[Candidate, float | None] = {}
        taken = np.zeros(len(pool), bool)
        seen = Counter(each for trial in trials if trial.likeness >= NEAR for each in trial.candidate.knobs.items())
        bonus = _CURIOSITY * np.std(sorted(labels)[: len(labels) // 2])
        for _ in range(min(count, len(pool))):
            # Each proposal is the favourite of a model fitted to a resampling of the trials. The models agree
            # where the evidence is strong and differ where it is thin, so the search explores just there.
            data.set_weight(weights * self._random.exponential(size=len(weights)))
            model = xgboost.train(_TREES | {"seed": int(self._random.integers(1 << 31))}, data, 40)
            predicted = model.predict(asked)
            # Trees say nothing of a value that they have never seen, so each such value earns a candidate a bonus.
            novelty = np.array([sum(1 / (1 + seen[each]) ** 2 for each in one.knobs.items()) for one in pool])
            score = predicted - bonus * novelty + self._random.normal(0, 1e-3, len(pool))
            best = np.argmin(np.where(taken, np.inf, score))
            taken[best] = True
            seen.update(pool[best].knobs.items())
            proposals[pool[best]] = math.exp(predicted[best])
        return proposals

    def _anywhere(self, among: Collection[Tunable[Any]]) -> list[Candidate]:
        count = _DRAWN + len(self._tried)
        return [Candidate(each, knobs) for each in among for knobs in self._spaces[each].sample(count, self._sampling)]

    def _near(self, among: Collection[Tunable[Any]], trials: Sequence[_Trial]) -> list[Candidate]:
        """Around each heuristic, this problem's best trials, and the best of all that are like it."""
        found: list[Candidate] = []
        ranked = sorted((trial for trial in trials if trial.likeness >= NEAR), key=lambda trial: trial.label)
        for schedule in (each for each in among if self._spaces[each].listed is None):
            space = self._spaces[schedule]
            alike = [trial for trial in ranked if trial.candidate.schedule is schedule]
            own = [trial for trial in alike if trial.problem == self._problem]
            leaders = [trial.candidate.knobs for trial in (*own[:_LEADERS], *alike[:_LEADERS])]
            for centre in dict.fromkeys([schedule.untuned(self._problem), *leaders]):
                found += (Candidate(schedule, knobs) for knobs in space.sample(_AROUND_EACH, self._sampling, centre))
        return found

    def _untried(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        return [candidate for candidate in dict.fromkeys(candidates) if candidate not in self._tried]

    def _some(self, candidates: Iterable[Candidate], count: int) -> list[Candidate]:
        untried = self._untried(candidates)
        return self._sampling.sample(untried, min(count, len(untried)))


def _table(rows: Sequence[Mapping[str, float]], names: Sequence[str]) -> NDArray[np.float32]:
    return np.array([[row.get(name, 0) for name in names] for row in rows], np.float32)
