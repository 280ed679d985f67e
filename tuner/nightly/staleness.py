"""Finds the cells that a nightly run has to tune, and says why."""

import functools

from gemmtune.db import store
from gemmtune.db.connection import Database
from gemmtune.db.rules import Forget, Rules
from gemmtune.kernels.core.problem import Environment, Key
from gemmtune.kernels.core.table import Entry
from gemmtune.kernels.dispatch import catalog
from gemmtune.tuner.nightly.job_file import Job
from gemmtune.tuner.tuning.freshness import barring_rule, why_stale
from gemmtune.tuner.tuning.steps import Work


def needs(job: Job, environment: Environment, database: Database | None, retry_failed: bool = False) -> Work:
    """What an interrupted run has finished counts as done. Beneath a pin, tuning goes on."""

    @functools.cache  # Traffic lists its keys in any order.
    def look_up(key: Key) -> tuple[Entry | None, str | None]:
        if database is None:
            return None, None
        is_retried = retry_failed and _has_failures(database, environment, key)
        return store.basis(database, environment, key, or_pending=True).entry, "configs failed" if is_retried else None

    rules, wanted, skipped = store.rules(database) if database else Rules(), {}, {}
    for cell in job.cells:
        entry, retry = look_up(cell.problem.key)
        stale = why_stale(entry, entry.row(cell.problem.m), environment) if entry else "not tuned yet"
        if not (reason := stale or retry):
            continue
        if rule := barring_rule(rules, cell.problem, environment):
            skipped[cell] = f"{'forgotten' if isinstance(rule.rule, Forget) else 'rolled back'}, by rule {rule.id}"
        else:
            wanted[cell] = reason
    return Work(wanted, skipped, job.time_budget is not None)


def pending(job: Job, environment: Environment, database: Database) -> list[tuple[int, Entry]]:
    keys = dict.fromkeys(cell.problem.key for cell in job.cells)
    return [found for key in keys if (found := store.pending(database, environment, key))]


def _has_failures(database: Database, environment: Environment, key: Key) -> bool:
    """Those of an instance that has since been edited or removed bar nothing."""
    return any(
        config.instance in catalog.instances(key) and catalog.source_hash(key, config) == source
        for config, source in store.standing_failures(database, environment, key)
    )
