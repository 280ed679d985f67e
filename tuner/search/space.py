"""One problem's configs, as named parameters."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.families.instance import Footprint

Params = Mapping[str, Any]
MAX_CATEGORIES = 64


class Space:
    """Configs of different families have different parameters, and not every combination of values is a config."""

    def __init__(
        self,
        problem: Problem[Key],
        device: Device,
        family: str | None = None,
        is_denied: Callable[[Config], bool] = lambda config: False,
        in_order: str | None = None,
    ) -> None:
        self.problem, self.device, self._is_denied, self._in_order = problem, device, is_denied, in_order
        self.footprints: dict[Config, Footprint | None] = {}  # It only grows, so a config keeps its place.
        self.untried: set[Config] = set()
        self._fill(family)
        if not self.footprints:
            raise TuningError(f"every config that can run {problem} on {device.name} is denied; lift a rule")

    def _fill(self, family: str | None) -> None:
        self._add(catalog.candidates(self.problem, self.device, family, self._in_order))

    def _add(self, footprints: Mapping[Config, Footprint | None]) -> None:
        new = {c: each for c, each in footprints.items() if c not in self.footprints and not self._is_denied(c)}
        self.footprints |= new
        self.untried.update(new)

    @property
    def configs(self) -> list[Config]:
        return list(self.footprints)

    @property
    def choices(self) -> Mapping[str, Sequence[Any]]:
        """Each parameter's values."""
        return self._choices

    @functools.cached_property
    def _choices(self) -> Mapping[str, Sequence[Any]]:
        values: dict[str, set[Any]] = {"kbatch": {config.kbatch for config in self.footprints}}
        for name, value in (item for params in self._instances.values() for item in params.items()):
            values.setdefault(name, set()).add(value)
        return {name: tuple(sorted(each, key=_order)) for name, each in values.items()}

    @functools.cached_property
    def distributions(self) -> dict[str, BaseDistribution]:
        return {name: _distribution(values) for name, values in self.choices.items()}

    def params(self, config: Config) -> Params:
        return {**self._instances[config.instance], "kbatch": config.kbatch}

    def config(self, params: Params) -> Config | None:
        """The config that has exactly these parameters, if any."""
        name = self._names.get(frozenset(item for item in params.items() if item[0] != "kbatch"))
        config = Config(name or "", params.get("kbatch", 1))
        return config if config in self.footprints else None

    def nearest_untried(self, wanted: Params) -> Config:
        """`wanted` has a value for every parameter, of which each config heeds those that it has."""
        untried = [config for config in self.footprints if config in self.untried]
        gaps = {name: _gaps(values, wanted[name]) for name, values in self.choices.items()}
        distances = [fmean([gaps[name][value] for name, value in self.params(c).items()]) for c in untried]
        return untried[int(np.argmin(distances))]

    # A listed space is whole from the start. A sampled one grows in these three ways.

    def include(self, configs: Iterable[Config]) -> None:
        """Adds those that are valid here."""

    def explore(self, configs: Iterable[Config]) -> None:
        """Adds their neighbours."""

    def draw(self) -> None:
        """Adds more at random."""

    @functools.cached_property
    def _instances(self) -> Mapping[str, Params]:
        names = dict.fromkeys(config.instance for config in self.footprints)  # A set's order would defeat the seed.
        params = {name: instance_params(self.problem.key, name) for name in names}
        if len({frozenset(each.items()) for each in params.values()}) < len(params):
            return {name: {**each, "instance": name} for name, each in params.items()}
        return params

    @functools.cached_property
    def _names(self) -> Mapping[frozenset[tuple[str, Any]], str]:
        return {frozenset(params.items()): name for name, params in self._instances.items()}


@functools.lru_cache(maxsize=1 << 14)
def instance_params(key: Key, name: str) -> Params:
    return catalog.instances(key)[name].params


def _distribution(values: Sequence[Any]) -> BaseDistribution:
    """Optuna goes through all of a categorical's values in every trial, so a long range is not made one."""
    if len(values) > MAX_CATEGORIES and all(type(value) is int for value in values):
        low, second, *_, high = ordered = sorted(values)
        if len(steps := range(low, high + 1, second - low)) == len(values) and ordered == list(steps):
            return IntDistribution(low, high, step=steps.step)
    return CategoricalDistribution(values)


def _order(value: object) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (np.inf, str(value))


def _gaps(values: Sequence[Any], wanted: object) -> Mapping[Any, float]:
    """How far each value is from the wanted one. Numbers have an order, and other values are all equally far."""
    place = values.index(wanted)
    return {
        value: abs(index - place) / len(values) if isinstance(value, int | float) else float(value != wanted)
        for index, value in enumerate(values)
    }
