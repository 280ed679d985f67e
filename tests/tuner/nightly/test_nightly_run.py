import dataclasses
import json

import pytest

from gemmtune.db import best_config, measurements, store
from gemmtune.db.connection import Database
from gemmtune.db.measurement import Measurement
from gemmtune.db.run import Run
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.keys.ck import CkKey
from gemmtune.kernels.core.problem import Config, Problem
from gemmtune.kernels.core.table import Entry, Row, Timing
from gemmtune.kernels.families.cpu.instances import CpuInstance
from gemmtune.reports import export
from gemmtune.tuner.tuning.key_tuner import KeyTuner
from gemmtune.tuner.workers import supervisor
from tests.db.test_store import accept
from tests.samples import MI300, environment
from tests.tuner.nightly.conftest import JOB, Site


def test_a_second_run_with_nothing_stale_starts_no_worker(site):
    first = site.nightly()
    assert (first.status, len(first.published), first.cells_left) == ("success", 2, 0)
    assert site.table.read_text() == export(db=site.db)
    assert (site.folder / "table.csv").read_bytes().decode() == export(db=site.db, format="csv")
    starts, stamp = site.worker().logged("starts"), site.table.stat().st_mtime_ns
    second = site.nightly()
    assert (second.status, second.tuned) == ("success", [])
    assert (site.worker().logged("starts"), site.table.stat().st_mtime_ns) == (starts, stamp)


def test_the_dry_run_says_what_and_why_and_writes_nothing(site, monkeypatch):
    assert [line.split()[2] for line in site.dry_run()] == ["256x1024", "128x1024"]
    assert "2 values of M: not tuned yet" in site.dry_run()[0]
    assert [path.name for path in site.folder.iterdir()] == ["job.toml"]
    site.nightly()
    assert site.dry_run() == []
    assert "driver changed from 1 to 2" in site.dry_run(driver="2")[0]
    monkeypatch.setattr(CpuInstance, "source_hash", classmethod(lambda cls: "edited"))
    assert "kernel source changed" in site.dry_run()[0]


def test_only_new_problems_are_tuned(site):
    site.nightly()
    site.write(JOB + '[[tune]]\nshapes = "128x1024"\nm = 64')
    run = site.nightly().run
    screened = measurements(site.db).query(f"run == '{run}' and stage == 'screen'")
    assert set(zip(screened.n, screened.m, strict=True)) == {(128, 64)}


def test_a_spent_budget_leaves_the_least_used_for_the_next_run(site):
    site.write("time_budget = 1e-6\n" + JOB)
    summary = site.nightly()
    assert (summary.status, summary.cells_left) == ("success", 3)
    assert best_config(1, 256, 1024, site.db).time_us
    site.write(JOB)
    assert site.nightly().cells_left == 0


def test_a_new_driver_changes_no_row_if_nothing_else_changed(site):
    site.write(JOB.replace("trials = 4", "trials = 99"))
    first = site.nightly()
    before = site.table.read_text()
    assert len(site.nightly(driver="2").published) == 2
    assert {entry.environment.driver for entry in table_file.read(site.table)} == {"2"}
    assert site.table.read_text() == before.replace('"driver": "1"', '"driver": "2"')
    assert export(db=site.db, run=first.run) == before


def test_a_slowdown_of_every_config_is_caught_by_the_baseline(site):
    site.write(JOB.replace("trials = 4", "trials = 99"))  # Both runs then choose the same configs.
    site.nightly()
    before = site.table.read_bytes()
    summary = site.nightly(driver="2", slowdown=1.2)
    assert (summary.status, summary.published) == ("regression", [])
    assert "20% slower than in the last accepted run" in summary.regressions[0]
    assert site.table.read_bytes() == before
    assert site.nightly(driver="2", slowdown=1.2, accept_regressions=True).status == "success"
    assert site.table.read_bytes() != before


