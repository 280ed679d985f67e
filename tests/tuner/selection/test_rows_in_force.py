"""What tuning a key again may change, and what it must leave."""

import dataclasses

import pytest

from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.problem import Config, Problem
from gemmtune.kernels.core.table import Entry, Table, Timing
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.kernels.dispatch.fallback import fallbacks
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.selection.ranges import make_row
from gemmtune.tuner.tuning.key_tuner import KeyTuner
from tests.samples import H100, KEY, LARGE, SMALL, environment
from tests.tuner.fakes import FakeWorker, modelled

AMPERE = Config("ampere-16x64x128-w1-s4")


def tuner(time_us=modelled, family=None, **options):
    return KeyTuner(
        FakeWorker(time_us), Strategy(trials=2, family=family), None, Dispatcher(Table(), Table()), **options
    )


def entry(*spans, is_timed=True, driver="580"):
    """Each span is its last M and its config."""
    starts = [1, *(top + 1 for top, _ in spans[:-1])]
    rows = [
        make_row(KEY, start, top, config, Timing(top or start, 1, 1, 1, 1, 1) if is_timed else None)
        for start, (top, config) in zip(starts, spans, strict=True)
    ]
    return Entry(environment(driver=driver), KEY, rows)


def test_rows_above_8192_get_ranges_and_outlast_tuning_8192_again():
    first = tuner().tune(KEY, [8192, 16384, 32768])
    assert [first.row(m).timing.measured_m >= m for m in (8192, 16384, 32768)] == [True] * 3
    assert all(first.row(m).timing for m in (9000, 20000, 10**6))
    again = tuner(lambda problem, config: 2 if config == first.row(8192).config else 1).tune(KEY, [8192], first)
    assert again.row(8192).config != first.row(8192).config
    for m in (16384, 32768, 10**6):
        assert (again.row(m).config, again.row(m).timing) == (first.row(m).config, first.row(m).timing)


@pytest.mark.parametrize("is_timed", [True, False])
def test_the_last_winner_stops_at_the_next_chosen_row(is_timed):
    again = tuner().tune(KEY, [8192], entry((12000, SMALL), (None, AMPERE), is_timed=is_timed))
    assert again.row(12001).config == AMPERE != again.row(8192).config


def test_the_last_winner_has_no_end_where_only_defaults_lie_above():
    assert tuner().tune(KEY, [8192], tuner().tune(KEY, [16])).rows[-1].timing.measured_m == 8192


def test_a_row_of_another_family_stays_until_it_loses():
    previous = entry((None, SMALL))
    assert tuner(lambda problem, c: 1 if c == SMALL else 2, "ampere").tune(KEY, [16], previous).row(16).config == SMALL
    assert tuner(lambda problem, c: 2 if c == SMALL else 1, "ampere").tune(KEY, [16], previous).row(16).config != SMALL


def test_a_row_inside_a_bucket_is_raced_at_its_own_m():
    def time_us(problem, config):
        return 1 if config == SMALL and problem.m <= 100 else 3 if config in (SMALL, LARGE) else 2

    again = tuner(time_us).tune(KEY, [112], entry((100, SMALL), (None, LARGE)))
    assert again.row(100).config == SMALL
    assert again.row(101).config == again.row(112).config not in (SMALL, LARGE)


@pytest.mark.parametrize("previous", [entry((None, SMALL), driver="570"), entry((None, SMALL), is_timed=False)])
def test_a_stale_or_imported_row_must_lose_twice(previous):
    upset = iter([2])
    worker = FakeWorker(lambda problem, config: next(upset, 0.5) if config == SMALL else 1)
    worker.screen = FakeWorker(lambda problem, config: 9 if config == SMALL else 1).screen
    assert dataclasses.replace(tuner(), worker=worker).tune(KEY, [16], previous).row(16).config == SMALL


def test_a_denied_config_is_neither_measured_nor_used():
    assert fallbacks(Problem(KEY, 16), H100)[0].instance.startswith("hopper")
    denying = tuner(is_denied=lambda key, config: config.instance.startswith("hopper"))
    assert all(row.config.instance.startswith("ampere") for row in denying.tune(KEY, [16]).rows)
    assert [config.instance[:6] for _, config in denying.worker.screened] == ["ampere"] * 2
    with pytest.raises(TuningError, match="is denied"):
        tuner(is_denied=lambda key, config: True).tune(KEY, [16])
