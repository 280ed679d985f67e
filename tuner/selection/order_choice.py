"""Chooses a batch-invariant key's order of summation, from races at a few M that stand for all."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.dispatch import catalog, orders
from gemmtune.tuner.measure.worker import Worker
from gemmtune.tuner.search.features import Candidates, features
from gemmtune.tuner.search.ranker import Ranker
from gemmtune.tuner.selection.race import TIE, Race
from gemmtune.tuner.shapes.plan import Cell

ORDERS = 5  # that are measured, besides the one that serves so far
CONFIGS = 3  # of each order, that are screened at each M
UNSEEN_SHARE = 0.1  # of the weight stays with all M alike, since the order outlasts today's traffic

Expected = Mapping[str, Mapping[Config, float]]  # at one M, each order's configs with their times, fastest first


def weighted_ms(key: Key, cells: Sequence[Cell]) -> dict[int, float]:
    """The M to compare orders at. Each takes the traffic that is nearest to it, and moves to the busiest of that."""
    spread, shares = orders.spread_of_m(key), _traffic_shares(cells)
    weights = {}
    for m in spread:
        near = [seen for seen in shares if min(spread, key=lambda other: abs(math.log(other / seen))) == m]
        weight = UNSEEN_SHARE / len(spread) + (1 - UNSEEN_SHARE) * sum(shares[seen] for seen in near)
        weights[max(near, key=shares.__getitem__, default=m)] = weight
    return weights


def _traffic_shares(cells: Sequence[Cell]) -> dict[int, float]:
    """Of the time. A graph's replays are not counted, so captured calls together weigh as much as all the others."""
    counted = [cell for cell in cells if cell.counted and cell.weight]
    totals = {kind: sum(c.weight for c in counted if c.captured == kind) for kind in {c.captured for c in counted}}
    return {cell.problem.m: cell.weight / totals[cell.captured] / len(totals) for cell in counted}


@dataclass(frozen=True)
class OrderChoice:
    key: Key
    worker: Worker
    ranker: Ranker
    family: str | None
    is_barred: Callable[[Config], bool]

    def best(self, cells: Sequence[Cell], serving: str | None) -> str:
        """`serving` stays if it ties, since a change alters every result.

        Above the largest M of `cells` the ranker's times count, so that a short tuning run makes no long calls.
        """
        names, weights = orders.available(self.key, self._device, self.family), weighted_ms(self.key, cells)
        if len(names) == 1:
            return names[0]
        expected = {m: self._expected(Problem(self.key, m), names) for m in weights}
        times: dict[int, orders.Times] = {
            m: {name: min(own.values()) for name, own in each.items()} for m, each in expected.items()
        }
        guessed = orders.losses(list(times.values()), list(weights.values()))
        entered = {*sorted(guessed, key=guessed.__getitem__)[:ORDERS], *({serving} & guessed.keys())}
        entrants = {
            Problem(self.key, m): {name: list(own)[:CONFIGS] for name, own in each.items() if name in entered}
            for m, each in expected.items()
            if m <= max(cell.problem.m for cell in cells)
        }
        for problem, own in entrants.items():
            self.worker.prepare(self.key, [config for configs in own.values() for config in configs], problem.m)
        times |= {problem.m: self._measured(problem, own) for problem, own in entrants.items()}
        lost = orders.losses(list(times.values()), list(weights.values()))
        if not (lost := {name: loss for name, loss in lost.items() if name in entered}):
            raise TuningError(
                f"no order of summation has a config that is right, and not denied, at each M of {self.key}"
            )
        best = min(lost, key=lost.__getitem__)
        return serving if serving in lost and lost[serving] <= TIE * lost[best] else best

    @property
    def _device(self) -> Device:
        return self.worker.environment.device

    def _expected(self, problem: Problem[Key], names: Sequence[str]) -> Expected:
        found = {}
        for name in names:
            candidates = catalog.candidates(problem, self._device, self.family, name)
            if allowed := {config: each for config, each in candidates.items() if not self.is_barred(config)}:
                found[name] = Candidates(self._device, problem, allowed)
        times = iter(np.exp(self.ranker.prior(features(list(found.values())))).tolist() if found else ())
        pairs = {name: [(next(times), config) for config in each.footprints] for name, each in found.items()}
        return {name: {config: us for us, config in sorted(own)} for name, own in pairs.items()}

    def _measured(self, problem: Problem[Key], entrants: Mapping[str, Sequence[Config]]) -> orders.Times:
        """Each order's fastest config races the others'."""
        fastest = {}
        for name, configs in entrants.items():
            if passed := [each for each in self.worker.screen(problem, configs) if not each.failure]:
                fastest[name] = min(passed, key=lambda each: each.time_us).config
        race = Race(self.worker, problem, fastest.values())
        return {name: race.time(config).mean for name, config in fastest.items() if config in race.finishers}
