"""One night's work."""

import collections
import contextlib
import dataclasses
import json
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from gemmtune import reports
from gemmtune.db import store
from gemmtune.db.connection import Database, EmptyDatabaseError
from gemmtune.db.run import Run
from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.files import write_atomically
from gemmtune.kernels.core.problem import Environment, Key
from gemmtune.kernels.core.table import Entry
from gemmtune.reports import wording
from gemmtune.tuner.nightly import gate
from gemmtune.tuner.nightly.job_file import Job
from gemmtune.tuner.nightly.staleness import needs
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.shapes import plan
from gemmtune.tuner.tuning.tuning_run import TuningRun, latest_entry
from gemmtune.tuner.workers import pool
from gemmtune.tuner.workers.link import DeviceUnavailable, Link, WorkerGone
from gemmtune.tuner.workers.recording import RecordingWorker
from gemmtune.tuner.workers.supervisor import Supervisor

WorkerPools = Mapping[Environment, Sequence[Supervisor]]
EXIT_STATUSES = {"success": 0, "failure": 1, "regression": 3}


@dataclass
class Summary:
    status: str = "failure"
    run: str | None = None
    started_at: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    seconds: float = 0
    tuned: list[str] = field(default_factory=list)
    published: list[str] = field(default_factory=list)
    cells_left: int = 0  # for the next night
    regressions: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    failed_configs: list[str] = field(default_factory=list)


def links_for(job: Job) -> Sequence[Link]:
    return pool.ray_links(job.ray) if job.ray else pool.local_links(job.devices)


def dry_run(job: Job, links: Sequence[Link] = (), retry_failed: bool = False) -> Iterator[str]:
    """What a night would do, in order, and why. It writes nothing."""
    database = None
    with contextlib.suppress(FileNotFoundError, EmptyDatabaseError):
        database = Database(job.db)
    with pool.supervised(links or links_for(job), job.deadline) as worker_pools:
        environments = list(worker_pools)
    for environment in environments:
        reasons = {need.cell.problem: need.reason for need in needs(job.cells, environment, database, retry_failed)}
        wanted = [cell for cell in job.cells if cell.problem in reasons]
        for task in (task for tier in plan.tiers(wanted, job.time_budget is not None) for task in tier):
            counts = collections.Counter(reasons[problem] for problem in task.problems)
            why = "; ".join(f"{wording.count(count, 'value')} of M: {reason}" for reason, count in counts.items())
            yield f"tune {_name(environment, task.key)}: {why}"
        for _, entry in _pending(job, environment, database) if database else ():
            yield f"gate {_name(environment, entry.key)}: tuned by a night that did not publish it"


def run_night(
    job: Job,
    links: Sequence[Link] = (),
    retry_failed: bool = False,
    accept_regressions: bool = False,
    progress: bool = False,
) -> Summary:
    """The summary is written however the night ends, so that yesterday's cannot pass for today's."""
    start, summary = time.monotonic(), Summary()
    _write(job.outputs.summary, dataclasses.replace(summary, status="running"))
    try:
        links = links or links_for(job)
        run = Run(Database(job.db, create=True))
        summary.run = run.uuid
        with pool.supervised(links, job.deadline) as worker_pools:
            _tune(job, run, worker_pools, summary, start + (job.time_budget or math.inf), retry_failed, progress)
            _gate(job, run, worker_pools, summary, accept_regressions)
        _publish(job, run.database, has_news=bool(summary.tuned or summary.published))
        is_held_back = summary.regressions and not accept_regressions
        summary.status = "failure" if summary.errors else "regression" if is_held_back else "success"
    except BaseException as error:
        summary.errors.append(str(error) if isinstance(error, Exception) else "interrupted")
        raise
    finally:
        summary.seconds = round(time.monotonic() - start, 1)
        _write(job.outputs.summary, summary)
    return summary


