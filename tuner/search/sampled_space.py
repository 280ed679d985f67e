"""A space that is too large to list."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.fallback import fallbacks
from gemmtune.kernels.families.instance import ParameterSpace
from gemmtune.tuner.search.space import Params, Space, instance_params
from gemmtune.tuner.search.strategy import Strategy

SAMPLE, MAX_DRAWS = 256, 20_000  # the valid configs to start with, and the combinations to try for them
MAX_CHANGES = 6  # of one parameter, among a config's neighbours


class SampledSpace(Space):
    """Holds a random sample, and grows around the configs that prove fast."""

    def __init__(
        self, problem: Problem[Key], device: Device, declared: ParameterSpace, is_denied: Callable[[Config], bool]
    ) -> None:
        self._declared, self._chance = declared, random.Random(0)  # Every M draws the same, so they share compiles.
        self._explored: set[Config] = set()
        super().__init__(problem, device, None, is_denied)

    def _fill(self, family: str | None) -> None:
        self.include(fallbacks(self.problem, self.device))
        self.draw()

    @property
    def choices(self) -> Mapping[str, Sequence[Any]]:
        return self._declared.choices

    def params(self, config: Config) -> Params:
        params = {**instance_params(self.problem.key, config.instance), "kbatch": config.kbatch}
        return {name: params[name] for name in self.choices}

    def config(self, params: Params) -> Config | None:
        return self._declared.config(params)

    def nearest_untried(self, wanted: Params) -> Config:
        self.include(self._valid([wanted]))
        if (config := self.config(wanted)) in self.untried:
            return config
        self.include(self._valid(self._neighbours(wanted)))
        return super().nearest_untried(wanted)

    def include(self, configs: Iterable[Config]) -> None:
        new = (config for config in configs if config not in self.footprints)
        self._add({config: None for config in new if not catalog.why_not(config, self.problem.key, self.device)})

    def explore(self, configs: Iterable[Config]) -> None:
        for config in configs:
            if config not in self._explored:
                self._explored.add(config)
                self.include(self._valid(self._neighbours(self.params(config))))

    def draw(self) -> None:
        axes = self.choices.items()
        drawn = ({name: self._chance.choice(values) for name, values in axes} for _ in range(MAX_DRAWS))
        self.include(itertools.islice(self._valid(drawn), SAMPLE))

    def _valid(self, combinations: Iterable[Params]) -> Iterator[Config]:
        return filter(None, map(self.config, combinations))

    def _neighbours(self, params: Params) -> Iterator[Params]:
        """They differ in one parameter. One with many values takes the two next to its own, and some far ones."""
        for name, values in self.choices.items():
            if len(values) > MAX_CHANGES:
                place = values.index(params[name])
                values = [*values[max(place - 1, 0) : place + 2], *self._chance.sample(values, MAX_CHANGES - 2)]
            yield from ({**params, name: value} for value in values)


def space_for(problem: Problem[Key], device: Device, strategy: Strategy, is_denied: Callable[[Config], bool]) -> Space:
    if declared := catalog.parameter_space(problem.key, device):
        return SampledSpace(problem, device, declared, is_denied)
    return Space(problem, device, strategy.family, is_denied, strategy.order)
