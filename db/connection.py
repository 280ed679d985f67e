"""Opens a database, and brings its schema up to date."""

import contextlib
import functools
import os
import re
import shutil
import sqlite3
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from gemmtune.db import schema
from gemmtune.kernels.core.errors import InputError

Location = str | os.PathLike[str]  # an SQLite file, or an SQLAlchemy URL
DEFAULT_LOCATION = "gemmtune.db"
MIGRATIONS = Path(__file__).with_name("migrations")
LOCK_WAIT_S = 60

# Writers queue for one lock as they begin, so that a look-up and the insert after it cannot race with another's.
_BEGIN_WRITING = {"sqlite": "BEGIN IMMEDIATE", "postgresql": "SELECT pg_advisory_xact_lock(hashtext('gemmtune'))"}
_BEGIN_READING = {"sqlite": "BEGIN", "postgresql": "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"}
_MAY_ALTER = """SELECT pg_has_role(relowner, 'USAGE') AND NOT current_setting('transaction_read_only')::boolean
FROM pg_class WHERE oid = 'selections'::regclass"""


class EmptyDatabaseError(InputError):
    """A database that no run has written to."""


def is_url(location: Location) -> bool:
    """Also one that lacks a slash, which as a file's name would be printed with its password."""
    return isinstance(location, str) and bool("://" in location or re.match(r"[\w+]{2,}:/", location))


def hide_passwords(message: str) -> str:
    """For a message that may quote a URL which was given in the wrong place."""
    return re.sub(r"(:/+[^\s:/]*:)\S+(?=@)|(password=)[^\s&]+", r"\1\2***", message)


def sqlite_path(location: Location) -> Path | None:
    path = sqlite_file(location)
    return path and path.resolve()


def sqlite_file(location: Location) -> Path | None:
    """The file as it was named, which may be relative. None for a server."""
    if is_url(location) and (url := _parse(location)).get_backend_name() != "sqlite":
        return None
    name = (url.database or "") if is_url(location) else os.fspath(location)
    if name.strip() in ("", ":memory:"):
        raise InputError(f"the database must be a file or a server, not {'in memory' if name.strip() else 'blank'}")
    return Path(os.path.expanduser(name))  # noqa: PTH111  # Path's own raises for an unknown user.


class Database:
    """Only `create` may bring one into being. Its password appears in no message.

    One of an older schema that cannot be written, or that is opened without `upgrade`, is read through a copy.
    """

    def __init__(self, location: Location, create: bool = False, upgrade: bool = True) -> None:
        path = sqlite_path(location)
        url = _parse(location) if path is None else sa.URL.create("sqlite", database=str(path))
        self.name = os.fspath(location) if path else url.set(query={}).render_as_string(hide_password=True)
        if path and not create and not path.exists():
            raise FileNotFoundError(f"there is no database {self.name}; `gemmtune tune` makes one")
        if path and create and not os.access(path.parent, os.W_OK | os.X_OK):  # SQLite keeps its journal there.
            raise InputError(f"cannot use the database {self.name}: its folder does not exist or cannot be written")
        self._password = url.password
        self._copy: _Copy | None = None
        try:
            self._engine: sa.Engine = _engine(url)
        except (ImportError, sa.exc.ArgumentError) as error:
            raise InputError(f"there is no driver for the database {self.name}: {error}") from None
        with self.reading() as connection:
            revision = self._revision(connection, create)
        if revision is not None and revision > schema.REVISION:
            raise InputError(f"{self.name} has schema {revision}, newer than this gemmtune reads; upgrade it")
        if revision == schema.REVISION:
            return
        if revision and not (upgrade and self._may_alter(path)):
            self._copy = (
                _copy_of_file(self._engine, revision, path.stat().st_mtime_ns)
                if path
                else _Copy(self._engine, revision)
            )
            self._engine = Database(self._copy.path)._engine
        else:
            with self.writing() as connection:
                migrate(connection)

    def reading(self) -> contextlib.AbstractContextManager[sa.Connection]:
        return self._transaction(_BEGIN_READING.get(self._engine.name))

    def writing(self) -> contextlib.AbstractContextManager[sa.Connection]:
        if self._copy:
            raise InputError(f"cannot use the database {self.name}: its schema is older, and it cannot be written")
        return self._transaction(_BEGIN_WRITING.get(self._engine.name))

    @contextlib.contextmanager
    def _transaction(self, begin: str | None) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                if begin:
                    connection.exec_driver_sql(begin)
                yield connection
        except sa.exc.DBAPIError as error:
            cause = str(error.orig).replace(self._password, "***") if self._password else error.orig
            raise InputError(f"cannot use the database {self.name}: {cause}") from None
        except (OverflowError, UnicodeEncodeError) as error:  # SQLite's driver raises these as they are.
            raise InputError(f"the database {self.name} cannot hold one of the values: {error}") from None

    def _revision(self, connection: sa.Connection, may_be_empty: bool) -> str | None:
        tables = sa.inspect(connection).get_table_names()
        if schema.VERSION_TABLE in tables:
            return connection.scalar(sa.select(sa.table(schema.VERSION_TABLE, sa.column("version_num"))))
        if tables:
            raise InputError(f"{self.name} is not a gemmtune database")
        if not may_be_empty:
            raise EmptyDatabaseError(f"the database {self.name} is empty; `gemmtune tune` fills it")
        return None

    def _may_alter(self, path: Path | None) -> bool:
        if path:
            return os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
        with self.reading() as connection:
            return self._engine.name != "postgresql" or bool(connection.exec_driver_sql(_MAY_ALTER).scalar())


