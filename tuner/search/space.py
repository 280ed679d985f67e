"""One problem's valid configs, as an Optuna search space."""

from collections.abc import Mapping
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution

from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.cost import Launches

Point = dict[str, Any]


class Space:
    """A config is a point (M tile, the rest of the instance's name, KBatch). Not every point is a config."""

    def __init__(self, problem: Problem[Key], device: Device, family: str | None) -> None:
        footprints = catalog.candidates(problem, device, family)
        self.configs = list(footprints)
        self.launches = Launches.stack([Launches.row(problem, device, each) for each in footprints.values()])
        self._untried = {
            (each.block_m, config.instance.replace(f"-{each.block_m}x", "-", 1), config.kbatch): config
            for config, each in footprints.items()
        }
        self._coordinates = {config: coordinates for coordinates, config in self._untried.items()}
        axes = zip(("block_m", "layout", "kbatch"), zip(*self._untried, strict=True), strict=True)
        self.distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(sorted(set(values))) for name, values in axes
        }

    @property
    def exhausted(self) -> bool:
        return not self._untried

    def is_untried(self, config: Config) -> bool:
        return self._coordinates[config] in self._untried

    def point(self, config: Config) -> Point:
        return dict(zip(self.distributions, self._coordinates[config], strict=True))

    def take(self, point: Mapping[str, Any]) -> Config:
        """The untried config nearest to a point, so that every trial is a new, valid measurement."""
        wanted = block_m, layout, kbatch = tuple(point[name] for name in self.distributions)
        if wanted not in self._untried:
            wanted = min(self._untried, key=lambda at: (at[1] != layout, abs(at[0] - block_m), abs(at[2] - kbatch)))
        return self._untried.pop(wanted)
