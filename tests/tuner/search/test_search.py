import itertools
import statistics

import pytest

from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.fallback import fallbacks
from gemmtune.tuner.search import history
from gemmtune.tuner.search.screening import Screening
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.search.training import trained_ranker
from tests.samples import A100, H100, KEY, ROOT
from tests.tuner.fakes import FakeWorker, modelled

RECORDED = history.read(ROOT / "tests/data/h100_spaces.csv.gz")
TIMES = {(each.problem, each.config): each.time_us for each in RECORDED}
PROBLEMS = list(dict.fromkeys(each.problem for each in RECORDED))
BEST = {problem: min(each.time_us for each in RECORDED if each.problem == problem) for problem in PROBLEMS}


@pytest.fixture(scope="module")
def ranker():
    return trained_ranker(KEY, H100, Strategy())


def replayed_loss(strategy, ranker):
    """A config that was not recorded counts as slow."""
    worker, ratios = FakeWorker(lambda problem, config: TIMES.get((problem, config), 2 * BEST[problem])), []
    for _, problems in itertools.groupby(PROBLEMS, lambda problem: problem.key):
        screening = Screening(list(problems), worker, strategy, ranker)
        list(screening.run())
        ratios += (TIMES[p, screening.fastest(p, 1)[0]] / BEST[p] for p in screening.spaces)
    return statistics.geometric_mean(ratios) - 1


def test_the_ranker_beats_tpe_and_random_on_shapes_that_it_has_not_seen(ranker):
    assert not {each.problem.key for each in history.read()} & {problem.key for problem in PROBLEMS}
    ranked = replayed_loss(Strategy(trials=8), ranker)
    assert ranked < 0.01
    for sampler in ("tpe", "random"):
        assert all(replayed_loss(Strategy(sampler, 16, seed=seed), None) > ranked + 0.02 for seed in (0, 1000))


def test_exhaustive_search_finds_the_best():
    assert replayed_loss(Strategy(trials=None), None) == 0


def test_the_fallback_is_near_the_best_of_all_candidates():
    ratios = [TIMES[problem, fallbacks(problem, H100)[0]] / BEST[problem] for problem in PROBLEMS]
    assert statistics.geometric_mean(ratios) < 1.025
    assert max(ratios) < 1.1


def test_the_ranker_learns_during_the_run(ranker):
    """On this device a split of K costs far more than any history says, and the second round should know it."""
    worker = FakeWorker(lambda problem, config: TIMES[problem, config] * (1 if config.kbatch == 1 else 1.5))
    list(Screening(PROBLEMS, worker, Strategy(trials=16), ranker).run())
    unsplit = [config.kbatch == 1 for _, config in worker.screened]
    first, second = sum(unsplit[: len(unsplit) // 2]), sum(unsplit[len(unsplit) // 2 :])
    assert second > 1.5 * first


@pytest.mark.parametrize("sampler", ["ranker", "tpe", "random"])
def test_the_budget_counts_distinct_valid_measurements(sampler, ranker):
    problem = Problem(KEY, 32)
    worker = FakeWorker(lambda problem, config: None if config.kbatch == 2 else modelled(problem, config))
    results = list(Screening([problem], worker, Strategy(sampler, 13), ranker).run())
    assert sum(not each.failure for each in results) == 13
    assert len(set(worker.screened)) == len(results)
    assert {each.config for each in results} <= catalog.candidates(problem, H100).keys()


def test_a_budget_beyond_the_space_ends_with_the_space():
    problem = Problem(KEY, 1)
    results = list(Screening([problem], FakeWorker(modelled), Strategy("random", 999, "ampere"), None).run())
    assert sorted(each.config for each in results) == sorted(catalog.candidates(problem, H100, "ampere"))


def test_only_m_tiles_that_cannot_win_are_left_out():
    def block_ms(m):
        return {each.block_m for each in catalog.candidates(Problem(KEY, m), H100, "hopper").values()}

    assert block_ms(1) == {8}
    assert block_ms(100) == {16, 24, 32, 48, 64, 112}
    assert min(block_ms(4096)) == 64
    assert catalog.candidates(Problem(KEY, 100), A100)
