"""A database that the first release wrote opens whole."""

import dataclasses
import gzip
import io
import json
import os
import signal
import subprocess
import sys

import pandas as pd
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from gemmtune.db import connection, measurements, overrides, rows, schema, store
from gemmtune.db.connection import Database, existing
from gemmtune.db.merging import merge
from gemmtune.db.run import Run
from gemmtune.db.selectors import Selectors
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.reports import export, history
from tests.db.test_store import execute
from tests.samples import ROOT
from tests.tuner.scripted import ENVIRONMENT

RELEASED = json.loads(gzip.decompress((ROOT / "tests/data/history_0001.json.gz").read_bytes()))

# Forks a child for every third statement of the migration, which kills itself there.
KILLED_MIGRATIONS = """
import itertools, os, signal, sys
import alembic.command, sqlalchemy as sa
from gemmtune.db.connection import Database

for last in itertools.count(1, 3):
    if not (child := os.fork()):
        count = itertools.count(1)
        kill = lambda *_: next(count) == last and os.kill(os.getpid(), signal.SIGKILL)
        sa.event.listen(sa.Engine, "after_cursor_execute", kill)
        Database(sys.argv[1])
        os._exit(0)
    print(status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    if status >= 0:
        break
    input()
"""


def engine(url):
    return sa.create_engine(url, poolclass=sa.NullPool)


def revision(url):
    with engine(url).connect() as opened:
        return opened.exec_driver_sql(f"SELECT version_num FROM {schema.VERSION_TABLE}").scalar()


def contents(url):
    with engine(url).connect() as opened:
        (tables := sa.MetaData()).reflect(opened)
        return {name: sorted(map(repr, opened.execute(sa.select(table)))) for name, table in tables.tables.items()}


@pytest.fixture
def old_file(tmp_path):
    execute(path := tmp_path / "old.db", RELEASED["sql"])
    return path


@pytest.fixture
def old_server(old_file, postgresql):
    with engine(f"sqlite:///{old_file}").connect() as reader, engine(postgresql).begin() as writer:
        connection._copy_tables(reader, writer, "0001")
        for name in ("devices", "environments", "keys", "runs", "measurements", "selections"):
            writer.exec_driver_sql(f"SELECT setval('{name}_id_seq', max(id)) FROM {name}")
    return postgresql


@pytest.fixture(params=["sqlite", "postgresql"])
def old(request, old_file):
    return f"sqlite:///{old_file}" if request.param == "sqlite" else request.getfixturevalue("old_server")


def assert_whole(db):
    assert export(db=db) == RELEASED["table"]
    assert export(db=db, format="csv") == RELEASED["csv"]
    assert {run: export(db=db, run=run) for run in RELEASED["tables_by_run"]} == RELEASED["tables_by_run"]
    then, now = (pd.read_csv(io.StringIO(text)) for text in (RELEASED["measurements"], measurements(db).to_csv()))
    pd.testing.assert_frame_equal(now[then.columns], then)


def test_all_its_history_survives(old):
    assert_whole(old)
    database = Database(old)
    with database.reading() as opened:
        context = MigrationContext.configure(opened, opts={"version_table": schema.VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []
        stored = opened.execute(sa.select(schema.keys)).all()
    assert [row.fields for row in stored] == [rows.key_columns(rows.key_of(row))["fields"] for row in stored]
    assert [len(run.held_back) for run in history.runs(database)] == [0, 0, 0, 0, 1]


def test_its_unfinished_run_can_be_finished_and_its_old_runs_rolled_back_to(old):
    database, first = Database(old), next(iter(RELEASED["tables_by_run"]))
    second_driver = dataclasses.replace(ENVIRONMENT, driver="2")
    number, waiting = store.pending(database, second_driver, Int4Key(256, 1024))
    Run(database).accept(number)
    assert waiting in list(store.accepted_table(database))
    overrides.rollback(database, first, Selectors())
    assert export(db=old) == RELEASED["tables_by_run"][first]


def test_a_kill_at_any_point_of_the_migration_loses_nothing(old):
    before, statuses = contents(old), []
    command = [sys.executable, "-c", KILLED_MIGRATIONS, old]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            statuses.append(int(line))
            if statuses[-1] == -signal.SIGKILL:
                assert revision(old) == schema.REVISION or contents(old) == before
                print(file=process.stdin, flush=True)
    assert (len(statuses) > 8, statuses[-1], revision(old)) == (True, 0, schema.REVISION)
    assert_whole(old)


def test_a_file_that_cannot_be_written_is_read_and_left_alone(old_file, monkeypatch):
    before = old_file.read_bytes()
    monkeypatch.setattr(os, "access", lambda path, mode: path != old_file)  # Permissions do not hold for root.
    assert_whole(old_file)
    with pytest.raises(InputError, match="cannot be written"):
        overrides.deny(Database(old_file), "cpu-*", Selectors())
    assert old_file.read_bytes() == before


def test_a_server_that_cannot_be_written_is_read_and_left_alone(old_server):
    assert_whole(f"{old_server}?options=-c%20default_transaction_read_only=on")
    assert revision(old_server) == "0001"


def test_neither_a_merge_from_it_nor_a_dry_run_upgrades_it(old, tmp_path):
    assert len(store.accepted_table(existing(old))) == len(json.loads(RELEASED["table"])["entries"])
    assert merge([old], tmp_path / "all.db").measurements == RELEASED["measurements"].count("\n") - 1
    assert (export(db=tmp_path / "all.db"), revision(old)) == (RELEASED["table"], "0001")