@pytest.mark.parametrize("script", [{"slowdown": 1.3, "anchor_us": 65}, {"anchor_us": 30}])
def test_a_slower_card_or_a_faster_baseline_is_no_regression(site, script):
    site.nightly()
    assert site.nightly(driver="2", **script).status == "success"


def test_a_busy_machine_that_delays_most_samples_and_spares_the_baseline_is_no_regression(site):
    site.nightly()
    assert site.nightly(driver="2", delays=(3, 4, 3, 1, 5, 3, 4, 3)).status == "success"


def test_a_faster_baseline_does_not_add_to_the_slowdown_that_is_reported(site):
    site.write(JOB.replace("trials = 4", "trials = 99"))
    site.nightly()
    assert "is 20% slower" in site.nightly(driver="2", slowdown=1.2, anchor_us=10).regressions[0]


def test_a_table_that_loses_to_the_published_one_is_held_back(site, monkeypatch):
    site.nightly()
    tune, slow = KeyTuner.tune, Config("cpu-512x512x1024", 4)

    def choose_badly(*arguments):
        entry = tune(*arguments)
        return dataclasses.replace(entry, rows=[dataclasses.replace(row, config=slow) for row in entry.rows])

    monkeypatch.setattr(KeyTuner, "tune", choose_badly)
    summary = site.nightly(driver="2")
    assert summary.status == "regression"
    assert "slower than the published" in summary.regressions[0]


def test_a_table_that_fails_verification_is_not_published(site):
    summary = site.nightly(bad_rows=True)
    assert (summary.status, site.table.exists()) == ("failure", False)
    assert "wrong result" in summary.errors[0]
    assert len(site.nightly().tuned) == 2


def test_a_failed_config_is_skipped_until_asked_for(site):
    site.write(JOB.replace("trials = 4", "trials = 99"))
    bad = "cpu-64x256x1024"
    assert len(site.nightly(faults={bad: "wrong result"}).failed_configs) == 2  # once for each key, not for each M

    def tries_again(m, **options):
        site.write(JOB.replace("trials = 4", "trials = 99").replace("16", str(m)))
        summary = site.nightly(**options)
        return bad in set(measurements(site.db).query("run == @summary.run").instance) and summary.status == "success"

    assert not tries_again(32)
    assert tries_again(48, retry_failed=True)
    assert tries_again(64)


def test_retrying_failed_configs_tunes_their_keys_though_nothing_is_stale(site):
    site.write(JOB.replace("trials = 4", "trials = 99"))
    site.nightly(faults={"cpu-64x256x1024": "wrong result"})
    assert site.dry_run() == []
    assert "2 values of M: configs failed" in site.dry_run(retry_failed=True)[0]
    assert len(site.nightly(retry_failed=True).published) == 2
    assert site.dry_run(retry_failed=True) == []


def test_running_out_of_memory_on_one_shape_blames_no_config_and_spares_the_others(site, monkeypatch):
    monkeypatch.setattr(supervisor, "BUSY_PAUSES_S", (0,))
    summary = site.nightly(faults={256: "out of memory"})
    assert (summary.status, len(summary.published), summary.cells_left) == ("failure", 1, 2)
    assert measurements(site.db).failure.isna().all()


