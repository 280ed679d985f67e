"""How much slower a config is than the winner of an exhaustive search."""

import math
import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gemmtune.kernels.core.buckets import M_BUCKETS
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.core.table import Entry
from gemmtune.kernels.dispatch import catalog, orders
from gemmtune.tuner.measure.worker import Worker
from gemmtune.tuner.search.screening import Screening
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.selection.race import Race

FINALISTS = 8
REPEATS = 4  # of a race. At large M one alone is uncertain by as much as the losses in question.
SMALL_M = 256


@dataclass(frozen=True)
class Regret:
    problem: Problem[Key]
    config: Config
    best: Config
    loss: float  # 0.02 if `config` takes 2% longer than `best`


def exhaustive_winner(problem: Problem[Key], worker: Worker, order: str | None = None) -> Config:
    screening = Screening([problem], worker, Strategy(trials=None, order=order), None)
    for _ in screening.run():
        pass
    return Race(worker, problem, screening.fastest(problem, FINALISTS), REPEATS // 2).fastest()


def regrets(
    problem: Problem[Key], configs: Sequence[Config], best: Config, worker: Worker, repeats: int = REPEATS
) -> list[Regret]:
    """Timed afresh, side by side: the samples that made `best` the winner flatter it."""
    if set(configs) == {best}:
        return [Regret(problem, best, best, 0)] * len(configs)
    race = Race(worker, problem, [*configs, best], repeats)
    losses = (race.ratio(config, best).mean - 1 if config in race.finishers else math.inf for config in configs)
    return [Regret(problem, config, best, loss) for config, loss in zip(configs, losses, strict=True)]


def untuned_problems(entries: Sequence[Entry], count: int, seed: int = 0) -> Iterator[tuple[Entry, Problem[Key]]]:
    """Random M that were never tuned, dealt to the entries. Three in four are at most 256."""
    chance = random.Random(seed)
    for number, entry in enumerate(entries):
        tuned = {*M_BUCKETS, *(row.timing.measured_m for row in entry.rows if row.timing)}
        for index in range(count * number // len(entries), count * (number + 1) // len(entries)):
            ms = [m for m in (range(1, SMALL_M) if index % 4 < 3 else range(SMALL_M, M_BUCKETS[-1])) if m not in tuned]
            # Large M is drawn evenly by octave, like the buckets.
            (m,) = chance.choices(ms or [1], [1 / max(m, SMALL_M) for m in ms] or None)
            tuned.add(m)
            yield entry, Problem(entry.key, m)


def table_regrets(entries: Sequence[Entry], count: int, worker: Worker, seed: int = 0) -> Iterator[Regret]:
    for entry, problem in untuned_problems(entries, count, seed):
        config = entry.row(problem.m).config
        if not catalog.why_not(config, entry.key, worker.environment.device):
            yield from regrets(problem, [config], exhaustive_winner(problem, worker, orders.order_of(entry)), worker)


def mean_and_worst(regrets: Sequence[Regret]) -> tuple[float, float]:
    """The mean is geometric."""
    return statistics.geometric_mean(1 + each.loss for each in regrets) - 1, max(each.loss for each in regrets)
