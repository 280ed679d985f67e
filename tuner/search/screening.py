"""Searches each M of one key for its fast configs."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

from optuna import Trial
from optuna.trial import TrialState

from gemmtune.db.measurement import Measurement
from gemmtune.db.store import Observation
from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.problem import Config, Device, Environment, Key, Problem
from gemmtune.tuner.search.forecast import Forecast, forecast
from gemmtune.tuner.search.ranker import Ranker
from gemmtune.tuner.search.sampled_space import SampledSpace, space_for
from gemmtune.tuner.search.space import Space
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.search.studies import Studies
from gemmtune.tuner.search.surrogate import Surrogate

TRIALS, TRIALS_WITHOUT_COST_MODEL = 16, 64
INFORMED_TRIALS, LONG_INFORMED_TRIALS = 8, 5
INFORMED_ROUNDS, OTHER_ROUNDS = 2, 8
EXPLORED = 2  # fastest configs of each M, whose neighbours join a sampled space in each round
CHUNK = 16  # configs that the worker gets at once
MAX_FAILURES = 64  # of different configs, and four more for each measurement that succeeds


class Screener(Protocol):
    """What a search needs of a worker."""

    @property
    def environment(self) -> Environment: ...

    def prepare(self, key: Key, configs: Sequence[Config], m: int | None = None) -> None: ...

    def screen(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]: ...


class Screening:
    """Trials come in rounds. All of a round's are asked for at once, so that they compile while the first ones run."""

    def __init__(
        self,
        problems: Sequence[Problem[Key]],
        worker: Screener,
        strategy: Strategy,
        ranker: Ranker | None,
        is_denied: Callable[[Config], bool] = lambda config: False,
    ) -> None:
        self._worker, self._strategy, self._chance = worker, strategy, random.Random(strategy.seed)
        device = worker.environment.device
        self.spaces = {problem: space_for(problem, device, strategy, is_denied) for problem in problems}
        if strategy.trials is None and isinstance(space := self.spaces[problems[0]], SampledSpace):
            count = math.prod(map(len, space.choices.values()))
            raise TuningError(f"{space.problem.key.op} has {count:,} combinations, too many to measure; use --trials")
        self.has_footprints = any(any(space.footprints.values()) for space in self.spaces.values())
        is_ranked = strategy.sampler == "ranker" and strategy.trials is not None
        self._ranker = ranker or Ranker([])
        self.surrogate = Surrogate(self._ranker, list(self.spaces.values())) if is_ranked else None
        self._is_informed = self.surrogate is not None and self.surrogate.is_informed
        self.failures: dict[Config, Measurement] = {}  # each config's first, in their order
        self._valid: dict[Space, list[Measurement]] = {space: [] for space in self.spaces.values()}

    @functools.cached_property
    def planned(self) -> int:
        return sum(min(len(space.footprints), self._budget(space)) for space in self._valid)

    def fastest(self, problem: Problem[Key], count: int, within: float = math.inf) -> list[Config]:
        """Only those that take at most `within` times as long as the first."""
        times = {each.config: each.time_us for each in self._valid[self.spaces[problem]]}
        ranked = sorted((config for config in times if config not in self.failures), key=times.__getitem__)
        return [config for config in ranked[:count] if times[config] <= within * times[ranked[0]]]

    def forecast(self, finalists: Mapping[Problem[Key], Sequence[Config]]) -> Forecast:
        """Empty without a cost model, since only that knows where a tile or a wave fills."""
        if not (self.surrogate and self.has_footprints):
            return {}
        return forecast(self.surrogate, {self.spaces[problem]: configs for problem, configs in finalists.items()})

    def run(self) -> Iterator[Measurement]:
        """Yields after each measurement, and may be abandoned at any point."""
        if self._strategy.trials is None:
            yield from self._measure([(space, config) for space in self._valid for config in space.configs])
            return
        studies = Studies(list(self._valid), self._strategy, self.surrogate)
        while trials := self._ask(studies):
            try:
                for result in self._measure(list(trials)):
                    _tell(trials.pop((self.spaces[result.problem], result.config)), result)
                    yield result
            finally:
                for trial in trials.values():
                    trial.study.tell(trial, state=TrialState.PRUNED)
        self._ranker.winners |= {problem: config for problem in self.spaces for config in self.fastest(problem, 1)}
        if studies.ranked:
            studies.ranked.update()
            studies.ranked.surrogate.pass_on()

    def _budget(self, space: Space) -> int:
        if self._strategy.trials != "auto":
            return self._strategy.trials or len(space.footprints)
        if not self.has_footprints:
            return TRIALS_WITHOUT_COST_MODEL
        if not self._is_informed:
            return TRIALS
        return LONG_INFORMED_TRIALS if space.problem.is_long else INFORMED_TRIALS

    def _shares(self) -> dict[Space, int]:
        """The next round's trials."""
        left = {each: min(self._budget(each) - len(valid), len(each.untried)) for each, valid in self._valid.items()}
        rounds = INFORMED_ROUNDS if self._is_informed else OTHER_ROUNDS
        shares = {space: min(count, math.ceil(self._budget(space) / rounds)) for space, count in left.items()}
        if self._is_informed:
            # Long calls move the clock. They go last, and each M's together, so that its times compare.
            is_last = all(shares[space] == left[space] for space in left if not space.problem.is_long)
            shares |= {space: left[space] * is_last for space in left if space.problem.is_long}
        return shares

    def _ask(self, studies: Studies) -> dict[tuple[Space, Config], Trial]:
        if len(self.failures) > MAX_FAILURES + 4 * sum(map(len, self._valid.values())):
            return {}
        self._grow()
        wanted, trials = self._shares(), {}
        for turn in range(max(wanted.values())):  # The M take turns, since a round compiles only so much.
            for space in self._chance.sample(list(wanted), len(wanted)):
                if turn < wanted[space]:
                    config, trial = studies.ask(space)
                    trials[space, config] = trial
        return trials

    def _grow(self) -> None:
        measured = list(dict.fromkeys(each.config for valid in self._valid.values() for each in valid))
        for space in self._valid:
            space.include(measured)
            space.explore(self.fastest(space.problem, EXPLORED))
            if len(space.untried) < CHUNK:
                space.draw()
            space.untried.difference_update(self.failures)  # A config that has failed at one M serves no other.

    def _measure(self, jobs: list[tuple[Space, Config]]) -> Iterator[Measurement]:
        jobs.sort(key=lambda job: job[0].problem.m)
        groups = {space: [config for _, config in own] for space, own in itertools.groupby(jobs, lambda job: job[0])}
        for space, configs in groups.items():
            self._worker.prepare(space.problem.key, configs, space.problem.m)
        for space, configs in groups.items():
            for start in range(0, len(configs), CHUNK):
                for result in self._worker.screen(space.problem, configs[start : start + CHUNK]):
                    if result.failure:
                        self.failures.setdefault(result.config, result)
                    else:
                        self._valid[space].append(result)
                    yield result


def _tell(trial: Trial, result: Measurement) -> None:
    if result.failure:
        trial.set_user_attr("failure", result.failure)
        trial.study.tell(trial, state=TrialState.FAIL)
    else:
        trial.study.tell(trial, result.time_us)


def observation(device: Device, measurement: Measurement) -> Observation:
    return Observation(device, measurement.problem, measurement.config, measurement.time_us)
