"""The rule for problems that no table holds: take what the cost model expects to be fastest."""

import functools
from collections.abc import Iterator, Mapping

import numpy as np

from gemmtune.kernels.core.buckets import bucket_above
from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.dispatch import catalog, correction
from gemmtune.kernels.dispatch.cost import Launches

CHOICES = 4


def fallbacks(
    problem: Problem[Key], device: Device, family: str | None = None, in_order: str | None = None
) -> tuple[Config, ...]:
    """The best guess, then a few other instances in case it does not compile. `in_order` is `catalog.competitors`'.

    M is rounded up to a bucket, which bounds the instances that a server can come to need.
    """
    rounded = Problem(problem.key, min(bucket_above(problem.m), problem.key.buckets[-1]))
    if family is None and (default := catalog.kernels(problem.key).default_for(rounded)):
        return (default,)
    return tuple(ranked(rounded, device, family, in_order))


def last_resorts(problem: Problem[Key], device: Device, in_order: str | None = None) -> Iterator[Config]:
    """For when none of those works: each family's own guesses, the best tier first."""
    for family in sorted(catalog.families(problem.key, device).values(), key=lambda family: family.tier):
        yield from fallbacks(problem, device, family.name, in_order)


def forget() -> None:
    """For when the cost model has been fitted again."""
    correction.shipped.cache_clear()
    ranked.cache_clear()


@functools.lru_cache(maxsize=1 << 14)
def ranked(
    problem: Problem[Key], device: Device, family: str | None, in_order: str | None, count: int | None = CHOICES
) -> Mapping[Config, float]:
    """The best config of each of `count` instances, fastest first, with its expected time in microseconds."""
    space = catalog.candidates(problem, device, family, in_order)
    modelled = [(config, footprint) for config, footprint in space.items() if footprint]
    launches = Launches.of(problem, device, [footprint for _, footprint in modelled])
    times = correction.expected_us(problem.key, device, launches)
    expected = {modelled[index][0]: float(times[index]) for index in np.argsort(times, kind="stable").tolist()}
    best: dict[str, Config] = {}
    for config in (*expected, *space):
        best.setdefault(config.instance, config)
    return {config: expected.get(config, problem.roofline_us) for config in tuple(best.values())[:count]}
