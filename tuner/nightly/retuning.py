"""The part of a nightly run that needs torch and the devices."""

import math
from collections.abc import Iterator, Sequence

from gemmtune.db.connection import existing
from gemmtune.db.run import Run
from gemmtune.db.selectors import describe
from gemmtune.tuner.nightly import staleness
from gemmtune.tuner.nightly.gate import Gate
from gemmtune.tuner.nightly.job_file import Job
from gemmtune.tuner.nightly.summary import Summary
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.tuning.steps import Reason, Step
from gemmtune.tuner.tuning.tuning_run import TuningRun
from gemmtune.tuner.workers import pool
from gemmtune.tuner.workers.link import Link
from gemmtune.tuner.workers.recording import RecordingWorker


def steps(job: Job, links: Sequence[Link], retry_failed: bool) -> Iterator[Step]:
    database = existing(job.db)
    with pool.supervised(links, job.deadline) as worker_pools:
        environments = list(worker_pools)
    for environment in environments:
        yield from staleness.needs(job, environment, database, retry_failed).steps(environment.device)
        for _, entry in staleness.pending(job, environment, database) if database else ():
            yield Step("gate", *entry.place, [Reason("tuned by a run that did not publish it", ())])


def tune_and_gate(
    job: Job,
    links: Sequence[Link],
    run: Run,
    summary: Summary,
    start: float,
    retry_failed: bool,
    accept_regressions: bool,
    progress: bool,
) -> None:
    strategy = Strategy(trials=Strategy.budget(job.trials))
    tuning = TuningRun(run, strategy, accepts=False, deadline=start + (job.time_budget or math.inf))
    gate = Gate(run, summary, job.tolerance, accept_regressions, progress)
    with pool.supervised(links, job.deadline) as worker_pools:
        work = {each: staleness.needs(job, each, run.database, retry_failed).tiers for each in worker_pools}
        workers = tuning.execute(worker_pools, work, retry_failed, progress)
        summary.tuned = [describe(key, environment.device) for environment, key in tuning.entries]
        summary.errors += tuning.errors
        busy = [environment for environment, tiers in work.items() if any(tiers)]
        summary.cells_left = sum(len(staleness.needs(job, each, run.database).wanted) for each in busy)
        for environment, supervisors in worker_pools.items():
            workers += (own := [RecordingWorker(supervisor, run) for supervisor in supervisors])
            gate.examine(staleness.pending(job, environment, run.database), own)
        failures = (each for worker in workers for each in worker.failures)
        summary.failed_configs = [f"{each.problem}: {each.config}: {each.failure}" for each in failures]
        gate.publish()