def test_a_run_that_died_before_the_gate_is_not_repeated(site, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Run, "accept", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            site.nightly()
    assert (site.summary()["status"], len(store.accepted_table(Database(site.db)))) == ("failure", 0)
    assert [line.split()[0] for line in site.dry_run()] == ["gate", "gate"]
    summary = site.nightly()
    assert (summary.tuned, len(summary.published)) == ([], 2)


@pytest.mark.parametrize(("fault", "tuned_again"), [("busy", 0), ("sticky error", 2)])
def test_a_busy_device_at_the_gate_costs_no_tuning_but_a_crash_does(site, monkeypatch, fault, tuned_again):
    monkeypatch.setattr(supervisor, "BUSY_PAUSES_S", (0,))
    summary = site.nightly(faults={"verify": fault})
    assert (summary.status, summary.published, site.table.exists()) == ("failure", [], False)
    summary = site.nightly()
    assert (len(summary.tuned), len(summary.published)) == (tuned_again, 2)


def test_only_a_race_picks_a_winner_since_screening_times_another_way(site):
    site.write(JOB.replace("trials = 4", "trials = 99"))
    site.nightly(flattered="cpu-64x256x1024")
    assert "cpu-64x256x1024" in set(measurements(site.db).query("stage == 'race'").instance)
    best = best_config(1, 128, 1024, site.db)
    assert (best.instance != "cpu-64x256x1024", 100 <= best.time_us < 151) == (True, True)


def test_composable_kernels_entries_are_published_untouched(site):
    site.write(JOB.replace(', "256x1024"', "").replace("[output]", '[output]\nreport = "report.html"'))
    rows = (Row(1, None, Config("theirs", 2), "", Timing(16, 9.0, 9.0, 9.0, 0.0, 0.0)),)
    theirs = [Entry(each, CkKey(128, 1024), rows) for each in (environment(MI300), site.worker().environment)]
    accept(site.db, *theirs)
    run = Run(Database(site.db))
    for each in theirs:
        failed = Measurement(Problem(each.key, 16), Config("broken"), "", "screen", failure="wrong result")
        run.record(each.environment, [failed, Measurement(failed.problem, rows[0].config, "", "screen", (9.0,))])
    assert len(site.dry_run(retry_failed=True)) == 1
    summary = site.nightly()
    assert (summary.status, len(summary.published)) == ("success", 1)
    assert [each for each in table_file.read(site.table) if each.key.op == "ck"] == theirs
    assert "theirs" in (site.folder / "report.html").read_text()


def test_exit_statuses_tell_the_outcomes_apart(site, scripted_command):
    scripts = ({}, {"driver": "2", "slowdown": 2}, {"driver": "2", "bad_rows": True})
    statuses = [(scripted_command(**script), site.summary()["status"]) for script in scripts]
    assert statuses == [(0, "success"), (3, "regression"), (1, "failure")]


def test_yesterdays_summary_does_not_outlive_a_missing_gpu(site, capsys):
    site.nightly()
    site.write('devices = "cuda:99"\n' + JOB)
    assert (site.command(), site.summary()["status"]) == (2, "failure")
    assert capsys.readouterr().err == f"gemmtune: {site.summary()['errors'][0]}\n"


def test_a_blank_db_option_does_not_fall_back_on_the_jobs_database(site, scripted_command, capsys):
    assert (scripted_command("--db", ""), site.db.exists()) == (2, False)  # An unset secret in CI gives this.
    assert "not blank" in capsys.readouterr().err


def test_a_dry_run_leaves_an_empty_database_empty(site, scripted_command, capsys):
    site.db.touch()
    assert (scripted_command("--dry-run"), site.db.read_bytes()) == (0, b"")
    assert capsys.readouterr().out.count("not tuned yet") == 2


def test_a_warning_is_one_line_and_is_given_once(site, scripted_command, capsys):
    (site.folder / "seen.log").write_text("hipblaslt-bench -m 64 -n 1 -k 77\nhipblaslt-bench -m 64 -n 1 -k 128")
    site.write('[[tune]]\nsources = "seen.log"\ndtype = ["fp16", "bf16"]')
    assert scripted_command("--dry-run") == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"gemmtune: warning: {site.folder / 'seen.log'}")


def test_real_kernels_pass_through_two_workers_and_the_gate(tmp_path, device, capsys):
    site = Site(tmp_path)
    site.write(f'devices = ["{device}", "{device}"]\n' + JOB.replace('csv = "table.csv"', 'report = "report.html"'))
    assert (site.command(), capsys.readouterr().out) == (0, "success: 2 tuned, 2 published, 0 values of M left\n")
    assert len(json.loads(site.table.read_text())["entries"]) == 2
    assert "256" in (site.folder / "report.html").read_text()
