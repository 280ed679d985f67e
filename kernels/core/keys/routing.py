"""How the tuner deals M rows to the products of a grouped problem."""

import collections
import functools
import random

PERIOD_TOKENS = 2048


def top_k(experts: int) -> int:
    """Each token goes to a quarter of the experts, but to 8 at most: 2 of Mixtral's 8, and 8 of Qwen3's 128."""
    return min(8, max(1, experts // 4))


def even(m: int, count: int) -> tuple[int, ...]:
    return tuple(m // count + (index < m % count) for index in range(count))


@functools.lru_cache(maxsize=4096)
def routed(m: int, experts: int) -> tuple[int, ...]:
    """As a router without favourites would. Experts are numbered by first use, so the idle ones come last."""
    picks = _picks(experts)
    periods, rest = divmod(m, len(picks))
    whole, part = collections.Counter(picks), collections.Counter(picks[:rest])
    counts = [periods * rows + part[expert] for expert, rows in whole.items()]
    return (*counts, *[0] * (experts - len(counts)))


@functools.cache
def _picks(experts: int) -> list[int]:
    chance = random.Random(experts)
    return [expert for _ in range(PERIOD_TOKENS) for expert in chance.sample(range(experts), top_k(experts))]