def _tune(
    job: Job, run: Run, worker_pools: WorkerPools, summary: Summary, deadline: float, retry_failed: bool, progress: bool
) -> None:
    def wanted(environment: Environment, or_failed: bool = False) -> list[plan.Cell]:
        return [need.cell for need in needs(job.cells, environment, run.database, or_failed)]

    tuning = TuningRun(run, Strategy(trials=job.trials), accepts=False, deadline=deadline)
    work = {each: plan.tiers(wanted(each, retry_failed), job.time_budget is not None) for each in worker_pools}
    workers = tuning.execute(worker_pools, work, retry_failed, progress)
    summary.tuned = [_name(*place) for place in tuning.entries]
    summary.cells_left = sum(len(wanted(environment)) for environment in worker_pools)
    summary.errors += tuning.errors
    summary.failed_configs += _failures(workers)


def _gate(job: Job, run: Run, worker_pools: WorkerPools, summary: Summary, accept_regressions: bool) -> None:
    """Accepts every pending entry or none. Those at fault are tuned again next time, and the others stay pending."""
    passed, is_clear = {}, True
    for environment, worker_pool in worker_pools.items():
        workers = [RecordingWorker(supervisor, run) for supervisor in worker_pool]
        alive = list(workers)
        for selection, entry in _pending(job, environment, run.database):
            try:
                faults, regressions = _examine(entry, alive, run.database, job.tolerance)
            except (DeviceUnavailable, WorkerGone) as error:  # Not the entry's fault, so its tuning is kept.
                summary.errors.append(f"{_name(environment, entry.key)} could not be gated: {error}")
                is_clear = False
                continue
            except TuningError as error:
                faults, regressions = [f"{_name(environment, entry.key)} fails at the gate: {error}"], []
            summary.errors += faults
            summary.regressions += map(str, regressions)
            if faults or (regressions and not accept_regressions):
                run.reject(selection)
                is_clear = False
            else:
                passed[selection] = _name(environment, entry.key)
        summary.failed_configs += _failures(workers)
    if is_clear and passed:
        run.accept(*passed)
        summary.published = list(passed.values())


def _examine(
    entry: Entry, workers: list[RecordingWorker], database: Database, tolerance: float
) -> tuple[list[str], list[gate.Regression]]:
    """On the first worker that is alive."""
    published = latest_entry(database, entry.environment, entry.key, or_pending=False)
    while workers:
        worker = workers[0]
        try:
            faults = gate.faults(entry, worker)
            if faults or published is None or published.device != entry.device:
                return faults, []
            return [], list(gate.regressions(entry, published, worker, tolerance))
        except WorkerGone:
            del workers[0]
        finally:
            worker.save()
    raise WorkerGone("no worker is left")


def _publish(job: Job, database: Database, has_news: bool) -> None:
    """Brings the files into line with the database, which also mends a night that was killed just before this."""
    outputs = job.outputs
    if len(store.accepted_table(database)):
        for path, format in ((outputs.table, "json"), (outputs.csv, "csv")):
            content = reports.export(db=job.db, format=format).encode() if path else b""
            if path and not (path.exists() and path.read_bytes() == content):
                write_atomically(path, content)
                has_news = True
        if outputs.report and (has_news or not outputs.report.exists()):
            reports.report(outputs.report, job.db)


def _pending(job: Job, environment: Environment, database: Database) -> list[tuple[int, Entry]]:
    keys = dict.fromkeys(cell.problem.key for cell in job.cells)
    return [found for key in keys if (found := store.pending(database, environment, key))]


def _failures(workers: Sequence[RecordingWorker]) -> list[str]:
    return [f"{each.problem}: {each.config}: {each.failure}" for worker in workers for each in worker.failures]


def _name(environment: Environment, key: Key) -> str:
    return f"{key} on {environment.device.name}"


def _write(path: Path, summary: Summary) -> None:
    write_atomically(path, json.dumps(dataclasses.asdict(summary), indent=1).encode() + b"\n")
