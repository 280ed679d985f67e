"""Several writers, several databases, and a server."""

import contextlib
import math
import sqlite3
import subprocess
import sys
import time

import pytest
import sqlalchemy as sa

from gemmtune.db import best_config, measurements, store
from gemmtune.db.connection import Database, hide_passwords
from gemmtune.db.measurement import Measurement
from gemmtune.db.merging import Added, merge
from gemmtune.db.run import Run
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Config, Problem
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.reports import export
from tests.db.conftest import PASSWORD
from tests.db.test_store import accept
from tests.samples import H200, KEY, LARGE, SMALL, entry, environment

WRITER = """
import sys
from gemmtune.db.connection import Database
from gemmtune.db.measurement import Measurement
from gemmtune.db.run import Run
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.kernels.core.problem import *
from gemmtune.kernels.core.table import *

run, own = Run(Database(sys.argv[1], create=True)), int(sys.argv[2])
environment = Environment(Device("gpu", "sm_90", 1), "a", "b", "c")
for n in range(1, 16):  # All four race to add the same keys.
    run.record(environment, [Measurement(Problem(Int4Key(n, 128), own), Config("x"), "", "screen", (1.0,))] * 10)
    rows = [Row(1, 9, Config("x"), ""), Row(10, None, Config("y"), "")]
    run.accept(run.propose(Entry(environment, Int4Key(n, 128), rows)))
"""

FORKING_READER = """
import multiprocessing, sys
from gemmtune.db import best_config

def ask(m):
    return best_config(m, 8192, 8192, sys.argv[1]).instance

ask(1)
with multiprocessing.get_context("fork").Pool(4) as pool:
    print(*pool.map_async(ask, [1, 4096] * 20).get(30))
"""


def test_four_writers_and_a_reader_lose_nothing(location):
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, location, str(number)]) for number in range(4)]
    sizes = []
    while any(writer.poll() is None for writer in writers):
        sizes.append(len(store.accepted_table(Database(location, create=True))))  # It refuses half an entry.
        time.sleep(0.005)
    assert [writer.returncode for writer in writers] == [0] * 4
    assert sizes == sorted(sizes)
    assert measurements(location).m.value_counts().to_dict() == dict.fromkeys(range(4), 150)
    assert len(store.acceptances(Database(location))) == 60


