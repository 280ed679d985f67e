"""One nightly run. Torch is imported only once there may be something to tune."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from gemmtune import reports
from gemmtune.db import store
from gemmtune.db.connection import Database, existing
from gemmtune.db.run import Run
from gemmtune.db.selectors import describe
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.files import write_atomically
from gemmtune.kernels.core.table import Table
from gemmtune.reports import outputs, wording
from gemmtune.reports.csv_table import to_csv
from gemmtune.tuner.nightly import fingerprint
from gemmtune.tuner.nightly.job_file import Job
from gemmtune.tuner.nightly.summary import Summary
from gemmtune.tuner.tuning.steps import Step
from gemmtune.tuner.workers.link import Link


def links_for(job: Job) -> Sequence[Link]:
    from gemmtune.tuner.measure import samples
    from gemmtune.tuner.workers import pool

    problems = [cell.problem for cell in job.cells]  # A mistake in a source is refused before anything starts.
    if job.ray:
        return pool.ray_links(job.ray)
    samples.try_declarations(problems, job.devices)
    return pool.local_links(job.devices)


def steps(job: Job, links: Sequence[Link] = (), retry_failed: bool = False, force: bool = False) -> list[Step]:
    """What a run would do, in order, and why. It writes nothing."""
    from gemmtune.tuner.nightly import retuning

    if not force:
        _check_table(job, existing(job.db))
    return list(retuning.steps(job, links or links_for(job), retry_failed))


def run_job(
    job: Job,
    links: Sequence[Link] = (),
    retry_failed: bool = False,
    accept_regressions: bool = False,
    progress: bool = False,
    force: bool = False,
) -> Summary:
    """The summary is written however the run ends, so that yesterday's cannot pass for today's."""
    start, summary, last = time.monotonic(), Summary(), Summary.read(job.outputs.summary)
    dataclasses.replace(summary, status="running").write(job.outputs.summary)
    try:
        database, machine = existing(job.db), None if links or retry_failed else fingerprint.machine(job)
        if not force:
            _check_table(job, database)
        before = database and fingerprint.with_database(machine, database)
        is_idle = bool(before and last and before == last.fingerprint)
        links = links or (() if is_idle else links_for(job))
        run = Run(Database(job.db, create=True), "nightly")
        run.begin()
        summary.run = run.uuid
        if not is_idle:
            from gemmtune.tuner.nightly import retuning

            retuning.tune_and_gate(job, links, run, summary, start, retry_failed, accept_regressions, progress)
        after = fingerprint.with_database(machine, run.database)
        _write_outputs(job, run.database, summary, force)
        is_held_back = summary.regressions and not accept_regressions
        summary.status = "failure" if summary.errors else "regression" if is_held_back else "success"
        if summary.status == "success" and not summary.cells_left and (after == before or summary.published):
            summary.fingerprint = after
    except BaseException as error:
        summary.errors.append(wording.cause(error) if isinstance(error, Exception) else "interrupted")
        raise
    finally:
        summary.seconds = round(time.monotonic() - start, 1)
        summary.write(job.outputs.summary)
    return summary


def _check_table(job: Job, database: Database | None) -> None:
    """Nobody is there to read a warning, so a table that was edited, or that another database wrote, stops the run."""
    in_force = store.accepted_table(database) if database else Table()
    if foreign := outputs.foreign_entries(job.outputs.table, in_force, database):
        raise outputs.refusal(job.outputs.table, foreign, "replace them with --force")


def _write_outputs(job: Job, database: Database, summary: Summary, force: bool) -> None:
    """Brings the files into line with the database, after this run, a rollback, or a run that was killed just here."""
    paths, table = job.outputs, store.accepted_table(database)
    has_news = bool(summary.tuned or summary.published or summary.held_back)
    if len(table) or paths.table.exists():
        if _replace(job, database, table, summary, force):
            has_news = True
        if paths.csv and not _holds(paths.csv, content := to_csv(table).encode()):
            write_atomically(paths.csv, content)
    if paths.report and (len(table) or summary.held_back) and (has_news or not paths.report.exists()):
        reports.report(paths.report, job.db)


def _replace(job: Job, database: Database, table: Table, summary: Summary, force: bool) -> bool:
    """The summary names every entry that changes in the file, whichever run changed it in the database."""
    if _holds(path := job.outputs.table, content := table_file.dumps(table).encode()):
        return False
    if not force:
        _check_table(job, database)
    new = {entry.place: entry for entry in table}
    for entry in (entry for entry in outputs.table_in(path, force) if entry != new.get(entry.place)):
        listed = summary.published if entry.place in new else summary.removed
        listed += {describe(*entry.place)}.difference(listed)
    write_atomically(path, content)
    outputs.warn_of_idle_routings(table)
    return True


def _holds(path: Path, content: bytes) -> bool:
    return path.exists() and path.read_bytes() == content