def migrate(connection: sa.Connection, revision: str = "head") -> None:
    from alembic import command, config  # Slow to import, and seldom needed.

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(settings, revision)


class _Copy:
    """An SQLite file in a temporary folder, which goes when nothing refers to it."""

    def __init__(self, source: sa.Engine, revision: str) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="gemmtune-"), "copy.db")
        weakref.finalize(self, shutil.rmtree, self.path.parent, ignore_errors=True)
        target = _engine(sa.URL.create("sqlite", database=str(self.path)))
        try:
            with source.begin() as reader, target.begin() as writer:
                if source.name == "sqlite":
                    reader.connection.backup(writer.connection.dbapi_connection)
                else:
                    _copy_tables(reader, writer, revision)
        except (sqlite3.Error, sa.exc.DBAPIError) as error:
            cause = getattr(error, "orig", error)
            raise InputError(f"cannot copy a database of schema {revision} to {self.path.parent}: {cause}") from None


def _copy_tables(reader: sa.Connection, writer: sa.Connection, revision: str) -> None:
    reader.exec_driver_sql(_BEGIN_READING.get(reader.engine.name, "SELECT 1"))
    writer.exec_driver_sql("BEGIN")
    migrate(writer, revision)
    (tables := sa.MetaData()).reflect(writer, only=lambda name, _: name != schema.VERSION_TABLE)
    for table in tables.sorted_tables:
        for batch in reader.execute(sa.select(table).execution_options(yield_per=10_000)).mappings().partitions():
            writer.execute(table.insert(), list(map(dict, batch)))


@functools.lru_cache(maxsize=2)
def _copy_of_file(source: sa.Engine, revision: str, modified: int) -> _Copy:
    """One copy serves for as long as the file stays the same."""
    return _Copy(source, revision)


def _parse(location: Location) -> sa.URL:
    try:
        url = sa.make_url(os.fspath(location))
    except (sa.exc.ArgumentError, ValueError):
        url = None
    # An @ in the host is the tail of a password that was not escaped.
    if url is None or "@" in f"{url.host}{url.host and url.database}":
        raise InputError("a database's URL is dialect://user@host/name, with any @ in its password written as %40")
    if url.get_backend_name() == "sqlite" and (url.host or url.username or url.password):
        raise InputError("an SQLite URL is sqlite:///relative/path or sqlite:////absolute/path")
    # The driver that our extra installs, which is not the default of every SQLAlchemy.
    return url.set(drivername="postgresql+psycopg") if url.drivername in ("postgres", "postgresql") else url


@functools.lru_cache(maxsize=16)
def _engine(url: sa.URL) -> sa.Engine:
    """Kept for its compiled statements. It holds no connection, so a process may fork, or a file be replaced."""
    is_file = url.get_backend_name() == "sqlite"
    options = {"timeout": LOCK_WAIT_S, "isolation_level": None, "uri": True} if is_file else {}  # for ATTACH
    return sa.create_engine(url, connect_args=options, poolclass=sa.NullPool)


def existing(location: Location) -> Database | None:
    """For reading only, so that a dry run changes nothing. None if no run has written to it."""
    try:
        return Database(location, upgrade=False)
    except (FileNotFoundError, EmptyDatabaseError):
        return None
