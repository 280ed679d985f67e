"""Searches each M of one key for its fast configs."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import optuna
from optuna.trial import TrialState

from gemmtune.db.measurement import Measurement
from gemmtune.db.store import Observation
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.dispatch.cost import Array, Launches
from gemmtune.tuner.measure.worker import Worker
from gemmtune.tuner.search.ranker import Ranker
from gemmtune.tuner.search.sampler import RankedSampler
from gemmtune.tuner.search.space import Space

SAMPLERS = ("ranker", "tpe", "random")
RANKER_ROUNDS, OTHER_ROUNDS = 2, 8
CHUNK = 16  # configs that the worker gets at once


@dataclass(frozen=True)
class Strategy:
    sampler: str = "ranker"
    trials: int | None = 16  # valid measurements for each M; None measures every candidate
    family: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.sampler not in SAMPLERS:
            raise InputError(f"there is no sampler {self.sampler!r}; choose from {', '.join(SAMPLERS)}")
        if self.trials is not None and self.trials < 1:
            raise InputError(f"trials must be at least 1, not {self.trials}")


class Screening:
    """Trials come in rounds. All of a round's are asked for at once, so that they compile while the first ones run,
    and the ranker learns from every M between rounds. Without a ranker, TPE explores in its place.
    """

    def __init__(self, problems: Sequence[Problem[Key]], worker: Worker, strategy: Strategy, ranker: Ranker | None):
        self._worker, self._strategy = worker, strategy
        self._device = worker.environment.device
        self._ranker = ranker if strategy.sampler == "ranker" and strategy.trials else None
        self._spaces = {problem: Space(problem, self._device, strategy.family) for problem in problems}
        self._valid: dict[Problem[Key], list[Measurement]] = {problem: [] for problem in problems}

    @property
    def planned(self) -> int:
        return sum(min(len(space.configs), self._strategy.trials or 1 << 30) for space in self._spaces.values())

    def fastest(self, problem: Problem[Key], count: int) -> list[Config]:
        return [each.config for each in sorted(self._valid[problem], key=lambda each: each.time_us)[:count]]

    def run(self) -> Iterator[Measurement]:
        """Yields after each measurement, and may be abandoned at any point."""
        if self._strategy.trials is None:
            yield from self._measure([(problem, c) for problem, space in self._spaces.items() for c in space.configs])
            return
        with _quiet_optuna():
            studies = [optuna.create_study(sampler=sampler) for sampler in self._samplers()]
        while trials := self._ask(studies, self._strategy.trials):
            results = self._measure([(problem, config) for problem, config, _ in trials])
            for (_, _, trial), result in zip(trials, results, strict=True):
                with _quiet_optuna():
                    if result.failure:
                        trial.study.tell(trial, state=TrialState.FAIL)
                    else:
                        trial.study.tell(trial, result.time_us)
                yield result

    def _samplers(self) -> list[optuna.samplers.BaseSampler]:
        if self._ranker:
            priors = self._for_each_space(self._ranker.prior)
            return [RankedSampler(space, prior) for space, prior in zip(self._spaces.values(), priors, strict=True)]
        seeds = [self._strategy.seed + problem.m for problem in self._spaces]
        if self._strategy.sampler == "random":
            return [optuna.samplers.RandomSampler(seed) for seed in seeds]
        return [optuna.samplers.TPESampler(n_startup_trials=4, seed=seed) for seed in seeds]

    def _ask(self, studies: list[optuna.Study], budget: int) -> list[tuple[Problem[Key], Config, optuna.Trial]]:
        share = math.ceil(budget / (RANKER_ROUNDS if self._ranker else OTHER_ROUNDS))
        wanted = [
            0 if space.exhausted else min(share, budget - len(self._valid[problem]))
            for problem, space in self._spaces.items()
        ]
        if self._ranker and any(wanted):
            self._ranker.learn([observation(self._device, each) for valid in self._valid.values() for each in valid])
            for study, correction in zip(studies, self._for_each_space(self._ranker.correction), strict=True):
                assert isinstance(study.sampler, RankedSampler)
                study.sampler.correct(correction)
        trials = []
        for (problem, space), study, count in zip(self._spaces.items(), studies, wanted, strict=True):
            for _ in range(count):
                if not space.exhausted:
                    trial = study.ask(space.distributions)
                    trials.append((problem, space.take(trial.params), trial))
        return trials

    def _for_each_space(self, predict: Callable[[Launches], Array]) -> list[Array]:
        """One prediction for all spaces, since a call costs more than a row."""
        launches = [space.launches for space in self._spaces.values()]
        joined = Launches(*map(np.concatenate, zip(*launches, strict=True)))
        return np.split(predict(joined), np.cumsum([len(each.m) for each in launches[:-1]], dtype=int))

    def _measure(self, jobs: list[tuple[Problem[Key], Config]]) -> Iterator[Measurement]:
        if jobs:
            self._worker.prepare(jobs[0][0].key, [config for _, config in jobs])
        for problem, group in itertools.groupby(jobs, lambda job: job[0]):
            configs = [config for _, config in group]
            for start in range(0, len(configs), CHUNK):
                results = self._worker.screen(problem, configs[start : start + CHUNK])
                self._valid[problem] += (result for result in results if not result.failure)
                yield from results


def observation(device: Device, measurement: Measurement) -> Observation:
    return Observation(device, measurement.problem, measurement.config, measurement.time_us)


@contextlib.contextmanager
def _quiet_optuna() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)
