"""The rule for problems that no table holds: take what the cost model expects to be fastest."""

import functools
from collections.abc import Iterator

import numpy as np

from gemmtune.kernels.core.buckets import bucket_above
from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.cost import CostModel, Launches

CHOICES = 4

_model = functools.cache(CostModel.shipped)


def fallbacks(problem: Problem[Key], device: Device, family: str | None = None) -> tuple[Config, ...]:
    """The best guess, then a few other instances in case it does not compile.

    M is rounded up to a bucket, which bounds the instances that a server can come to need.
    """
    rounded = Problem(problem.key, min(bucket_above(problem.m), problem.key.buckets[-1]))
    if family is None and (default := catalog.kernels(problem.key).default_for(rounded)):
        return (default,)
    return _ranked(rounded, device, family)


def last_resorts(problem: Problem[Key], device: Device) -> Iterator[Config]:
    """For when none of those works: each family's own guesses, the best tier first."""
    for family in sorted(catalog.families(problem.key, device).values(), key=lambda family: family.tier):
        yield from fallbacks(problem, device, family.name)


def forget() -> None:
    """For when the cost model has been fitted again."""
    _model.cache_clear()
    _ranked.cache_clear()


@functools.lru_cache(maxsize=1 << 14)
def _ranked(problem: Problem[Key], device: Device, family: str | None) -> tuple[Config, ...]:
    space = catalog.candidates(problem, device, family)
    modelled = [(config, footprint) for config, footprint in space.items() if footprint]
    times = _model().time_us(Launches.of(problem, device, [footprint for _, footprint in modelled]))
    best: dict[str, Config] = {}
    for config in (*(modelled[index][0] for index in np.argsort(times, kind="stable").tolist()), *space):
        best.setdefault(config.instance, config)
    return tuple(best.values())[:CHOICES]
