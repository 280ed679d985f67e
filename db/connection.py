"""Opens a database, and brings its schema up to date."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from gemmtune.db import schema
from gemmtune.kernels.errors import InputError

Location = str | os.PathLike[str]
DEFAULT_LOCATION = "gemmtune.db"
MIGRATIONS = Path(__file__).with_name("migrations")
LOCK_WAIT_S = 60


class Database:
    """An SQLite file. Only `create` may bring one into being."""

    def __init__(self, location: Location, create: bool = False) -> None:
        path = Path(location).expanduser()
        self.name = str(path)
        if not create and not path.exists():
            raise FileNotFoundError(f"there is no database {self.name}; `gemmtune tune` makes one")
        self._engine = _engine(path.resolve())
        with self.reading() as connection:
            revision = self._revision(connection, create)
        if revision != schema.REVISION:
            self._migrate(revision)

    def reading(self) -> contextlib.AbstractContextManager[sa.Connection]:
        return self._transaction("BEGIN")

    def writing(self) -> contextlib.AbstractContextManager[sa.Connection]:
        # Writers queue for the lock at once. Taking it later would fail, rather than wait, behind another writer.
        return self._transaction("BEGIN IMMEDIATE")

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(begin)
                yield connection
        except sa.exc.DBAPIError as error:
            raise InputError(f"cannot use the database {self.name}: {error.orig}") from error

    def _revision(self, connection: sa.Connection, may_be_empty: bool) -> str | None:
        tables = sa.inspect(connection).get_table_names()
        if schema.VERSION_TABLE in tables:
            return connection.scalar(sa.select(sa.table(schema.VERSION_TABLE, sa.column("version_num"))))
        if tables or not may_be_empty:
            raise InputError(f"{self.name} is not a gemmtune database")
        return None

    def _migrate(self, revision: str | None) -> None:
        from alembic import command, config  # Slow to import, and seldom needed.

        if revision is not None and revision > schema.REVISION:
            raise InputError(f"{self.name} has schema {revision}, newer than this gemmtune reads; upgrade it")
        settings = config.Config()
        settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        with self.writing() as connection:
            settings.attributes["connection"] = connection
            command.upgrade(settings, "head")


@functools.lru_cache(maxsize=16)
def _engine(path: Path) -> sa.Engine:
    """Kept for its compiled statements. It holds no connection, so the file may be replaced at any time."""
    options = {"timeout": LOCK_WAIT_S, "isolation_level": None}
    return sa.create_engine(sa.URL.create("sqlite", database=str(path)), connect_args=options, poolclass=sa.NullPool)
