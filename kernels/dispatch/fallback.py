"""The rule for problems that no table holds: take what the cost model expects to be fastest."""

import functools

import numpy as np

from gemmtune.kernels.core.buckets import bucket_above
from gemmtune.kernels.core.keys import registry
from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.cost import CostModel, Launches

CHOICES = 4

_model = functools.cache(CostModel.shipped)


def fallbacks(problem: Problem[Key], device: Device, family: str | None = None) -> tuple[Config, ...]:
    """The best guess, then a few other instances in case it does not compile.

    M is rounded up to a bucket, which bounds the instances that a server can come to need.
    """
    if family is None and (default := registry.operation(problem.key.op).default):
        return (default,)
    return _ranked(Problem(problem.key, min(bucket_above(problem.m), problem.key.buckets[-1])), device, family)


def forget() -> None:
    """For when the cost model has been fitted again."""
    _model.cache_clear()
    _ranked.cache_clear()


@functools.lru_cache(maxsize=1 << 14)
def _ranked(problem: Problem[Key], device: Device, family: str | None) -> tuple[Config, ...]:
    space = catalog.candidates(problem, device, family)
    times = _model().time_us(Launches.stack([Launches.row(problem, device, each) for each in space.values()]))
    configs = list(space)
    best: dict[str, Config] = {}
    for index in np.argsort(times, kind="stable"):
        best.setdefault(configs[index].instance, configs[index])
    return tuple(best.values())[:CHOICES]
