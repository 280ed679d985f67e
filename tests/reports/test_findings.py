import pytest

from gemmtune.db.connection import Database
from gemmtune.db.run import Run
from gemmtune.kernels.core.problem import MEMORY_BOUND_ROWS
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.reports.history import drift
from gemmtune.reports.page.findings import gather
from gemmtune.reports.page.roofline import roofline
from tests.reports.entries import publish, ranges, timing
from tests.samples import KEY, LARGE, SMALL, entry


def measured(*timings, **options):
    starts = [1, *(at.measured_m + 1 for at in timings[:-1])]
    return ranges(*((m, SMALL, at) for m, at in zip(starts, timings, strict=True)), **options)


def test_the_roofline_joins_the_read_to_the_best_dense_matmul():
    roof = roofline(measured(timing(16, 15, 13), timing(128, 26, 50), timing(512, 90, 100), timing(1024, 170, 160)))
    assert roof.time_us(1) == pytest.approx(13 * KEY.traffic_bytes(1) / KEY.weight_bytes())
    assert roof.time_us(2048) == pytest.approx(320)


def test_the_roofline_tells_the_baselines_apart_where_the_workload_does():
    assert roofline(measured(timing(MEMORY_BOUND_ROWS, 15, 13))).bytes_per_us == KEY.weight_bytes() / 13
    assert roofline(measured(timing(MEMORY_BOUND_ROWS + 1, 15, 50))) is None


def test_a_dense_matmul_that_waits_for_memory_sets_no_roof():
    assert roofline(measured(timing(16, 15, 13), timing(128, 26, 50))).time_us(128) < 26


def test_rows_that_are_shared_among_many_weights_set_no_compute_roof_until_they_fill_the_device():
    class Experts(Int4Key):
        def weight_bytes(self):
            return 64 * super().weight_bytes()

    assert roofline(measured(timing(1024, 90, 100), key=Experts(512, 512))) is None
    assert roofline(measured(timing(16384, 90, 100), key=Experts(512, 512))).time_us(16384) == pytest.approx(100)


def test_runs_compare_by_the_ratio_to_the_baseline_at_equal_m():
    base = measured(timing(8, 10, 10), timing(16, 10, 10), timing(32, 10, 10), timing(48, 10, 0))
    throttled = measured(timing(8, 20, 20), timing(16, 24.2, 20), timing(24, 99, 1), timing(48, 99, 1))
    found = drift(throttled, base)
    assert (found.low, found.mean, found.high) == pytest.approx((1, 1.1, 1.21))
    assert drift(measured(timing(9, 10, 10)), base) is None


def test_the_summary_counts_only_what_the_latest_run_changed(tmp_path):
    db, other = tmp_path / "t.db", Int4Key(64, 128)
    publish(db, measured(timing(8, 10, 10)), measured(timing(8, 10, 10), key=other))
    publish(db, ranges((1, LARGE, timing(8, 50, 10)), key=other))
    publish(db, ranges((1, LARGE, timing(8, 11, 10))))
    findings = gather(db, {})
    assert [len(shape.change.ranges) for shape in findings.shapes] == [1, 1]
    assert (findings.last_changes, findings.last_drift) == (1, pytest.approx(1.1))


def test_a_run_that_accepts_a_key_twice_is_one_run(tmp_path):
    run = Run(Database(tmp_path / "t.db", create=True))
    for each in (entry(small=LARGE), entry()):
        run.accept(run.propose(each))
    (shape,) = gather(tmp_path / "t.db", {}).shapes
    assert [each.entry for each in shape.acceptances] == [entry()]