def test_no_connection_to_a_server_outlives_its_call(postgresql):
    accept(postgresql, entry())
    assert best_config(1, 8192, 8192, postgresql).config == SMALL
    server, name = postgresql.rsplit("/", 1)
    engine = sa.create_engine(f"{server}/postgres", isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with engine.connect() as connection:
        connection.exec_driver_sql(f"DROP DATABASE {name}")  # The server refuses this while anyone is connected.
    with pytest.raises(InputError, match="does not exist"):
        best_config(1, 8192, 8192, postgresql)


def test_processes_forked_after_a_query_get_their_own_answers(location):
    accept(location, entry())
    answers = subprocess.check_output([sys.executable, "-c", FORKING_READER, location], text=True, timeout=60)
    assert answers.split() == [SMALL.instance, LARGE.instance] * 20


def measured(m, config=SMALL, **rest):
    return Measurement(Problem(KEY, m), config, "abc", "screen", **(rest or {"samples_us": (1.5, 2.5)}))


def test_merging_joins_everything_once(tmp_path, location):
    a, b = tmp_path / "a.db", tmp_path / "b.db"
    accept(b, entry(Int4Key(64, 128)), entry(small=Config("older")))
    accept(a, entry(device=H200), entry(small=Config("newer")))
    run = Run(Database(b))
    run.record(environment(H200), [measured(1), measured(2, error=math.inf, failure="wrong")])
    waiting = run.propose(entry(device=H200, small=LARGE))

    assert merge([a, b], location) == Added(runs=5, measurements=2, selections=5)
    assert best_config(1, 8192, 8192, location, device="H100").instance == "newer"
    assert best_config(1, 8192, 8192, location, device="H200").config == SMALL
    assert measurements(location).equals(measurements(b))
    table = export(db=location)
    assert merge([b, a], location) == Added()
    assert export(db=location) == table

    run.record(environment(H200), [measured(3)])  # The run was still going when it was merged.
    run.accept(waiting)
    assert merge([b], location) == Added(measurements=1)
    assert best_config(1, 8192, 8192, location, device="H200").config == LARGE
    merge([location], a)
    assert export(db=a) == export(db=location)


def test_runs_that_wrote_in_turns_are_merged_apart(tmp_path):
    source, target = tmp_path / "a.db", tmp_path / "all.db"
    runs = [Run(Database(source, create=True)) for _ in range(2)]
    for ms in ((1, 2, 3), (4, 5, 6)):
        for m in ms:
            runs[m % 2].record(environment(), [measured(m)])
        assert merge([source], target).measurements == 3
    assert measurements(target).sort_values("m", ignore_index=True).equals(measurements(source))


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_source_is_merged_whole_while_it_is_being_written(tmp_path, journal):
    source, target = tmp_path / "a ?%#.db", tmp_path / "all.db"
    accept(target, entry(Int4Key(64, 128), H200))  # so that every id differs
    run = Run(Database(source, create=True))
    with contextlib.closing(sqlite3.connect(source)) as writer:
        writer.execute(f"PRAGMA journal_mode = {journal}").execute("SELECT * FROM runs").fetchall()
        run.record(environment(), [measured(1), measured(2, failure="wrong")])
        run.accept(run.propose(entry()))
        writer.execute("DELETE FROM measurements")  # and never commits
        merge([source], target)
    assert measurements(target).equals(measurements(source))
    assert export(db=target, n=8192) == export(db=source)


def test_a_bad_source_stops_a_merge_before_it_begins(tmp_path):
    accept(tmp_path / "a.db", entry())
    with pytest.raises(FileNotFoundError):
        merge([tmp_path / "a.db", tmp_path / "missing.db"], tmp_path / "all.db")
    assert not (tmp_path / "all.db").exists()
    with pytest.raises(InputError, match="into itself"):
        merge([tmp_path / "a.db"], f"sqlite:///{tmp_path}/a.db")


def test_a_failure_stands_until_the_config_succeeds(location):
    run = Run(Database(location, create=True))
    run.record(environment(), [measured(1), measured(2, failure="crash"), measured(1, LARGE)])
    assert store.standing_failures(run.database, environment(), KEY) == {(SMALL, "abc")}
    assert store.standing_failures(run.database, environment(driver="590"), KEY) == set()
    run.record(environment(), [measured(2)])
    assert store.standing_failures(run.database, environment(), KEY) == set()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda url: url,  # empty
        lambda url: url + "_missing",
        lambda url: url.replace("tuner:", "other:"),
        lambda url: url.replace("psycopg", "nodriver"),
        lambda url: url.replace("://", ":/"),
        lambda url: url.replace("postgresql+psycopg", "sqlite"),
        lambda url: url.replace("@", "@" + PASSWORD + "@"),
        lambda url: url.replace(f":{PASSWORD}", "") + f"?password={PASSWORD}",
    ],
)
def test_no_message_shows_the_password(postgresql_server, spoil):
    with pytest.raises(InputError) as error:
        Database(spoil(f"{postgresql_server}/postgres"))
    assert PASSWORD not in str(error.value)


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("no file 'postgresql:/me:a@b/c@host/db'", "no file 'postgresql:/me:***@host/db'"),
        ("(postgresql://host/db?password=abc&sslmode=require)", "(postgresql://host/db?password=***&sslmode=require)"),
        ("at ray://head:10001, with any @", "at ray://head:10001, with any @"),
    ],
)
def test_a_url_in_the_wrong_place_loses_only_its_password(message, shown):
    assert hide_passwords(message) == shown


def test_the_password_may_come_from_the_environment(postgresql, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    accept(url := postgresql.replace(f":{PASSWORD}", ""), entry())
    assert best_config(1, 8192, 8192, url).config == SMALL
