"""An Optuna study for each M of a key."""

import contextlib
import copy
import threading
import uuid
from _thread import LockType
from collections.abc import Iterator, Mapping, Sequence

import optuna
from optuna.distributions import IntDistribution
from optuna.samplers import BaseSampler, TPESampler

from gemmtune.kernels.core.problem import Config
from gemmtune.tuner.search.samplers import NearestSampler, RankedSampler, UniformSampler
from gemmtune.tuner.search.space import Space
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.search.surrogate import Surrogate


class Studies:
    """They are new in every run, since times from different days do not compare."""

    def __init__(self, spaces: Sequence[Space], strategy: Strategy, surrogate: Surrogate | None) -> None:
        run = uuid.uuid4().hex[:8]
        named = {f"{space.problem} on {space.device.name} ({run})": space for space in spaces}
        self.ranked = RankedSampler(named, surrogate, strategy.seed) if surrogate else None
        self._studies: dict[Space, optuna.Study] = {}
        for name, space in named.items():
            sampler = self.ranked or _sampler(named, strategy, space.problem.m)
            with _quiet_optuna():
                study = optuna.create_study(storage=strategy.storage, sampler=sampler, study_name=name)
            key = space.problem.key
            study.set_user_attr("problem", {"op": key.op, **key.fields, "m": space.problem.m})
            self._studies[space] = study

    def ask(self, space: Space) -> tuple[Config, optuna.Trial]:
        trial = self._studies[space].ask()
        params = {name: _suggest(trial, name, space) for name in trial.relative_params}
        config = space.config(params)
        assert config is not None
        trial.set_user_attr("instance", config.instance)
        space.untried.remove(config)
        return config, trial


def _suggest(trial: optuna.Trial, name: str, space: Space) -> object:
    if isinstance(numbers := space.distributions[name], IntDistribution):
        return trial.suggest_int(name, numbers.low, numbers.high, step=numbers.step)
    return trial.suggest_categorical(name, space.choices[name])


def _sampler(spaces: Mapping[str, Space], strategy: Strategy, m: int) -> BaseSampler:
    if isinstance(strategy.sampler, BaseSampler):
        # Most samplers can serve only one study, so each gets a copy. The genetic ones hold a lock, which has none.
        locks = (each for each in vars(strategy.sampler).values() if isinstance(each, LockType))
        return NearestSampler(spaces, copy.deepcopy(strategy.sampler, {id(lock): threading.Lock() for lock in locks}))
    if strategy.sampler == "random":
        return UniformSampler(spaces, strategy.seed + m)
    return NearestSampler(spaces, TPESampler(n_startup_trials=4, seed=strategy.seed + m))


@contextlib.contextmanager
def _quiet_optuna() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)
