"""Reads and writes gemmtune's values."""

import dataclasses
import functools
import itertools
import json
import uuid
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from gemmtune.db import schema
from gemmtune.db.connection import Database
from gemmtune.db.measurement import Measurement
from gemmtune.kernels.problem import Config, Device, Environment, Key, Problem
from gemmtune.kernels.registry import KEY_TYPES, make_key
from gemmtune.kernels.table import Entry, Table
from gemmtune.kernels.table_file import row_fields, row_from_fields

_CONTEXT = (
    schema.devices.c.name.label("device"),
    *schema.devices.c["arch", "sm_count"],
    *schema.environments.c["driver", "compiler", "torch"],
    *schema.keys.c["op", "fields"],
)


class Observation(NamedTuple):
    """A screening time, for the search to learn from."""

    device: Device
    problem: Problem[Key]
    config: Config
    time_us: float


class Run:
    """Appends one run's results. Each call is one transaction."""

    def __init__(self, database: Database, environment: Environment) -> None:
        self._database = database
        with database.writing() as connection:
            self._device_id = _find_or_add(connection, schema.devices, **dataclasses.asdict(environment.device))
            software = {name: getattr(environment, name) for name in ("driver", "compiler", "torch")}
            environment_id = _find_or_add(connection, schema.environments, device_id=self._device_id, **software)
            run_id = _add(connection, schema.runs, uuid=str(uuid.uuid4()), started_at=datetime.now(UTC))
        self._ids = {"run_id": run_id, "environment_id": environment_id}

    def record(self, measurements: Iterable[Measurement]) -> None:
        with self._database.writing() as connection:
            for key, group in itertools.groupby(measurements, lambda each: each.problem.key):
                ids = {**self._ids, "key_id": _key_id(connection, key)}
                connection.execute(schema.measurements.insert(), [ids | _columns(each) for each in group])

    def accept(self, entry: Entry) -> None:
        """Stores chosen rows, and puts them in force for their key and device."""
        with self._database.writing() as connection:
            place = {"key_id": _key_id(connection, entry.key), "device_id": self._device_id}
            selection_id = _add(connection, schema.selections, key_id=place["key_id"], **self._ids)
            blank = dict.fromkeys(schema.selection_rows.c.keys()) | {"selection_id": selection_id}
            connection.execute(schema.selection_rows.insert(), [blank | row_fields(row) for row in entry.rows])
            connection.execute(schema.accepted.delete().filter_by(**place))
            connection.execute(schema.accepted.insert().values(selection_id=selection_id, **place))


def accepted_table(database: Database, shape: tuple[int, int] | None = None) -> Table:
    """The rows in force, for every key or for those of one (N, K)."""
    rows, accepted = schema.selection_rows, schema.accepted
    # Written as IN, the query visits only the accepted selections, whatever the planner believes of table sizes.
    in_force = sa.select(accepted.c.selection_id).join(schema.keys).where(schema.keys.c.op.in_(KEY_TYPES))
    if shape is not None:
        in_force = in_force.where(schema.keys.c.n == shape[0], schema.keys.c.k == shape[1])
    query = (
        sa.select(rows, *_CONTEXT)
        .select_from(_with_context(schema.selections).join(rows))
        .where(rows.c.selection_id.in_(in_force.correlate(None)))
        .order_by(rows.c.selection_id, rows.c.m_min)
    )
    with database.reading() as connection:
        found = connection.execute(query).all()
    groups = (list(group) for _, group in itertools.groupby(found, lambda row: row.selection_id))
    return Table(
        Entry(_environment(first), _key(first.op, first.fields), tuple(row_from_fields(r._asdict()) for r in group))
        for group in groups
        for first in group[:1]
    )


def recent_observations(database: Database, op: str, limit: int) -> list[Observation]:
    table = schema.measurements
    query = (
        sa.select(*table.c["m", "instance", "kbatch", "time_us"], *_CONTEXT)
        .select_from(_with_context(table))
        .where(schema.keys.c.op == op, table.c.stage == "screen", table.c.failure.is_(None))
        .order_by(table.c.id.desc())
        .limit(limit)
    )
    with database.reading() as connection:
        found = connection.execute(query).all()
    return [
        Observation(_device(row), Problem(_key(op, row.fields), row.m), Config(row.instance, row.kbatch), row.time_us)
        for row in found
    ]


def measurement_records(database: Database) -> Iterator[dict[str, Any]]:
    """Every measurement, flat, oldest first."""
    table = schema.measurements
    own = (column for column in table.c if not column.name.endswith("id"))
    query = (
        sa.select(schema.runs.c.uuid.label("run"), schema.runs.c.started_at, *_CONTEXT, *own)
        .select_from(_with_context(table).join(schema.runs))
        .order_by(table.c.id)
    )
    with database.reading() as connection:
        for row in connection.execute(query):
            record = row._asdict()
            fields = json.loads(record.pop("fields"))
            yield record | fields


def _with_context(table: sa.Table) -> sa.Join:
    return table.join(schema.keys).join(schema.environments).join(schema.devices)


def _device(row: sa.Row[Any]) -> Device:
    return Device(row.device, row.arch, row.sm_count)


def _environment(row: sa.Row[Any]) -> Environment:
    return Environment(_device(row), row.driver, row.compiler, row.torch)


@functools.lru_cache(maxsize=4096)
def _key(op: str, fields: str) -> Key:
    return make_key(op, json.loads(fields))


def _key_id(connection: sa.Connection, key: Key) -> int:
    fields = json.dumps(key.fields, sort_keys=True)
    return _find_or_add(connection, schema.keys, n=key.n, k=key.k, op=key.op, fields=fields)


def _columns(measurement: Measurement) -> dict[str, Any]:
    plain = ("source", "stage", "samples_us", "anchor_us", "error", "failure")
    return {
        "m": measurement.problem.m,
        "instance": measurement.config.instance,
        "kbatch": measurement.config.kbatch,
        "time_us": measurement.time_us if measurement.samples_us else None,
        **{name: getattr(measurement, name) for name in plain},
    }


def _add(connection: sa.Connection, table: sa.Table, **values: object) -> int:
    return int(connection.execute(table.insert().values(**values)).inserted_primary_key[0])  # type: ignore[index]


def _find_or_add(connection: sa.Connection, table: sa.Table, **values: object) -> int:
    found: int | None = connection.scalar(sa.select(table.c.id).filter_by(**values))
    return _add(connection, table, **values) if found is None else found
