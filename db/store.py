"""Reads tables and measurements."""

import json
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from gemmtune.db import rows, schema
from gemmtune.db.connection import Database
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Config, Device, Environment, Key, Problem
from gemmtune.kernels.core.table import Entry, Table


class Observation(NamedTuple):
    """A screening time, for the search to learn from."""

    device: Device
    problem: Problem[Key]
    config: Config
    time_us: float


class Acceptance(NamedTuple):
    run: str  # its uuid
    at: datetime  # in UTC
    entry: Entry


def accepted_table(database: Database, shape: tuple[int, int] | None = None) -> Table:
    """The rows in force, for every key or for those of one (N, K)."""
    in_force = sa.select(schema.accepted.c.selection_id).correlate(None)
    if shape is not None:
        in_force = in_force.join(schema.keys).where(schema.keys.c.n == shape[0], schema.keys.c.k == shape[1])
    with database.reading() as connection:
        return Table(rows.entries(connection, in_force).values())


def pending(database: Database, environment: Environment, key: Key) -> tuple[int, Entry] | None:
    """The key's last selection on this device with its id, if it was made in this environment and awaits the gate."""
    selection = schema.selections.c
    query = (
        sa.select(selection.id, selection.accepted_at, selection.rejected_at)
        .select_from(rows.with_context(schema.selections))
        .where(rows.is_key(key), rows.is_device(environment.device))
        .order_by(selection.id.desc())
        .limit(1)
    )
    with database.reading() as connection:
        last = connection.execute(query).first()
        if last is None or last.accepted_at or last.rejected_at:
            return None
        entry = rows.entries(connection, [last.id])[last.id]
    return (last.id, entry) if entry.environment == environment else None


def standing_failures(database: Database, environment: Environment, key: Key) -> set[tuple[Config, str]]:
    """The configs whose last measurement on this key in this environment failed, each with its source hash."""
    table, software = schema.measurements.c, schema.environments.c["driver", "compiler", "torch"]
    query = (
        sa.select(table.instance, table.kbatch, table.source)
        .select_from(rows.with_context(schema.measurements))
        .where(rows.is_key(key), rows.is_device(environment.device))
        .where(*(column == getattr(environment, column.name) for column in software))
        .group_by(table.instance, table.kbatch, table.source)
        .having(sa.func.max(sa.case((table.failure.is_not(None), table.id))) == sa.func.max(table.id))
    )
    with database.reading() as connection:
        return {(Config(instance, kbatch), source) for instance, kbatch, source in connection.execute(query)}


def acceptances(database: Database) -> list[Acceptance]:
    """Every entry that has ever been in force, oldest first."""
    selection = schema.selections.c
    accepted = sa.select(selection.id).where(selection.accepted_at.is_not(None)).correlate(None)
    stamps = accepted.add_columns(selection.accepted_by, selection.accepted_at)
    with database.reading() as connection:
        entries = rows.entries(connection, accepted)
        found = connection.execute(stamps.order_by(selection.accepted_at, selection.id))
        return [Acceptance(run, at, entries[number]) for number, run, at in found if number in entries]


def table_after(database: Database, run: str) -> Table:
    """The rows that were in force when a run ended. Any start of the run's uuid that is unique will do."""
    selection = schema.selections.c
    ends = sa.select(selection.accepted_by, sa.func.max(selection.accepted_at)).group_by(selection.accepted_by)
    with database.reading() as connection:
        found = connection.execute(ends.where(selection.accepted_by.startswith(run, autoescape=True))).all()
        if len(found) != 1:
            raise InputError(f"{len(found)} runs that changed the table in {database.name} begin with {run!r}")
        earlier = (
            sa.select(selection.key_id, schema.environments.c.device_id, selection.id)
            .join(schema.environments)
            .where(selection.accepted_at <= found[0][1])
            .order_by(selection.accepted_at, selection.id)
        )
        latest = {(key, device): number for key, device, number in connection.execute(earlier)}
        return Table(rows.entries(connection, list(latest.values())).values())


def recent_observations(database: Database, op: str, limit: int) -> list[Observation]:
    table = schema.measurements
    query = (
        sa.select(*table.c["m", "instance", "kbatch", "time_us"], *rows.CONTEXT)
        .select_from(rows.with_context(table))
        .where(schema.keys.c.op == op, table.c.stage == "screen", table.c.failure.is_(None))
        .order_by(table.c.id.desc())
        .limit(limit)
    )
    with database.reading() as connection:
        return [
            Observation(rows.device_of(r), Problem(rows.key_of(r), r.m), Config(r.instance, r.kbatch), r.time_us)
            for r in connection.execute(query)
        ]


def measurement_records(database: Database, only_failures: bool = False) -> Iterator[dict[str, Any]]:
    """Measurements with their run, environment and key fields, flat, oldest first."""
    table = schema.measurements
    own = (column for column in table.c if not column.name.endswith("id"))
    query = (
        sa.select(schema.runs.c.uuid.label("run"), schema.runs.c.started_at, *rows.CONTEXT, *own)
        .select_from(rows.with_context(table).join(schema.runs))
        .where(table.c.failure.is_not(None) if only_failures else sa.true())
        .order_by(table.c.id)
    )
    with database.reading() as connection:
        for row in connection.execute(query):
            record = row._asdict()
            fields = json.loads(record.pop("fields"))
            yield record | fields
