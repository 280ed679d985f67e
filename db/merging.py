"""Joins databases from machines that share nothing."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from gemmtune.db import rows, schema
from gemmtune.db.connection import DEFAULT_LOCATION, Database, Location, sqlite_path
from gemmtune.db.run import put_in_force
from gemmtune.kernels.core.errors import InputError

BATCH = 10_000
_VERDICT = ("accepted_by", "accepted_at", "rejected_at")


@dataclass
class Added:
    runs: int = 0
    measurements: int = 0
    selections: int = 0


def merge(sources: Iterable[Location], db: Location = DEFAULT_LOCATION) -> Added:
    """Copies into `db` whatever it lacks. For each key and device, the rows accepted last are then in force."""
    locations = list(sources)
    if any((sqlite_path(each) or each) == (sqlite_path(db) or db) for each in locations):
        raise InputError("a database cannot be merged into itself")
    databases, added = [Database(each) for each in locations], Added()
    target = Database(db, create=True)
    for database in databases:
        with database.reading() as source, target.writing() as destination:
            _Copier(source, destination, added).copy()
    return added


class _Span(NamedTuple):
    """How many measurements a run has, and between which ids."""

    size: int
    first: int
    last: int


def _spans(connection: sa.Connection) -> dict[int, _Span]:
    """By run, in one pass. No index leads from a run to its measurements, so a query for each would read them all."""
    table = schema.measurements.c
    query = sa.select(table.run_id, sa.func.count(), sa.func.min(table.id), sa.func.max(table.id))
    return {run_id: _Span(*rest) for run_id, *rest in connection.execute(query.group_by(table.run_id))}


class _Copier:
    """A run has the same uuid everywhere and only ever appends, so a copy of it lacks at most its end."""

    def __init__(self, source: sa.Connection, target: sa.Connection, added: Added) -> None:
        self._source, self._target, self._added = source, target, added
        self._translate = functools.cache(self._find_or_add)

    def copy(self) -> None:
        known = set(self._target.scalars(sa.select(schema.runs.c.uuid)))
        offered, present = _spans(self._source), _spans(self._target)
        for run in self._source.execute(sa.select(schema.runs).order_by(schema.runs.c.id)).all():
            self._added.runs += run.uuid not in known
            copy = present.get(self._translate(schema.runs, run.id))
            if span := offered.get(run.id):
                self._copy_measurements(run.id, span, skip=copy.size if copy else 0)
            self._copy_selections(run.id)
        selection = schema.selections.c
        accepted = (
            sa.select(selection.key_id, schema.environments.c.device_id, selection.id)
            .join(schema.environments)
            .where(selection.accepted_at.is_not(None))
            .order_by(selection.accepted_at, selection.id)
        )
        latest = {(key, device): number for key, device, number in self._target.execute(accepted)}
        for number in set(latest.values()) - set(self._target.scalars(sa.select(schema.accepted.c.selection_id))):
            put_in_force(self._target, number)

    def _copy_measurements(self, run_id: int, span: _Span, skip: int) -> None:
        if skip >= span.size:
            return
        table = schema.measurements
        missing = self._of_run(table, run_id, table.c.id.between(span.first, span.last), skip=skip)
        while batch := [values for _, values in itertools.islice(missing, BATCH)]:
            self._target.execute(table.insert(), batch)
            self._added.measurements += len(batch)

    def _copy_selections(self, run_id: int) -> None:
        table, own_rows = schema.selections, schema.selection_rows
        present = sa.select(table).filter_by(run_id=self._translate(schema.runs, run_id)).order_by(table.c.id)
        copies = iter(self._target.execute(present).all())
        for source_id, values in list(self._of_run(table, run_id)):
            if (copy := next(copies, None)) is None:
                link = {"selection_id": rows.add(self._target, table, **values)}
                found = self._source.execute(sa.select(own_rows).filter_by(selection_id=source_id))
                self._target.execute(own_rows.insert(), [row._asdict() | link for row in found])
                self._added.selections += 1
            elif not (copy.accepted_at or copy.rejected_at) and (values["accepted_at"] or values["rejected_at"]):
                verdict = {name: values[name] for name in _VERDICT}
                self._target.execute(table.update().filter_by(id=copy.id).values(verdict))

    def _of_run(
        self, table: sa.Table, run_id: int, *conditions: sa.ColumnElement[bool], skip: int = 0
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        query = sa.select(table).filter_by(run_id=run_id).where(*conditions).order_by(table.c.id).offset(skip)
        return ((row.id, self._values(table, row)) for row in self._source.execute(query))

    def _values(self, table: sa.Table, row: sa.Row[Any]) -> dict[str, Any]:
        """A row without its id, and with its references in the target's numbering."""
        values = row._asdict()
        del values["id"]
        for reference in table.foreign_keys:
            values[reference.parent.name] = self._translate(reference.column.table, values[reference.parent.name])
        return values

    def _find_or_add(self, table: sa.Table, source_id: int) -> int:
        row = self._source.execute(sa.select(table).filter_by(id=source_id)).one()
        return rows.find_or_add(self._target, table, **self._values(table, row))
