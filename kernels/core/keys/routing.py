"""How the tuner deals M rows to the products of a grouped problem."""

import collections
import functools
import itertools
import random
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

from gemmtune.kernels.core.errors import InputError

PERIOD_TOKENS = 2048
# Zipf's exponent for experts' popularity. With it 16, 32 and 64 tokens reach about 40%, 56% and 75% of 128 experts at
# top 8, near what is reported for Qwen3-30B-A3B. A router without favourites reaches 64%, 87% and 98%.
SKEW = 1.2


class Profile(NamedTuple):
    """The shape of a recorded histogram of picks, short enough for a key. Which expert is which changes no time."""

    experts: int
    shares: tuple[int, ...]  # the thousandths of all picks that go to the busiest 1, 2, 4, ... experts

    @classmethod
    def of(cls, histograms: Sequence[Sequence[float]]) -> Self:
        """The mean of layers that each have favourites of their own."""
        ranked = [[each / sum(counts) for each in sorted(counts, reverse=True)] for counts in histograms]
        shares = [sum(sum(own[:top]) for own in ranked) / len(ranked) for top in _octaves(len(ranked[0]))]
        return cls(len(ranked[0]), tuple(round(1000 * each) for each in shares))

    @classmethod
    def parse(cls, text: str) -> Self:
        if re.fullmatch(r"\d{1,6}(/\d{1,4})*", text):
            experts, *shares = map(int, text.split("/"))
            if len(shares) == len(_octaves(experts)) and [*shares, 1000] == sorted([*shares, 1000]):
                return cls(experts, tuple(shares))
        raise InputError(f"{text!r} is not a routing profile; name the file that GEMMTUNE_RECORD_ROUTING wrote")

    def __str__(self) -> str:
        return "/".join(map(str, (self.experts, *self.shares)))

    def picks(self, count: int, all_experts: int) -> list[list[int]]:
        """For each token of a period its `count` experts, where other ranks' have the same histogram as these.

        The experts' chances are laid end to end, and picked at steps of 1. Drawing until `count` differ would flatten
        the histogram.
        """
        edges = itertools.pairwise(
            zip((0, *_octaves(self.experts), self.experts), (0, *self.shares, 1000), strict=True)
        )
        shares = [(y - x) / (b - a) for (a, x), (b, y) in edges for _ in range(a, b)]
        shares = [shares[index * self.experts // all_experts] for index in range(all_experts)]
        scale, chance, tokens = count / sum(shares), random.Random(all_experts), []
        for _ in range(PERIOD_TOKENS):
            order, start = chance.sample(range(all_experts), all_experts), chance.random()
            ends = itertools.pairwise(itertools.accumulate((scale * shares[each] for each in order), initial=start))
            picked = [each for each, (a, b) in zip(order, ends, strict=True) if int(a) < int(b)]
            tokens.append(list(dict.fromkeys(picked + order[:count]))[:count])  # A chance above 1 leaves it short.
        return tokens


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
    return counts(skewed(experts, count), m, experts)


@functools.lru_cache(maxsize=16)
def local_picks(experts: int, all_experts: int, count: int, profile: str) -> list[list[int]]:
    """Skewed or as recorded, for a rank that holds an even sample of all the experts; the others are -1.

    Experts are numbered by first use, so the idle ones come last.
    """
    tokens = Profile.parse(profile).picks(count, all_experts) if profile else skewed(all_experts, count)
    places = (divmod(index * experts, all_experts) for index in itertools.count())
    used = zip(dict.fromkeys(itertools.chain(*tokens)), places, strict=False)
    numbers = {expert: number if rest < experts else -1 for expert, (number, rest) in used}
    return [[numbers[expert] for expert in picks] for picks in tokens]


def counts(tokens: Sequence[Sequence[int]], m: int, experts: int) -> tuple[int, ...]:
    """The rows that each expert gets from `m` tokens, which repeat these picks."""
    periods, rest = divmod(m, len(tokens))
    whole, part = (collections.Counter(itertools.chain(*each)) for each in (tokens if periods else (), tokens[:rest]))
    return tuple(periods * whole[expert] + part[expert] for expert in range(experts))


def _octaves(experts: int) -> list[int]:
    return [1 << shift for shift in range((experts - 1).bit_length())]


@functools.cache
def _picks(experts: int) -> list[int]:
    chance = random.Random(experts)
    return [expert for _ in range(PERIOD_TOKENS) for expert in chance.sample(range(experts), top_k(experts))]
