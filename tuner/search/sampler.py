"""The Optuna sampler that follows a ranker."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from gemmtune.kernels.core.problem import Config
from gemmtune.kernels.dispatch.cost import Array
from gemmtune.tuner.search.space import Point, Space


class RankedSampler(BaseSampler):
    """Proposes the untried config that is expected to be fastest."""

    def __init__(self, space: Space, prior: Array) -> None:
        self._space, self._prior = space, prior
        self.correct(np.zeros_like(prior))

    def correct(self, correction: Array) -> None:
        ranked = (self._space.configs[index] for index in np.argsort(self._prior + correction, kind="stable"))
        self._queue: Iterator[Config] = filter(self._space.is_untried, ranked)

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._space.distributions

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]) -> Point:
        return self._space.point(next(self._queue))

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise KeyError(f"{param_name} is not part of the search space")
