"""Finds the cells that a night has to tune, and says why."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gemmtune.db import store
from gemmtune.db.connection import Database
from gemmtune.kernels.core.problem import Environment, Key
from gemmtune.kernels.core.table import Entry
from gemmtune.kernels.dispatch import catalog
from gemmtune.tuner.shapes.plan import Cell
from gemmtune.tuner.tuning.key_tuner import why_stale
from gemmtune.tuner.tuning.tuning_run import latest_entry


@dataclass(frozen=True)
class Need:
    cell: Cell
    reason: str


def needs(
    cells: Sequence[Cell], environment: Environment, database: Database | None, retry_failed: bool = False
) -> Iterator[Need]:
    """What an interrupted night has finished counts as done."""

    @functools.cache  # Traffic lists its keys in any order.
    def look_up(key: Key) -> tuple[Entry | None, str | None]:
        if database is None:
            return None, None
        is_retried = retry_failed and _has_failures(database, environment, key)
        return latest_entry(database, environment, key, or_pending=True), "configs failed" if is_retried else None

    for cell in cells:
        entry, retry = look_up(cell.problem.key)
        stale = why_stale(entry, entry.row(cell.problem.m), environment) if entry else "not tuned yet"
        if reason := stale or retry:
            yield Need(cell, reason)


def _has_failures(database: Database, environment: Environment, key: Key) -> bool:
    """Those of an instance that has since been edited or removed bar nothing."""
    return any(
        config.instance in catalog.instances(key) and catalog.source_hash(key, config) == source
        for config, source in store.standing_failures(database, environment, key)
    )
