import pytest

from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.problem import Config, Problem
from gemmtune.tuner.selection.race import Finalists, Selector
from tests.samples import KEY
from tests.tuner.fakes import FakeWorker

A, B, FALLBACK = Config("a"), Config("b"), Config("fallback")


def choose(times, noise=0.0, seed=0, fails_audit=(), **roles):
    worker = FakeWorker(lambda problem, config: {FALLBACK: 150, **times}[config], noise, seed, fails_audit=fails_audit)
    return Selector(worker).choose(Problem(KEY, 16), Finalists([A, B], FALLBACK, **roles))


def test_a_lucky_sample_does_not_unseat_the_incumbent():
    kept = [choose({A: 100, B: 102}, 0.05, seed, incumbent=A).config == A for seed in range(300)]
    assert all(kept)


def test_the_faster_of_two_close_configs_mostly_wins_under_noise():
    assert sum(choose({A: 102, B: 100}, 0.05, seed).config == B for seed in range(300)) > 210


def test_the_incumbent_goes_when_it_clearly_loses():
    assert choose({A: 102, B: 100}, 0.002, incumbent=A).config == A
    assert choose({A: 106, B: 100}, 0.002, incumbent=A).config == B


def test_no_winner_is_slower_than_the_fallback():
    assert choose({A: 102, B: 103, FALLBACK: 100}, incumbent=A).config == FALLBACK
    assert choose({A: 100.5, B: 103, FALLBACK: 100}, neighbour=A).config == FALLBACK


def test_the_neighbour_is_kept_only_if_it_ties():
    assert choose({A: 100.5, B: 100}, neighbour=A).config == A
    assert choose({A: 101.5, B: 100}, neighbour=A).config == B


def test_the_interval_holds_the_true_time_about_95_times_in_100():
    timings = [choose({A: 100, B: 200}, 0.03, seed).timing for seed in range(400)]
    assert 365 <= sum(each.low_us <= 100 <= each.high_us for each in timings) <= 393


def test_a_wrong_config_never_wins():
    assert choose({A: None, B: 100}, incumbent=A).config == B
    assert choose({A: 50, B: 100}, fails_audit=[A]).config == B
    with pytest.raises(TuningError, match="no config gives a right result"):
        choose({A: None, B: None, FALLBACK: None})
