"""How much slower a config is than the winner of an exhaustive search."""

import math
import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gemmtune.kernels.core.buckets import M_BUCKETS
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.core.table import Entry
from gemmtune.kernels.dispatch import catalog
from gemmtune.tuner.measure.worker import Worker
from gemmtune.tuner.search.screening import Screening
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.selection.race import Race

FINALISTS = 8
SMALL_M = 256


@dataclass(frozen=True)
class Regret:
    problem: Problem[Key]
    config: Config
    best: Config
    loss: float  # 0.02 if `config` takes 2% longer than `best`


def exhaustive_winner(problem: Problem[Key], worker: Worker) -> Config:
    screening = Screening([problem], worker, Strategy(trials=None), None)
    for _ in screening.run():
        pass
    return Race(worker, problem, screening.fastest(problem, FINALISTS)).fastest()


def regret(problem: Problem[Key], config: Config, best: Config, worker: Worker) -> Regret:
    """Timed afresh, side by side: the samples that made `best` the winner flatter it."""
    race = Race(worker, problem, [config, best])
    return Regret(problem, config, best, race.ratio(config, best).mean - 1 if config in race.finishers else math.inf)


def table_regrets(entries: Sequence[Entry], count: int, worker: Worker, seed: int = 0) -> Iterator[Regret]:
    """At `count` random M that were never tuned, dealt to the entries. Three in four are at most 256."""
    chance, device = random.Random(seed), worker.environment.device
    for number, entry in enumerate(entries):
        tuned = {*M_BUCKETS, *(row.timing.measured_m for row in entry.rows if row.timing)}
        for index in range(count * number // len(entries), count * (number + 1) // len(entries)):
            ms = [m for m in (range(1, SMALL_M) if index % 4 < 3 else range(SMALL_M, M_BUCKETS[-1])) if m not in tuned]
            # Large M is drawn evenly by octave, like the buckets.
            (m,) = chance.choices(ms or [1], [1 / max(m, SMALL_M) for m in ms] or None)
            tuned.add(m)
            problem, config = Problem(entry.key, m), entry.row(m).config
            if not catalog.why_not(config, entry.key, device):
                yield regret(problem, config, exhaustive_winner(problem, worker), worker)


def mean_and_worst(regrets: Sequence[Regret]) -> tuple[float, float]:
    """The mean is geometric."""
    return statistics.geometric_mean(1 + each.loss for each in regrets) - 1, max(each.loss for each in regrets)
