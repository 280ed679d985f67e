"""Every log here is synthetic."""

import math
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from gemmtune.db import best_config, measurements
from gemmtune.kernels.families.ck.instances import BY_NAME
from tests.tuner.ck.standin import GPU, LATE_LIST, LIST_OF_2025, ROCMINFO, output


def best(m, n=8192, k=29696):
    found = best_config(m, n, k)
    return BY_NAME[found.instance].id, found.kbatch, found.time_us


def contents():
    with closing(sqlite3.connect("gemmtune.db")) as connection:
        return list(connection.iterdump())


def test_importing_again_changes_nothing_even_after_newer_results(imported, gemmtune):
    first = output(kbatch=4, wrong=[(0, 4)])
    assert "Added 34 measurements, of which 1 failed" in imported(first, first).out
    imported(output(kbatch=4, times={(9, 4): 0.5}))
    before = contents()
    assert "Added 0 measurements" in imported(first).out
    Path("sweep.log").rename("other name.log")
    gemmtune("ck import 'other name.log' 'other name.log'")
    assert contents() == before
    assert best(16) == (9, 4, 500)


def test_a_result_that_failed_verification_never_wins(imported):
    times = {(8, 4): 0.01, (18, 2): 0.02}
    imported(output(16, kbatch=0, times=times, wrong=[(8, 4)]), output(32, kbatch=0, times=times))
    assert best(16) == best(32) == (18, 2, 20)
    imported(output(kbatch=4, times={(8, 4): 0.005}))
    assert best(16) == (18, 2, 20)


def test_a_shape_with_only_failures_gets_no_rows_and_spares_the_others(imported):
    failed = output(n=4096, kbatch=2, wrong=[(each, 2) for each in LATE_LIST])
    assert "4096x29696 has failed verification" in imported(failed, output(kbatch=4), status=1).err
    assert best(16) == (8, 4, 50)
    with pytest.raises(LookupError):
        best(16, n=4096)


def test_a_kbatch_that_reads_the_wrong_scales_never_wins(imported):
    warnings = imported(output(kbatch=0, times={(36, 16): 0.01, (8, 4): 0.05})).err
    assert warnings.count("wrong scales") == 1
    assert "KBatch 29, 58 is legal but was not measured" in warnings
    assert best(16) == (8, 4, 50)


@pytest.mark.parametrize(("listed", "winner"), [(LATE_LIST, 8), (LATE_LIST, 16), (LIST_OF_2025, 7), (LIST_OF_2025, 13)])
def test_the_right_one_of_two_instances_that_print_alike_wins(imported, listed, winner):
    imported(output(listed=listed, times={(winner, 1): 0.5}))
    assert best(16) == (winner, 1, 500)


def test_a_time_that_is_not_a_positive_number_never_wins(imported):
    times = {(0, 1): -0.004, (1, 1): 0, (3, 1): math.nan, (4, 1): math.inf, (9, 1): 0.5}
    assert "not a positive number" in imported(output(times=times)).err
    assert best(16) == (9, 1, 500)


def test_times_with_and_without_rotation_never_compete(imported):
    rotated, cached = output(kbatch=4), output(rotating=0, times={(9, 1): 0.001})
    assert "do not compare" in imported(rotated, cached, status=2).err
    imported(cached, output(1, rotating=0))
    imported(rotated)
    assert (best(16), best(1)) == ((8, 4, 50), (0, 1, None))


def test_a_problem_that_nothing_fits_is_reported(imported):
    assert "none of rtp-llm" in imported(output(k=100), status=2).err
    assert "usable result for ck 8192x100" in imported(output(k=100), output(kbatch=4)).err
    assert set(measurements().k) == {29696}


def test_a_winner_serves_down_to_the_m_below_and_the_fallback_serves_above(imported):
    imported(output(32, kbatch=8))
    imported(output(16, kbatch=4))
    assert [best(m)[:2] for m in (1, 16, 17, 32, 33)] == [(8, 4), (8, 4), (18, 8), (18, 8), (36, 1)]
    imported(output(8192))
    assert best(33)[:2] == best(10**6)[:2] == (0, 1)


@pytest.mark.parametrize("run", [{"n": 8194}, {"n": 8192, "wrong": [(36, 1)]}])
def test_a_fallback_that_cannot_run_or_is_wrong_serves_nothing(imported, run):
    imported(output(times={(5, 1): 0.5}, **run))
    assert best(17, run["n"]) == (5, 1, None)


def test_one_bad_log_stores_nothing(gemmtune):
    Path("good.log").write_text(ROCMINFO + output())
    Path("bad.log").write_text(ROCMINFO + output()[:-300])
    assert "bad.log, line" in gemmtune("ck import good.log bad.log", 2).err
    assert not Path("gemmtune.db").exists()


def test_the_gpu_comes_from_rocminfo_or_the_user(imported, gemmtune):
    imported(output())
    (row,) = measurements()[["device", "arch", "sm_count", "driver"]].drop_duplicates().itertuples(index=False)
    assert tuple(row) == (GPU, "gfx942", 304, "6.10.5")
    assert "several kinds" in imported(ROCMINFO.replace("304", "80"), output(), status=2).err
    Path("bare.log").write_text(output())
    assert "--device" in gemmtune("ck import bare.log", 2).err
    for device in ("MI300X", "a,sm_90,132", "a,gfx942,0", "\udcff,gfx942,304"):
        assert "NAME,ARCH" in gemmtune(f"ck import bare.log --device {device}", 2).err
    gemmtune("ck import bare.log --device 'Mine, too, gfx90a, 104'")
    assert best_config(1, 8192, 29696, device="mine").device == "Mine, too"


def test_rows_above_8192_outlive_another_run_at_8192(imported):
    imported(output(8192), output(16384, times={(9, 1): 0.001}))
    above = best(16384)
    imported(output(8192, times={(37, 1): 0.001}))
    assert (best(8193), best(10**6)) == (above, above)
    assert best(8192) != above


def test_each_shape_may_have_its_own_iterations(imported):
    imported(output(n=1024, k=1024, iterations=993), output())
    assert best_config(16, 1024, 1024).time_us
    assert "do not compare" in imported(output(iterations=993), output(), status=2).err
