"""A kernel with no cost model and no history."""

import functools
import itertools
import statistics

import optuna
import pytest

from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.params import params_of
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.core.table import Table
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.tuner.search.ranker import Ranker
from gemmtune.tuner.search.screening import Screening, observation
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.tuning.key_tuner import KeyTuner
from tests.samples import H100
from tests.tuner.fakes import FakeWorker
from tests.tuner.search import imaginary_moe as moe


@functools.cache
def best_us(problem):
    combinations = itertools.product(*moe.SPACE.values())
    return min(filter(None, (moe.formula(problem.key, problem.m, *each) for each in combinations)))


def search(key, ms=moe.MS, ranker=None, **strategy):
    """The share of the best speed that it reaches, and its measurements."""
    problems = [Problem(key, m) for m in ms]
    screening = Screening(problems, FakeWorker(moe.time_us, noise=0.01), Strategy(**strategy), ranker)
    results = list(screening.run())
    shares = (best_us(each) / moe.time_us(each, screening.fastest(each, 1)[0]) for each in problems)
    return statistics.geometric_mean(shares), results


def tuner(time_us=moe.time_us, **strategy):
    return KeyTuner(FakeWorker(time_us), Strategy(**strategy), None, Dispatcher(Table(), Table()))


@pytest.mark.slow
def test_it_nears_exhaustive_search_with_a_small_share_of_the_work():
    share, results = search(moe.declare("experts"))
    assert share > 0.97
    assert len(results) < 1920 * len(moe.MS) / 20
    assert len({each.config for each in results}) < 1920 / 10


def test_a_million_combinations_are_sampled_and_never_listed():
    seen = set()
    key = moe.declare("million", moe.MILLION, valid=lambda config, n, k: seen.add(str(config)) is None)
    assert search(key, moe.MS[::2])[0] > 0.93
    assert len(seen) < 10_000
    with pytest.raises(TuningError, match="1,075,200 combinations, too many"):
        search(key, trials=None)


@pytest.mark.parametrize("sampler", ["ranker", "tpe"])
def test_a_long_range_is_a_range_to_optuna_too(sampler):
    storage, key = optuna.storages.InMemoryStorage(), moe.declare("wide", {"size": range(8, 80_008, 8)})
    tuner(lambda problem, config: params_of(config)["size"], sampler=sampler, trials=6, storage=storage).tune(key, [1])
    best = optuna.load_study(study_name=None, storage=storage).best_trial
    assert best.distributions == {"size": optuna.distributions.IntDistribution(8, 80_000, step=8)}
    assert best.value == best.params["size"]


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_other_samplers_search_a_sampled_space(sampler):
    _, results = search(moe.declare("million", moe.MILLION), [16], sampler=sampler, trials=8)
    assert len({each.config for each in results if not each.failure}) == 8


@pytest.mark.parametrize("space", [moe.SPACE, moe.MILLION])
def test_it_learns_from_other_shapes_and_from_earlier_runs(space):
    first, second, ms, ranker = (
        moe.declare("experts", space),
        moe.declare("experts", space, n=2048),
        (8, 128, 2048),
        Ranker([]),
    )
    _, results = search(first, ms, ranker)
    history = Ranker([observation(H100, each) for each in results if not each.failure])
    alone, after_a_shape, after_a_run = (search(second, ms, each, trials=2)[0] for each in (None, ranker, history))
    assert min(after_a_shape, after_a_run) > max(0.88, alone + 0.05)


def test_if_all_fail_the_search_ends_and_shows_the_first_cause():
    failing = tuner(lambda problem, config: None)
    with pytest.raises(TuningError, match="wrong result") as error:
        failing.tune(moe.declare("million", moe.MILLION), [1, 16])
    assert f"the first was {failing.worker.screened[0][1]}" in str(error.value)
    assert len(failing.worker.screened) < 100


def test_an_untuned_m_takes_the_nearest_winner_rather_than_a_fixed_default():
    key = moe.declare("blocks", {"block": [1, 16, 64, 1024]})
    fitting = tuner(lambda problem, config: 1 if params_of(config)["block"] == problem.m else 2)

    def blocks(entry):
        return [params_of(entry.row(m).config)["block"] for m in (1, 16, 60, 200, 1024, 10**6)]

    entry = fitting.tune(key, [16, 1024])
    assert blocks(entry) == [16, 16, 16, 1024, 1024, 1024]
    assert entry.row(60).timing is None
    assert blocks(fitting.tune(key, [64], entry)) == [16, 16, 64, 64, 1024, 1024]
