"""Races inside a bucket, whose winner may pad a smaller M with idle rows, or leave a wave half empty."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence

from gemmtune.kernels.core.problem import Config
from gemmtune.tuner.search.forecast import Forecast
from gemmtune.tuner.selection.race import Winner

GAIN = 1.02  # that a rival must promise, to be worth a race and a row
RIVALS = 2


def inner_winners(
    top: Winner,
    floor: int,
    forecast: Forecast,
    required: Collection[int],
    race: Callable[[int, Config, Sequence[Config]], Winner],
) -> Iterator[Winner]:
    """From `top` down to `floor`. A winner serves on, until a `required` M or one where a rival promises more."""
    holder, disproved = top.config, dict[Config, float]()  # the gain that each rival promised, and then lost
    for m in sorted((m for m in {*forecast, *required} if floor < m < top.m), reverse=True):
        times = forecast.get(m, {})
        gains = {config: times.get(holder, math.nan) / us for config, us in times.items()}
        promising = (config for config, gain in gains.items() if gain > GAIN * disproved.get(config, 1))
        rivals = sorted(promising, key=times.__getitem__)[:RIVALS]
        if rivals or m in required:
            yield (winner := race(m, holder, rivals))
            disproved = disproved | {each: gains[each] for each in rivals} if winner.config == holder else {}
            holder = winner.config
