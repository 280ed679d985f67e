"""Writes one run's results."""

import contextlib
import itertools
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from gemmtune.db import decisions, rows, schema
from gemmtune.db.connection import Database
from gemmtune.db.decisions import Verdict
from gemmtune.db.editor import Changes, Editor, now
from gemmtune.db.measurement import Measurement
from gemmtune.db.store import Basis
from gemmtune.kernels.core.problem import Environment
from gemmtune.kernels.core.table import Entry


class Run:
    """Each call is one transaction, and may come from any thread. The run is stored with its first write."""

    def __init__(self, database: Database, command: str | None = None) -> None:
        self.database, self.uuid = database, str(uuid.uuid4())
        self.changes = Changes(self.uuid)
        self._columns = {"uuid": self.uuid, "started_at": now(), "command": command}

    def begin(self, request: str | None = None) -> None:
        """Shows that the database can be written. Until it is finished, the same `request` resumes this run."""
        with self.database.writing() as connection:
            connection.execute(schema.runs.update().filter_by(id=self._id(connection)).values(unfinished=request))

    def finish(self, request: str) -> None:
        with self.database.writing() as connection:
            connection.execute(schema.runs.update().filter_by(unfinished=request).values(unfinished=None))

    def record(self, environment: Environment, measurements: Iterable[Measurement]) -> None:
        with self.database.writing() as connection:
            ids = {"run_id": self._id(connection), "environment_id": rows.environment_id(connection, environment)}
            for key, group in itertools.groupby(measurements, lambda each: each.problem.key):
                ids["key_id"] = rows.key_id(connection, key)
                connection.execute(schema.measurements.insert(), [ids | _columns(each) for each in group])

    def propose(self, entry: Entry, basis: Basis | None = None) -> int:
        """Stores rows without putting them in force, and returns their id. By default they build on today's."""
        with self.database.writing() as connection:
            if basis is None:
                last = decisions.standing(connection, decisions.about(*entry.place)).get(entry.place)
                basis = Basis(last.chosen_id if last else None, None)
            return rows.add_selection(connection, self._id(connection), entry, basis.selection_id)

    def accept(self, *selection_ids: int) -> None:
        """All of these, or none. Rows that were chosen since they were proposed stay, unless these beat them."""
        with self.editing() as editor:
            for number in selection_ids:
                new, base = editor.proposal(number)
                editor.choose(new.place, editor.merged(new, base), number)

    def hold_back(self, selection_id: int, verdict: Verdict, reasons: Sequence[str]) -> None:
        with self.editing() as editor:
            editor.hold_back(selection_id, verdict, reasons)

    @contextlib.contextmanager
    def editing(self) -> Iterator[Editor]:
        with self.database.writing() as connection:
            yield Editor(connection, lambda: self._id(connection), self.changes)

    def _id(self, connection: sa.Connection) -> int:
        found: int | None = connection.scalar(sa.select(schema.runs.c.id).filter_by(uuid=self.uuid))
        return found or rows.add(connection, schema.runs, **self._columns)


def _columns(measurement: Measurement) -> dict[str, Any]:
    plain = ("source", "stage", "samples_us", "anchor_us", "error", "failure")
    return {
        "m": measurement.problem.m,
        "instance": measurement.config.instance,
        "kbatch": measurement.config.kbatch,
        "time_us": measurement.time_us if measurement.samples_us else None,
        **{name: getattr(measurement, name) for name in plain},
    }
