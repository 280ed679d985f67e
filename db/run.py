"""Writes one run's results."""

import itertools
import uuid
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from gemmtune.db import rows, schema
from gemmtune.db.connection import Database
from gemmtune.db.measurement import Measurement
from gemmtune.kernels.core.problem import Environment
from gemmtune.kernels.core.table import Entry
from gemmtune.kernels.core.table_file import row_fields


class Run:
    """Each call is one transaction, and may come from any thread."""

    def __init__(self, database: Database) -> None:
        self.database, self.uuid = database, str(uuid.uuid4())
        with database.writing() as connection:
            self._id = rows.add(connection, schema.runs, uuid=self.uuid, started_at=_now())

    def record(self, environment: Environment, measurements: Iterable[Measurement]) -> None:
        with self.database.writing() as connection:
            ids = {"run_id": self._id, "environment_id": rows.environment_id(connection, environment)}
            for key, group in itertools.groupby(measurements, lambda each: each.problem.key):
                ids["key_id"] = rows.key_id(connection, key)
                connection.execute(schema.measurements.insert(), [ids | _columns(each) for each in group])

    def propose(self, entry: Entry) -> int:
        """Stores chosen rows without putting them in force, and returns the selection's id."""
        with self.database.writing() as connection:
            selection_id = rows.add(
                connection,
                schema.selections,
                run_id=self._id,
                environment_id=rows.environment_id(connection, entry.environment),
                key_id=rows.key_id(connection, entry.key),
            )
            blank = dict.fromkeys(schema.selection_rows.c.keys()) | {"selection_id": selection_id}
            connection.execute(schema.selection_rows.insert(), [blank | row_fields(row) for row in entry.rows])
        return selection_id

    def accept(self, *selection_ids: int) -> None:
        """Puts all of these in force, or none."""
        with self.database.writing() as connection:
            stamp = schema.selections.update().values(accepted_by=self.uuid, accepted_at=_now())
            for selection_id in selection_ids:
                connection.execute(stamp.filter_by(id=selection_id))
                put_in_force(connection, selection_id)

    def reject(self, *selection_ids: int) -> None:
        with self.database.writing() as connection:
            chosen = schema.selections.c.id.in_(selection_ids)
            connection.execute(schema.selections.update().where(chosen).values(rejected_at=_now()))


def put_in_force(connection: sa.Connection, selection_id: int) -> None:
    selection = schema.selections.c
    query = sa.select(selection.key_id, schema.environments.c.device_id).join(schema.environments)
    place = connection.execute(query.where(selection.id == selection_id)).one()._asdict()
    connection.execute(schema.accepted.delete().filter_by(**place))
    connection.execute(schema.accepted.insert().values(selection_id=selection_id, **place))


def _now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


def _columns(measurement: Measurement) -> dict[str, Any]:
    plain = ("source", "stage", "samples_us", "anchor_us", "error", "failure")
    return {
        "m": measurement.problem.m,
        "instance": measurement.config.instance,
        "kbatch": measurement.config.kbatch,
        "time_us": measurement.time_us if measurement.samples_us else None,
        **{name: getattr(measurement, name) for name in plain},
    }
