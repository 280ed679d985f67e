"""Signals, and disks that fail."""

import codecs
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

from gemmtune.db import measurements, store
from gemmtune.db.connection import Database
from gemmtune.db.run import Run
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.errors import InputError
from gemmtune.tuner.cli import main
from gemmtune.tuner.nightly import nightly_run
from gemmtune.tuner.tuning import tuning_run
from gemmtune.tuner.workers import recording
from gemmtune.tuner.workers.process_link import ProcessLink
from tests.db.test_store import execute
from tests.tuner.nightly.conftest import JOB, UntrainedRanker
from tests.tuner.scripted import InlineLink
from tests.tuner.workers.test_supervisor import is_running, wait_until

# Each publish is a process of its own, forked from one that has imported torch once for all.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__, "tests.tuner.nightly.warm_up"])


@pytest.fixture
def start(site, tmp_path_factory):
    """Starts `gemmtune nightly` in a process that first calls `set_up(site, *arguments)`, which returns its link."""
    started, errors = [], tmp_path_factory.mktemp("run") / "stderr"

    def start(set_up, *arguments):
        ours, theirs = PROCESSES.Pipe()
        started.append(process := PROCESSES.Process(target=run_job, args=(site, errors, theirs, set_up, arguments)))
        process.start()
        theirs.close()
        ours.recv()
        return process

    start.errors = errors
    yield start
    for process in started:
        process.kill()


def run_job(site, errors, ready, set_up, arguments):
    with errors.open("w") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    signal.signal(signal.SIGINT, signal.default_int_handler)
    link = set_up(site, *arguments)
    tuning_run.trained_ranker, nightly_run.links_for = UntrainedRanker, lambda job: [link]
    ready.send(True)
    main(["nightly", str(site.folder / "job.toml")])


def status_of(process):
    process.join(120)
    return process.exitcode


def acknowledging_commits(site, driver):
    record, worker = Run.record, site.worker(str(driver))

    def record_and_acknowledge(self, environment, batch):
        record(self, environment, batch)
        worker._log("committed", len(batch))

    Run.record, recording.SAVE_INTERVAL_S = record_and_acknowledge, 0
    return InlineLink(worker)


def scalar(site, query):
    with Database(site.db).reading() as connection:
        return connection.exec_driver_sql(query).scalar()


def test_fifty_kills_lose_nothing_and_repeat_no_finished_key(site, start):
    site.write(JOB.replace('"128x1024"', '"64x1024", "128x1024"').replace("[1, 16]", "1"))
    process, began = start(acknowledging_commits, 1), time.monotonic()
    assert status_of(process) == 0
    span, chance, driver, kills, between_keys = time.monotonic() - began, random.Random(0), 2, 0, 0

    while kills < (50 if between_keys else 500):  # Where a kill falls depends on the machine's load.
        process = start(acknowledging_commits, driver)
        time.sleep(chance.uniform(0, span))
        process.kill()
        assert status_of(process) in (0, -signal.SIGKILL), start.errors.read_text()
        kills += process.exitcode != 0
        span *= 1.02 if process.exitcode else 0.9  # Follows the machine's load, so that the kills span a whole run.

        committed = sum(map(int, site.worker().logged("committed")))
        assert scalar(site, "SELECT count(*) FROM measurements") >= committed
        between_keys += scalar(site, "SELECT count(*) FROM selections") % 3 > 0
        published = list(table_file.read(site.table))
        assert len(published) == 3
        assert len({entry.environment for entry in published}) == 1
        assert site.summary()["status"] in ("running", "success")
        driver += published[0].environment.driver == str(driver)  # Makes everything stale again.

    assert between_keys
    assert site.nightly(driver=str(driver)).status == "success"
    assert scalar(site, "PRAGMA integrity_check") == "ok"
    # However often a run was cut short, it tuned no key twice.
    assert scalar(site, "SELECT count(*) FROM selections") == 3 * driver
    assert len(store.acceptances(Database(site.db))) == 3 * driver


def hanging_on_the_second_shape(site):
    worker = site.worker(faults={128: "hang"})
    return ProcessLink(worker, worker.environment)


@pytest.mark.parametrize(
    ("number", "status", "told"),
    [
        (signal.SIGINT, 130, ("failure", ["interrupted"])),
        (signal.SIGTERM, 143, ("failure", ["interrupted"])),
        (signal.SIGKILL, -signal.SIGKILL, ("running", [])),
    ],
)
def test_a_signal_ends_a_run_with_its_workers_and_the_next_resumes(site, start, number, status, told):
    process = start(hanging_on_the_second_shape)
    wait_until(lambda: any(line.startswith("screen 128") for line in site.worker().logged("calls")))
    os.kill(process.pid, number)
    assert (status_of(process), "Traceback" in start.errors.read_text()) == (status, False)
    assert (site.summary()["status"], site.summary()["errors"]) == told
    wait_until(lambda: not any(map(is_running, site.worker().logged("starts"))))
    assert measurements(site.db).failure.isna().all()
    summary = site.nightly()
    assert (len(summary.tuned), len(summary.published)) == (1, 2)


def unable_to_grow_the_database(site):
    resource.setrlimit(resource.RLIMIT_FSIZE, (site.db.stat().st_size,) * 2)
    return InlineLink(site.worker())


def test_a_full_disk_gets_one_line_and_loses_nothing(site, start):
    site.nightly()
    table, count = site.table.read_bytes(), len(measurements(site.db))
    site.write(JOB.replace("[1, 16]", '"1-8192"'))
    assert status_of(start(unable_to_grow_the_database)) == 2
    assert "Traceback" not in start.errors.read_text()
    assert start.errors.read_text().splitlines()[-1].startswith("gemmtune: cannot use the database")
    assert (site.table.read_bytes(), len(measurements(site.db))) == (table, count)
    assert site.summary()["status"] == "failure"
    site.write(JOB)
    assert site.nightly().status == "success"


def without_privileges(site):
    """Root may write anywhere, so the run becomes nobody, who may be unable to read Python."""
    link = InlineLink(site.worker())
    codecs.lookup("utf-8-sig")  # Imports it.
    if os.geteuid() == 0:
        os.setuid(65534)
    return link


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("table.csv", "locked/table.csv", "the output"), ("trials = 4", 'db = "locked/gemmtune.db"', "the database")],
)
def test_a_read_only_folder_is_refused_before_any_work(site, start, old, new, cause):
    with tempfile.TemporaryDirectory() as folder:  # Only its owner may enter pytest's.
        site.folder = Path(folder)
        site.write(JOB.replace(old, new))
        (site.folder / "locked").mkdir(0o555)
        for path in (site.folder, site.folder / "job.toml"):
            path.chmod(0o777)
        assert status_of(start(without_privileges)) == 2
        (line,) = start.errors.read_text().splitlines()
        assert f"{cause} {folder}/locked/" in line
        assert line.endswith("cannot be written")
        assert not site.worker().logged("starts")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda site: site.db.write_text("M,N,K\n" * 99), "not a database"),
        (lambda site: execute(site.db, "UPDATE gemmtune_version SET version_num = '9999'"), "schema 9999, newer"),
        (lambda site: site.table.write_text('{"format": "gemmtune-table", "version": 2}'), "version 2, newer"),
    ],
)
def test_a_file_that_is_not_ours_to_change_is_left_alone(site, spoil, cause):
    site.nightly()
    spoil(site)
    before = site.db.read_bytes(), site.table.read_bytes()
    with pytest.raises(InputError, match=cause):
        site.nightly(driver="2")
    assert (site.db.read_bytes(), site.table.read_bytes()) == before
