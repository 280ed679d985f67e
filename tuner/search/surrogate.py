"""The expected time of every config of one key, which improves as its trials come in."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from gemmtune.kernels.core.problem import Config
from gemmtune.kernels.dispatch.cost import Array
from gemmtune.kernels.dispatch.fallback import fallbacks
from gemmtune.tuner.search.features import Candidates, features
from gemmtune.tuner.search.ranker import MAX_ERROR, Forest, Ranker, centred, closeness
from gemmtune.tuner.search.space import Space

LESSONS = 4  # the finished keys that a new one learns from


class Outcome(NamedTuple):
    space: Space
    config: Config
    time_us: float | None  # None if it failed


class Surrogate:
    def __init__(self, ranker: Ranker, spaces: Sequence[Space]) -> None:
        self._ranker, self._frame, self._prior = ranker, pd.DataFrame(), np.zeros(0)
        self._rows: dict[Space, dict[Config, int]] = {space: {} for space in spaces}
        self._lesson: pd.DataFrame | None = None
        self._forest: Forest | None = None
        self.has_footprints = any(each is not None for space in spaces for each in space.footprints.values())
        self.first_guesses: dict[Space, list[Config]] = {space: [] for space in spaces}
        for space in () if self.has_footprints else spaces:
            guesses = [*ranker.nearest_winners(space.problem), *fallbacks(space.problem, space.device)[:1]]
            space.include(guesses)
            self.first_guesses[space] = [config for config in dict.fromkeys(guesses) if config in space.footprints]
        self._describe_new_configs()
        self._mean, self._spread = self._prior, np.zeros_like(self._prior)
        # With both a cost model and history, the first few configs nearly always hold the winner.
        self.is_informed = self.has_footprints and ranker.knows(spaces[0].problem.key, spaces[0].device)

    def learn(self, outcomes: Iterable[Outcome]) -> None:
        """Replaces what was learnt from this key."""
        self._describe_new_configs()
        self._lesson = self._errors(outcomes)
        lessons = [each for each in (*self._ranker.lessons[-LESSONS:], self._lesson) if len(each)]
        self._mean, self._spread = self._prior, np.zeros_like(self._prior)
        if lessons:
            known = pd.concat(lessons)
            errors = known.pop("error").to_numpy()
            self._forest = Forest(known, errors, None, leaf=3 if self.has_footprints else 1)
            correction, self._spread = self._forest.predict(self._frame)
            self._mean = self._prior + correction

    def pass_on(self) -> None:
        """Lets the run's later keys learn from this one."""
        if self._lesson is not None and not self.is_informed:
            self._ranker.lessons.append(self._lesson)

    def expected(self, space: Space) -> tuple[Array, Array]:
        """The log time of each config that the space had at the last `learn`, and how unsure that is."""
        rows = list(self._rows[space].values())
        return self._mean[rows], self._spread[rows]

    def predict(self, groups: Sequence[Candidates]) -> Array:
        """The log times of any configs, at any M."""
        frame = features(groups)
        prior = self._ranker.prior(frame)
        return prior + self._forest.predict(frame)[0] if self._forest else prior

    def _describe_new_configs(self) -> None:
        groups, numbers = [], itertools.count(len(self._frame))
        for space, rows in self._rows.items():
            if new := dict(itertools.islice(space.footprints.items(), len(rows), None)):
                groups.append(Candidates(space.device, space.problem, new))
                rows.update(zip(new, numbers, strict=False))
        if groups:
            frame = features(groups)
            self._frame = pd.concat([self._frame, frame], ignore_index=True)
            self._prior = np.concatenate([self._prior, self._ranker.prior(frame)])

    def _errors(self, outcomes: Iterable[Outcome]) -> pd.DataFrame:
        """A failure counts as slow, which steers away from its like, unless a cost model knows better."""
        kept = [each for each in outcomes if each.time_us or each.space.footprints[each.config] is None]
        rows = np.array([self._rows[each.space][each.config] for each in kept], dtype=int)
        times = np.array([each.time_us for each in kept], dtype=float)
        ran, errors = ~np.isnan(times), np.full(len(kept), MAX_ERROR)
        if ran.any():
            log_times, cells = np.log(times[ran]), np.array([each.space.problem.m for each in kept])[ran]
            errors[ran] = centred(log_times - self._prior[rows[ran]], cells, closeness(log_times, cells))
        return self._frame.take(rows).assign(error=errors)
