"""Copies the history that one database lacks from another. A run only ever appends, so a copy lacks at most its end."""

import collections
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from gemmtune.db import rows, schema
from gemmtune.db.bulk_copy import BulkCopy
from gemmtune.db.editor import Changes
from gemmtune.db.selectors import Place

SELECTIONS_AT_ONCE = 50


@dataclass
class Added:
    runs: int = 0
    measurements: int = 0
    selections: int = 0
    changes: Changes = field(default_factory=lambda: Changes(""), compare=False)
    kept: list[Place] = field(default_factory=list, compare=False)  # where a source's measured rows did not win


class Copier:
    def __init__(self, source: sa.Connection, target: sa.Connection, added: Added) -> None:
        self._source, self._target, self._added = source, target, added
        self.translate: Callable[[sa.Table, int | None], int | None] = functools.cache(self._translate)
        self._bulk = BulkCopy(source, target)
        self._selections: dict[int, int] = {}
        # Of the decisions that both had already, the source's ids with the target's.
        self.shared_decisions: dict[int, int] = {}

    def copy(self) -> None:
        for run_id in self._source.scalars(sa.select(schema.runs.c.id).order_by(schema.runs.c.id)).all():
            self.translate(schema.runs, run_id)
        self._copy_measurements()
        self._copy_selections()
        for row in self._missing(schema.decisions, self.shared_decisions):
            rows.add(self._target, schema.decisions, **self._values(schema.decisions, row) | {"is_merged": True})

    def _copy_measurements(self) -> None:
        table, present = self._bulk.view(schema.measurements), _spans(self._target)
        for run_id, (size, first, last) in _spans(self._source).items():
            skip = present.get(self.translate(schema.runs, run_id), (0,))[0]
            if skip < size:
                of_run = table.c.run_id == run_id, table.c.id.between(first, last)
                ids = {}
                for reference in schema.measurements.foreign_keys:
                    column = table.c[reference.parent.name]
                    used = self._bulk.read(sa.select(column).where(*of_run).distinct())
                    ids[column.name] = {old: self.translate(reference.column.table, old) for old in used}
                self._bulk.copy(table, ids, sa.select(table).where(*of_run).order_by(table.c.id).offset(skip))
                self._added.measurements += size - skip

    def _copy_selections(self) -> None:
        table, new = self._bulk.view(schema.selection_rows), []
        for row in self._missing(schema.selections, self._selections):
            self._selections[row.id] = rows.add(self._target, schema.selections, **self._values(schema.selections, row))
            new.append(row.id)
        for start in range(0, len(new), SELECTIONS_AT_ONCE):
            ids = {old: self._selections[old] for old in new[start : start + SELECTIONS_AT_ONCE]}
            self._bulk.copy(table, {"selection_id": ids}, sa.select(table).where(table.c.selection_id.in_(ids)))
        self._added.selections += len(new)

    def _missing(self, table: sa.Table, shared: dict[int, int]) -> Iterator[rows.SqlRow]:
        """The rows that the target lacks, oldest first. The others' ids go into `shared`."""
        present: dict[int | None, collections.deque[int]] = collections.defaultdict(collections.deque)
        for number, run_id in self._target.execute(sa.select(table.c.id, table.c.run_id).order_by(table.c.id)):
            present[run_id].append(number)
        for row in self._source.execute(sa.select(table).order_by(table.c.id)).all():
            if copies := present[self.translate(schema.runs, row.run_id)]:
                shared[row.id] = copies.popleft()
            else:
                yield row

    def _values(self, table: sa.Table, row: rows.SqlRow) -> dict[str, Any]:
        """A row without its id, and with its references in the target's numbering."""
        values: dict[str, Any] = row._asdict()
        del values["id"]
        for reference in table.foreign_keys:
            values[reference.parent.name] = self.translate(reference.column.table, values[reference.parent.name])
        return values

    def _translate(self, table: sa.Table, source_id: int | None) -> int | None:
        if source_id is None:
            return None
        if table is schema.selections:
            return self._selections[source_id]
        values = self._values(table, self._source.execute(sa.select(table).filter_by(id=source_id)).one())
        if table is not schema.runs:
            return rows.find_or_add(self._target, table, **values)
        found: int | None = self._target.scalar(sa.select(table.c.id).filter_by(uuid=values["uuid"]))
        self._added.runs += found is None
        return found or rows.add(self._target, table, **values | {"unfinished": None})  # It resumes where it ran.


def _spans(connection: sa.Connection) -> dict[int | None, tuple[int, ...]]:
    """By run, how many measurements it has and between which ids. In one pass, since no index leads to them."""
    table = schema.measurements.c
    query = sa.select(table.run_id, sa.func.count(), sa.func.min(table.id), sa.func.max(table.id))
    return {run_id: tuple(rest) for run_id, *rest in connection.execute(query.group_by("run_id").order_by("run_id"))}
