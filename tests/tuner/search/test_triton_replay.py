"""The search of a kernel that it knows nothing of, on real Triton kernels' recorded times."""

import csv
import gzip
import statistics

import pytest

from gemmtune.kernels.core.params import params_of
from gemmtune.kernels.core.problem import Config, Problem
from gemmtune.tuner.search.screening import Screening
from gemmtune.tuner.search.strategy import Strategy
from tests.samples import ROOT
from tests.tuner.fakes import FakeWorker
from tests.tuner.search.imaginary_moe import declare


def recorded(name):
    """By M and config. None where the config failed."""
    with gzip.open(ROOT / f"tests/data/h100_{name}.csv.gz", "rt", newline="") as file:
        _, *rows = csv.reader(file)
    times = {}
    for m, instance, kbatch, time_us in rows:
        times.setdefault(int(m), {})[Config(instance, int(kbatch))] = float(time_us) if time_us else None
    return times


def share_of_the_best_speed(times, strategy):
    key = declare("recorded", [params_of(config) for config in times[16]], n=4096, k=4096)
    worker = FakeWorker(lambda problem, config: times[problem.m][config])
    screening = Screening([Problem(key, m) for m in times], worker, strategy, None)
    list(screening.run())
    found = {problem.m: screening.fastest(problem, 1)[0] for problem in screening.spaces}
    return statistics.geometric_mean(min(filter(None, own.values())) / own[found[m]] for m, own in times.items())


def mean_share(times, sampler):
    return statistics.fmean(share_of_the_best_speed(times, Strategy(sampler, seed=seed)) for seed in range(4))


@pytest.mark.slow
def test_the_ranker_nears_the_best_and_beats_as_many_random_trials():
    times = recorded("split_k")
    assert mean_share(times, "ranker") > max(0.94, mean_share(times, "random") + 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral_moe"])
def test_the_ranker_nears_the_best_of_vllms_moe_configs(name):
    assert mean_share(recorded(name), "ranker") > 0.97
