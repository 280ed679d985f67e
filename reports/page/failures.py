"""The configs that failed, with their repeats counted."""

from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from gemmtune.db import rows, schema
from gemmtune.db.connection import Database
from gemmtune.kernels.core.problem import Config, Device, Key


@dataclass(frozen=True)
class Failure:
    """One config's failures on one key and device. The M, reason and time are those of the latest."""

    key: Key
    device: Device
    config: Config
    count: int
    m: int
    reason: str
    at: datetime


def failures(database: Database) -> list[Failure]:
    """Latest first. They include keys that have no rows, as when every config failed."""
    table, found = schema.measurements, dict[tuple[Key, Device, Config], Failure]()
    query = (
        sa.select(*table.c["m", "instance", "kbatch", "failure"], schema.runs.c.started_at, *rows.CONTEXT)
        .select_from(rows.with_context(table).join(schema.runs))
        .where(table.c.failure.is_not(None))
        .order_by(table.c.id)
    )
    with database.reading() as connection:
        for row in connection.execute(query):
            if key := rows.key_of(row):
                place = key, rows.device_of(row), Config(row.instance, row.kbatch)
                count = found.pop(place).count + 1 if place in found else 1
                found[place] = Failure(*place, count, row.m, row.failure, row.started_at)
    return list(reversed(found.values()))
