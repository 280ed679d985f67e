import dataclasses
import json

import pytest

from gemmtune.db import best_config, measurements, store
from gemmtune.db.connection import Database
from gemmtune.db.run import Run
from gemmtune.kernels import table_file
from gemmtune.kernels.int4.families.cpu import CpuInstance
from gemmtune.kernels.problem import Config
from gemmtune.reports import export
from gemmtune.tuner.cli import main
from gemmtune.tuner.measure import supervisor
from gemmtune.tuner.nightly import night
from gemmtune.tuner.tuning import Tuner
from tests.tuner.nightly.conftest import JOB
from tests.tuner.scripted import InlineLink


def test_a_second_night_with_nothing_stale_starts_no_worker(site):
    first = site.night()
    assert (first.status, len(first.published), first.cells_left) == ("success", 2, 0)
    assert site.table.read_text() == export(db=site.db)
    assert (site.folder / "table.csv").read_bytes().decode() == export(db=site.db, format="csv")
    starts, stamp = site.worker().logged("starts"), site.table.stat().st_mtime_ns
    second = site.night()
    assert (second.status, second.tuned) == ("success", [])
    assert (site.worker().logged("starts"), site.table.stat().st_mtime_ns) == (starts, stamp)


def test_the_dry_run_says_what_and_why_and_writes_nothing(site, monkeypatch):
    assert [line.split()[2] for line in site.dry_run()] == ["256x1024", "128x1024"]
    assert "2 values of M: not tuned yet" in site.dry_run()[0]
    assert [path.name for path in site.folder.iterdir()] == ["job.toml"]
    site.night()
    assert site.dry_run() == []
    assert "driver changed from 1 to 2" in site.dry_run(driver="2")[0]
    monkeypatch.setattr(CpuInstance, "source_hash", classmethod(lambda cls: "edited"))
    assert "kernel source changed" in site.dry_run()[0]


def test_only_new_problems_are_tuned(site):
    site.night()
    site.write(JOB + '[[tune]]\nshapes = "128x1024"\nm = 64')
    run = site.night().run
    screened = measurements(site.db).query(f"run == '{run}' and stage == 'screen'")
    assert set(zip(screened.n, screened.m, strict=True)) == {(128, 64)}


def test_a_spent_budget_leaves_the_least_used_for_the_next_night(site):
    site.write("time_budget = 1e-6\n" + JOB)
    summary = site.night()
    assert (summary.status, summary.cells_left) == ("success", 3)
    assert best_config(1, 256, 1024, site.db).time_us
    site.write(JOB)
    assert site.night().cells_left == 0


def test_a_new_driver_changes_no_row_if_nothing_else_changed(site):
    first = site.night()
    before = site.table.read_text()
    assert len(site.night(driver="2").published) == 2
    assert {entry.environment.driver for entry in table_file.read(site.table)} == {"2"}
    assert export(db=site.db, run=first.run) == before


def test_a_slowdown_of_every_config_is_caught_by_the_anchor(site):
    site.write(JOB.replace("trials = 4", "trials = 99"))  # Both nights then choose the same configs.
    site.night()
    before = site.table.read_bytes()
    summary = site.night(driver="2", slowdown=1.2)
    assert (summary.status, summary.published) == ("regression", [])
    assert "20% slower than on the last accepted night" in summary.regressions[0]
    assert site.table.read_bytes() == before
    assert site.night(driver="2", slowdown=1.2, accept_regressions=True).status == "success"
    assert site.table.read_bytes() != before


@pytest.mark.parametrize("script", [{"slowdown": 1.3, "anchor_us": 65}, {"anchor_us": 30}])
def test_a_slower_card_or_a_faster_anchor_is_no_regression(site, script):
    site.night()
    assert site.night(driver="2", **script).status == "success"


def test_a_table_that_loses_to_the_published_one_is_held_back(site, monkeypatch):
    site.night()
    tune, slow = Tuner.tune, Config("cpu-512x512x1024", 4)

    def choose_badly(*arguments):
        entry = tune(*arguments)
        return dataclasses.replace(entry, rows=[dataclasses.replace(row, config=slow) for row in entry.rows])

    monkeypatch.setattr(Tuner, "tune", choose_badly)
    summary = site.night(driver="2")
    assert summary.status == "regression"
    assert "slower than the published" in summary.regressions[0]


def test_a_table_that_fails_verification_is_not_published(site):
    summary = site.night(bad_rows=True)
    assert (summary.status, site.table.exists()) == ("failure", False)
    assert "wrong result" in summary.errors[0]
    assert len(site.night().tuned) == 2


def test_a_failed_config_is_skipped_until_asked_for(site):
    site.write(JOB.replace("trials = 4", "trials = 99"))
    bad = "cpu-64x256x1024"
    assert len(site.night(faults={bad: "wrong result"}).failed_configs) == 2  # once for each key, not for each M

    def tries_again(m, **options):
        site.write(JOB.replace("trials = 4", "trials = 99").replace("16", str(m)))
        summary = site.night(**options)
        return bad in set(measurements(site.db).query("run == @summary.run").instance) and summary.status == "success"

    assert not tries_again(32)
    assert tries_again(48, retry_failed=True)
    assert tries_again(64)


def test_running_out_of_memory_on_one_shape_blames_no_config_and_spares_the_others(site, monkeypatch):
    monkeypatch.setattr(supervisor, "BUSY_PAUSES_S", (0,))
    summary = site.night(faults={256: "out of memory"})
    assert (summary.status, len(summary.published), summary.cells_left) == ("failure", 1, 2)
    assert measurements(site.db).failure.isna().all()


def test_a_night_that_died_before_the_gate_is_not_repeated(site, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Run, "accept", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            site.night()
    assert (site.summary()["status"], len(store.accepted_table(Database(site.db)))) == ("failure", 0)
    assert [line.split()[0] for line in site.dry_run()] == ["gate", "gate"]
    summary = site.night()
    assert (summary.tuned, len(summary.published)) == ([], 2)


def test_exit_statuses_tell_the_outcomes_apart(site, monkeypatch):
    statuses = []
    for script in ({}, {"driver": "2", "slowdown": 2}, {"driver": "2", "bad_rows": True}):
        monkeypatch.setattr(night, "links_for", lambda job, script=script: [InlineLink(site.worker(**script))])
        with pytest.raises(SystemExit) as stop:
            main(["nightly", str(site.folder / "job.toml")])
        statuses.append((stop.value.code, site.summary()["status"]))
    assert statuses == [(0, "success"), (3, "regression"), (1, "failure")]


def test_real_kernels_pass_through_two_workers_and_the_gate(site, where, capsys):
    site.write(f'devices = ["{where}", "{where}"]\n' + JOB.replace('csv = "table.csv"', 'report = "report.html"'))
    with pytest.raises(SystemExit) as stop:
        main(["nightly", str(site.folder / "job.toml")])
    assert (stop.value.code, capsys.readouterr().out) == (0, "success: 2 tuned, 2 published, 0 values of M left\n")
    assert len(json.loads(site.table.read_text())["entries"]) == 2
    assert "256" in (site.folder / "report.html").read_text()
