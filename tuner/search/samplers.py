"""Optuna samplers that propose only valid, untried configs, so that a trial's parameters are those measured."""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from gemmtune.kernels.core.problem import Config
from gemmtune.tuner.search.space import Space
from gemmtune.tuner.search.surrogate import Outcome, Surrogate

Distributions = dict[str, BaseDistribution]
NEW_INSTANCES = 16  # in a round, of a kernel with no footprint: one for each core of a GPU's host
OPTIMISM = 1.0  # how many spreads of doubt count in a config's favour


class _ConfigSampler(BaseSampler):
    def __init__(self, spaces: Mapping[str, Space]) -> None:
        self._spaces = spaces  # by the name of their study

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> Distributions:
        return self._spaces[study.study_name].distributions

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        raise KeyError(f"{param_name} is not part of the search space")


class RankedSampler(_ConfigSampler):
    """Proposes the config that promises most. It serves the studies of all M of a key, and learns from them all."""

    def __init__(self, spaces: Mapping[str, Space], surrogate: Surrogate, seed: int) -> None:
        super().__init__(spaces)
        self.surrogate, self._chance = surrogate, np.random.default_rng(seed)
        self._studies: dict[str, Study] = {}
        self._rankings: dict[Space, list[Config]] = {}
        self._compiled: set[str] = set()
        self._max_compiled = 0

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        self._studies[study.study_name] = study

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        self._rankings = {}

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: Distributions) -> dict[str, Any]:
        space = self._spaces[study.study_name]
        config = next(self._untried(space))
        if guesses := [each for each in self.surrogate.first_guesses[space] if each in space.untried]:
            config = guesses[0]
        elif not self.surrogate.has_footprints and len(self._compiled) >= self._max_compiled:
            # A compile may cost a hundred measurements, so the rest of the round tries other M's configs.
            config = next((each for each in self._untried(space) if each.instance in self._compiled), config)
        self._compiled.add(config.instance)
        return dict(space.params(config))

    def update(self) -> None:
        """Learns from the studies, if any has been told something since the last time."""
        if self._rankings:
            return
        self.surrogate.learn(self._outcomes())
        self._max_compiled = len(self._compiled) + NEW_INSTANCES
        for space in self._spaces.values():
            mean, spread = self.surrogate.expected(space)
            scores = mean if self.surrogate.is_informed else mean - OPTIMISM * spread
            configs = space.configs
            self._rankings[space] = [configs[index] for index in np.lexsort([self._chance.random(len(mean)), scores])]

    def _untried(self, space: Space) -> Iterator[Config]:
        self.update()
        return (config for config in self._rankings[space] if config in space.untried)

    def _outcomes(self) -> Iterator[Outcome]:
        for name, study in self._studies.items():
            for trial in study.get_trials(deepcopy=False, states=(TrialState.COMPLETE, TrialState.FAIL)):
                if config := self._spaces[name].config(trial.params):
                    yield Outcome(self._spaces[name], config, trial.value)


class UniformSampler(_ConfigSampler):
    """Draws configs. Drawing each parameter would favour those that lie next to many invalid combinations."""

    def __init__(self, spaces: Mapping[str, Space], seed: int) -> None:
        super().__init__(spaces)
        self._chance = random.Random(seed)

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: Distributions) -> dict[str, Any]:
        space = self._spaces[study.study_name]
        return dict(space.params(self._chance.choice([each for each in space.configs if each in space.untried])))


class NearestSampler(_ConfigSampler):
    """Lets any sampler propose, and moves its proposal to the nearest config that is valid and untried."""

    def __init__(self, spaces: Mapping[str, Space], proposer: BaseSampler) -> None:
        super().__init__(spaces)
        self._proposer = proposer

    def before_trial(self, study: Study, trial: FrozenTrial) -> None:
        self._proposer.before_trial(study, trial)

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        self._proposer.after_trial(study, trial, state, values)

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: Distributions) -> dict[str, Any]:
        space, proposer = self._spaces[study.study_name], self._proposer
        wanted = dict(proposer.sample_relative(study, trial, proposer.infer_relative_search_space(study, trial)))
        for name, distribution in search_space.items():
            if distribution.single():
                wanted[name] = space.choices[name][0]
            elif name not in wanted:
                wanted[name] = proposer.sample_independent(study, trial, name, distribution)
        return dict(space.params(space.nearest_untried(wanted)))
