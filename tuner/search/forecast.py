"""Expected times all through each bucket, where only the top was screened."""

from collections.abc import Mapping, Sequence

import numpy as np

from gemmtune.kernels.core.buckets import bucket_below
from gemmtune.kernels.core.problem import Config, Problem
from gemmtune.tuner.search.features import Candidates
from gemmtune.tuner.search.space import Space
from gemmtune.tuner.search.surrogate import Surrogate

MIN_STEP, MAX_STEPS = 16, 16  # in a bucket. Tensor cores take rows sixteen at a time.
CONTENDERS = 8  # from each end of a bucket
# The tile that fits an M best may fit neither end, so the favourites of each M within this factor contend too.
FAVOURITES, REACH = 3, 2.5
MAX_MISS = 1.06  # of a forecast

Forecast = Mapping[int, Mapping[Config, float]]  # by M, in microseconds


def forecast(surrogate: Surrogate, finalists: Mapping[Space, Sequence[Config]]) -> Forecast:
    """`finalists` are those at the top of each bucket, in ascending order of M."""
    best = {space.problem.m: [*_expected_fastest(surrogate, space), *own] for space, own in finalists.items()}
    groups: list[Candidates] = []
    for below, space in zip([0, *best], finalists, strict=False):
        key, top = space.problem.key, space.problem.m
        floor = max(bucket_below(top), below)
        step = max(MIN_STEP, (top - floor) // MAX_STEPS)
        inside = range(floor - floor % step + step, top, step)
        favourites = (
            config for m in best if inside and 1 / REACH < m / top < REACH for config in _distinct(best[m])[:FAVOURITES]
        )
        configs = list(dict.fromkeys([*best[top], *best.get(floor, ()), *favourites]))
        groups += (Candidates.of(space.device, Problem(key, m), configs) for m in (*inside, top))
    times = iter(np.exp(surrogate.predict(groups)).tolist())
    return {group.problem.m: {config: next(times) for config in group.footprints} for group in groups}


def may_tie(expected: Forecast, m: int, config: Config) -> bool:
    """With the fastest config at `m`, for all that the forecast says."""
    times = expected.get(m)
    return not times or times.get(config, np.inf) <= MAX_MISS * min(times.values())


def _distinct(configs: Sequence[Config]) -> list[Config]:
    """The first of each instance."""
    firsts: dict[str, Config] = {}
    return [config for config in configs if firsts.setdefault(config.instance, config) is config]


def _expected_fastest(surrogate: Surrogate, space: Space) -> list[Config]:
    configs = space.configs
    return [configs[index] for index in np.argsort(surrogate.expected(space)[0])[:CONTENDERS]]
