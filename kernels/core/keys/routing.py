"""How the tuner deals M rows to the products of a grouped problem."""

import collections
import functools
import itertools
import random

PERIOD_TOKENS = 2048
# Zipf's exponent for experts' popularity. With it 16, 32 and 64 tokens reach about 40%, 56% and 75% of 128 experts at
# top 8, near what is reported for Qwen3-30B-A3B. A router without favourites reaches 64%, 87% and 98%.
SKEW = 1.2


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


@functools.lru_cache(maxsize=16)
def skewed(experts: int, count: int) -> list[list[int]]:
    """For each token of a period its `count` experts, as a trained router would pick them."""
    chance = random.Random(experts)
    popularity = list(itertools.accumulate(rank**-SKEW for rank in chance.sample(range(1, experts + 1), experts)))
    tokens: list[dict[int, None]] = [{} for _ in range(PERIOD_TOKENS)]
    for picks in tokens:
        while len(picks) < count:
            picks |= dict.fromkeys(chance.choices(range(experts), cum_weights=popularity, k=count - len(picks)))
    return list(map(list, tokens))


@functools.lru_cache(maxsize=4096)
def skewed_counts(m: int, experts: int, count: int) -> tuple[int, ...]:
    """The rows that `m` tokens give each expert."""
    tokens, (periods, rest) = skewed(experts, count), divmod(m, PERIOD_TOKENS)
    whole, part = (collections.Counter(itertools.chain(*each)) for each in (tokens if periods else (), tokens[:rest]))
    return tuple(periods * whole[expert] + part[expert] for expert in range(experts))


@functools.cache
def _picks(experts: int) -> list[int]:
    chance = random.Random(experts)
    return [expert for _ in range(PERIOD_TOKENS) for expert in chance.sample(range(experts), top_k(experts))]
