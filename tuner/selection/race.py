"""Picks each M's winner from a race, in a way that noise does not move."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from scipy.special import stdtrit

from gemmtune.db.measurement import Measurement
from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.core.table import Timing
from gemmtune.tuner.measure.worker import Worker

# Differences under TIE are not worth a row, and those under DEFEAT are not worth a changed table.
TIE, DEFEAT = 1.01, 1.03
LIKELY_WINNERS = 3
NOISY_TIE = 1.02  # A loss up to this is a tie too, unless it is significant.


class Interval(NamedTuple):
    """A geometric mean with its 95% confidence interval."""

    low: float
    mean: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Interval":
        logs = list(map(math.log, values))
        mean, count = statistics.fmean(logs), len(logs)
        reach = float(stdtrit(count - 1, 0.975)) * math.dist(logs, [mean] * count) / math.sqrt(count * (count - 1))
        return cls(math.exp(mean - reach), math.exp(mean), math.exp(mean + reach))


class Race:
    """The configs that passed their check, with their times round by round."""

    def __init__(self, worker: Worker, problem: Problem[Key], configs: Iterable[Config], repeats: int = 1) -> None:
        self.problem, distinct = problem, list(dict.fromkeys(configs))
        results = list(map(_joined, zip(*(worker.race(problem, distinct) for _ in range(repeats)), strict=True)))
        self.finishers = {each.config: each for each in results if not each.failure}
        self._failures = {each.config: each.failure for each in results if each.failure}

    @property
    def anchor_us(self) -> float:
        return self.finishers[self.fastest()].anchor_us or math.nan

    def require(self, config: Config) -> None:
        if config not in self.finishers:
            raise TuningError(f"{config} fails at {self.problem}: {self._failures[config]}")

    def finisher_or(self, config: Config | None, other: Config) -> Config:
        return config if config in self.finishers else other

    def time(self, config: Config) -> Interval:
        return Interval.of(self.finishers[config].samples_us)

    def ratio(self, config: Config, other: Config) -> Interval:
        """Paired by round, which cancels drift."""
        pairs = zip(self.finishers[config].samples_us, self.finishers[other].samples_us, strict=True)
        return Interval.of(own / theirs for own, theirs in pairs)

    def fastest(self) -> Config:
        if not self.finishers:
            config, failure = next(iter(self._failures.items()))
            raise TuningError(f"no config gives a right result for {self.problem}; {config}: {failure}")
        return min(self.finishers, key=lambda config: self.time(config).mean)

    def ties(self, config: Config, other: Config) -> bool:
        ratio = self.ratio(config, other)
        return ratio.mean <= TIE or (ratio.low <= 1 and ratio.mean <= NOISY_TIE)

    def disqualify(self, config: Config, reason: str) -> None:
        del self.finishers[config]
        self._failures[config] = reason


def _joined(repeats: Sequence[Measurement]) -> Measurement:
    samples = tuple(sample for each in repeats for sample in each.samples_us)
    return next((each for each in repeats if each.failure), replace(repeats[0], samples_us=samples))


@dataclass(frozen=True)
class Finalists:
    challengers: Sequence[Config]
    fallback: Config | None
    incumbent: Config | None = None  # the config of the row in force
    neighbour: Config | None = None  # the winner at the M below
    is_stale: bool = False  # whether the incumbent's measurements no longer hold, so that a small loss unseats it

    def __iter__(self) -> Iterator[Config]:
        return filter(None, (self.incumbent, self.neighbour, self.fallback, *self.challengers))


@dataclass(frozen=True)
class Winner:
    m: int
    config: Config
    timing: Timing
    is_incumbent: bool


class Selector:
    """Runs the races of one key."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._audits: dict[Config, str | None] = {}

    def prepare(self, entrants: Mapping[Problem[Key], Finalists]) -> None:
        """Compiles ahead for the races, and for the audits of their likely winners."""
        for problem, finalists in entrants.items():
            self._worker.prepare(problem.key, list(finalists), problem.m)
            self._worker.prepare(problem.key, finalists.challengers[:LIKELY_WINNERS], _ragged(problem).m)

    def choose(self, problem: Problem[Key], finalists: Finalists) -> Winner:
        race = Race(self._worker, problem, finalists)
        if finalists.incumbent in race.finishers and _preferred(race, finalists) != finalists.incumbent:
            race = Race(self._worker, problem, finalists)  # Of many races some are upsets, so it must lose twice.
        while failure := self._audit(problem, config := _preferred(race, finalists)):
            race.disqualify(config, failure)
        fallback = race.finisher_or(finalists.fallback, config)
        low, mean, high = race.time(config)
        times = (round(us, 2) for us in (mean, low, high, race.time(fallback).mean, race.anchor_us))
        return Winner(problem.m, config, Timing(problem.m, *times), config == finalists.incumbent)

    def _audit(self, problem: Problem[Key], config: Config) -> str | None:
        if config not in self._audits:
            self._audits[config] = self._worker.audit(_ragged(problem), [config])[0].failure
        return self._audits[config]


def _ragged(problem: Problem[Key]) -> Problem[Key]:
    """It leaves the last M tile partly empty."""
    return Problem(problem.key, problem.m - (problem.m % 8 == 0))


def _preferred(race: Race, finalists: Finalists) -> Config:
    """The incumbent unless it clearly loses; else the neighbour if it ties, which saves a row; else the fastest."""
    fastest, incumbent, neighbour = race.fastest(), finalists.incumbent, finalists.neighbour
    fallback = race.finisher_or(finalists.fallback, fastest)
    margins = ((fastest, TIE if finalists.is_stale else DEFEAT), (fallback, TIE))
    if incumbent in race.finishers and all(race.ratio(incumbent, rival).low <= margin for rival, margin in margins):
        return incumbent
    if neighbour in race.finishers and race.ties(neighbour, fastest) and race.ratio(neighbour, fallback).mean <= 1:
        return neighbour
    return fastest
