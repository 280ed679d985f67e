"""Finds the cells that a night has to tune, and says why."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gemmtune.db.connection import Database
from gemmtune.kernels.problem import Environment
from gemmtune.tuner.campaign import latest_entry
from gemmtune.tuner.plan import Cell
from gemmtune.tuner.tuning import why_stale


@dataclass(frozen=True)
class Need:
    cell: Cell
    reason: str


def needs(cells: Sequence[Cell], environment: Environment, database: Database | None) -> Iterator[Need]:
    """What an interrupted night has finished counts as done."""
    for key, own in itertools.groupby(cells, lambda cell: cell.problem.key):
        entry = latest_entry(database, environment, key, or_pending=True) if database else None
        for cell in own:
            if reason := why_stale(entry, entry.row(cell.problem.m), environment) if entry else "not tuned yet":
                yield Need(cell, reason)
