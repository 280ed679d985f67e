import dataclasses
import functools
import itertools
import statistics

import pytest

from gemmtune.kernels.core.buckets import M_BUCKETS, bucket_above
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.core.table import Table
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.kernels.dispatch.fallback import fallbacks
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.tuner.search.ranker import Ranker
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.selection.race import TIE
from gemmtune.tuner.tuning import key_tuner
from gemmtune.tuner.tuning.key_tuner import KeyTuner
from tests.samples import H100, environment
from tests.tuner.fakes import FakeWorker, modelled

KEY = Int4Key(5120, 5120)
true_time = functools.cache(modelled)


def tuner(worker=None, **options):
    return KeyTuner(worker or FakeWorker(true_time, **options), Strategy(), Ranker([]), Dispatcher(Table(), Table()))


@pytest.fixture(scope="module")
def first_run():
    return tuner(noise=0.01).tune(KEY, M_BUCKETS)


def test_a_full_run_measures_every_row_and_merges_buckets(first_run):
    assert all(row.timing and row.timing.time_us <= row.timing.fallback_us for row in first_run.rows)
    assert len({first_run.row(m) for m in M_BUCKETS}) < len(M_BUCKETS)


def test_the_table_is_near_the_best_between_the_buckets(first_run):
    losses = []
    for problem in (Problem(KEY, m) for m in (3, 19, 41, 77, 131, 201, 300, 777, 3000)):
        best = min(true_time(problem, config) for config in catalog.candidates(problem, H100))
        losses.append(true_time(problem, first_run.row(problem.m).config) / best)
    assert statistics.geometric_mean(losses) < 1.03


def test_another_run_measures_afresh_and_noise_changes_no_row(first_run):
    """Now and then it races an M that the first passed over, and finds a true gain there."""
    again = tuner(noise=0.01, seed=1).tune(KEY, M_BUCKETS, first_run)
    ends = {row.m_max or M_BUCKETS[-1] for row in (*first_run.rows, *again.rows)}
    changed = [Problem(KEY, m) for m in ends if again.row(m).config != first_run.row(m).config]
    assert len(changed) <= 1
    for each in changed:
        assert true_time(each, first_run.row(each.m).config) > TIE * true_time(each, again.row(each.m).config)
    assert again.row(1).timing != first_run.row(1).timing


def test_an_m_inside_a_bucket_gets_a_tile_that_fits_it(first_run):
    def loss(problem, config):
        return true_time(problem, config) / min(true_time(problem, c) for c in catalog.candidates(problem, H100))

    problems = [Problem(KEY, m) for m in (520, 1040, 1170, 2060, 2153)]
    with_the_buckets_winner = [loss(each, first_run.row(bucket_above(each.m)).config) for each in problems]
    assert max(loss(each, first_run.row(each.m).config) for each in problems) < 1.03 < max(with_the_buckets_winner)


def test_tuning_one_m_keeps_the_other_rows(first_run):
    again = tuner().tune(KEY, [64], first_run)
    assert [again.row(m) for m in (1, 1000, 10**6)] == [first_run.row(m) for m in (1, 1000, 10**6)]


@pytest.mark.parametrize("change", ["driver", "source"])
def test_stale_rows_lose_their_times_and_their_seat(first_run, change):
    stale, old = first_run, first_run.row(64).config
    if change == "source":
        stale = dataclasses.replace(stale, rows=[dataclasses.replace(row, source="old") for row in stale.rows])
    else:
        stale = dataclasses.replace(stale, environment=environment(driver="570"))
    worker = FakeWorker(
        lambda problem, config: 102 if config == old else 110 if config in fallbacks(problem, H100) else 100
    )
    assert tuner(worker).tune(KEY, [64], first_run).row(64).config == old
    again = tuner(worker).tune(KEY, [64], stale)
    assert again.row(64).config != old
    assert (again.row(1000).config, again.row(1000).timing) == (first_run.row(1000).config, None)


def test_a_run_cut_short_leaves_a_whole_table(monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(key_tuner.time, "monotonic", lambda: next(ticks))
    entry = tuner().tune(KEY, M_BUCKETS, seconds=20)
    monkeypatch.undo()
    assert entry.row(1).timing
    assert entry.row(8192).timing is None
    assert entry.row(8192).config == fallbacks(Problem(KEY, 8192), H100)[0]


def test_a_config_that_has_failed_serves_no_untuned_m():
    default = fallbacks(Problem(KEY, 4096), H100)[0]
    entry = dataclasses.replace(tuner(), has_failed=lambda key, config: config == default).tune(KEY, [16])
    assert default not in {row.config for row in entry.rows}
