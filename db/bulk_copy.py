"""Copies many rows from one database to another. Between SQLite files they never pass through Python."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa

BATCH = 10_000


class BulkCopy:
    """`source` must be in a transaction that has read something."""

    def __init__(self, source: sa.Connection, target: sa.Connection) -> None:
        self._source, self._target = source, target
        are_files = source.dialect.name == target.dialect.name == "sqlite"
        self._is_attached = are_files and source.exec_driver_sql("PRAGMA journal_mode").scalar() != "wal"
        if self._is_attached:
            # The lock that `source` holds keeps the file as it is. A second one would queue behind a waiting writer.
            uri = Path(source.engine.url.database or "").as_uri()
            target.exec_driver_sql("ATTACH ? AS source", (f"{uri}?immutable=1",))

    def view(self, table: sa.Table) -> sa.TableClause:
        """The source's table, for the queries below."""
        columns = (sa.column(each.name, each.type) for each in table.c)
        return sa.table(table.name, *columns, schema="source" if self._is_attached else None)

    def read(self, query: sa.Select[Any]) -> Sequence[Any]:
        return (self._target if self._is_attached else self._source).scalars(query).all()

    def copy(self, view: sa.TableClause, ids: Mapping[str, Mapping[int, int | None]], query: sa.Select[Any]) -> None:
        """The rows that `query` finds get new ids of their own, and `ids` renumbers the columns that it names."""
        names = [column.name for column in view.c if column.name != "id"]
        query = query.with_only_columns(*(_copied(view.c[name], ids.get(name)) for name in names))
        if self._is_attached:
            self._target.execute(sa.table(view.name, *map(sa.column, names)).insert().from_select(names, query))
            return
        # Straight through the driver, since SQLAlchemy's work on each row would take most of the time.
        marks = ", ".join(["?" if self._target.dialect.paramstyle == "qmark" else "%s"] * len(names))
        for batch in self._source.execute(query).partitions(BATCH):
            statement = f"INSERT INTO {view.name} ({', '.join(names)}) VALUES ({marks})"
            self._target.exec_driver_sql(statement, list(map(tuple, batch)))


def _copied(column: sa.ColumnClause[Any], ids: Mapping[int, int | None] | None) -> sa.ColumnElement[Any]:
    """JSON stays text, which spares parsing and printing it."""
    if ids:
        return sa.case(dict(ids), value=column)
    return sa.cast(column, sa.Text) if isinstance(column.type, sa.JSON) else column
