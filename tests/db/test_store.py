import contextlib
import sqlite3

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from gemmtune.db import best_config, measurements, schema, store
from gemmtune.db.connection import Database
from gemmtune.db.measurement import Measurement
from gemmtune.db.run import Run
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Config, Device, Problem
from gemmtune.kernels.formats.int4.format import Int4Key
from tests.samples import H100, H200, KEY, LARGE, ROOT, SMALL, entry, environment


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a b?%#.db"


def accept(path, *entries):
    for each in entries:
        run = Run(Database(path, create=True))
        run.accept(run.propose(each))


def execute(path, script):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def test_the_migrations_build_the_declared_schema(path):
    with Database(path, create=True).reading() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.REVISION


def test_schema_0001_still_opens(path):
    execute(path, (ROOT / "tests/data/schema_0001.sql").read_text())
    assert list(store.accepted_table(Database(path))) == [entry()]
    assert measurements(path).samples_us.tolist() == [[14.5, 14.6]]


def test_best_config_follows_the_rows(path):
    accept(path, entry())
    assert [best_config(m, 8192, 8192, path).config for m in (0, 16, 17, 10**9)] == [SMALL, SMALL, LARGE, LARGE]
    found = best_config(3, 8192, 8192, path)
    assert (found.time_us, found.measured_m, found.device) == (14.5, 16, H100.name)
    assert best_config(17, 8192, 8192, path).time_us is None


def test_the_last_accepted_rows_are_in_force(path):
    accept(path, entry(), entry(small=Config("newer", 3)))
    assert best_config(1, 8192, 8192, path).config == Config("newer", 3)


def test_selectors_choose_among_several_answers(path):
    longer = Device(H200.name + " NVL", "sm_90", 132)
    accept(path, entry(), entry(device=H200), entry(device=longer), entry(Int4Key(8192, 8192, "bf16"), small=LARGE))
    with pytest.raises(InputError, match=r"several answers.*bf16.*H200"):
        best_config(1, 8192, 8192, path)
    assert best_config(1, 8192, 8192, path, dtype="bf16").config == LARGE
    assert best_config(1, 8192, 8192, path, dtype="fp16", device="h100", op="int4").device == H100.name
    assert best_config(1, 8192, 8192, path, device=H200.name).device == H200.name
    with pytest.raises(LookupError, match="group_size=32"):
        best_config(1, 8192, 8192, path, group_size=32)
    with pytest.raises(InputError, match="no selector 'colour'"):
        best_config(1, 8192, 8192, path, colour="red")


def test_every_measurement_is_kept_with_its_environment(path):
    hostile = "'); DROP TABLE measurements; --"
    problem = Problem(KEY, 16)
    run = Run(Database(path, create=True))
    run.record(
        environment(),
        [
            Measurement(problem, SMALL, "abc", "screen", (3, 2, 9)),
            Measurement(problem, LARGE, "abc", "screen", failure=hostile),
        ],
    )
    good, bad = measurements(path).to_dict("records")
    assert (good["time_us"], good["driver"], good["device"], good["dtype"], good["m"]) == (
        3,
        "580",
        H100.name,
        "fp16",
        16,
    )
    assert bad["failure"] == hostile
    assert store.recent_observations(Database(path), "int4", 9) == [(H100, problem, SMALL, 3)]


def test_a_query_creates_no_database(path):
    for query in (lambda: best_config(1, 64, 128, path), lambda: measurements(path)):
        with pytest.raises(FileNotFoundError, match="no database"):
            query()
    assert not path.exists()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_text("M,N,K\n" * 99), "not a database"),
        (lambda path: execute(path, "CREATE TABLE theirs (x)"), "not a gemmtune database"),
        (
            lambda path: (accept(path, entry()), execute(path, "UPDATE gemmtune_version SET version_num = '9999'")),
            "newer",
        ),
    ],
)
def test_a_foreign_file_is_refused_and_left_alone(path, spoil, cause):
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(InputError, match=cause):
        Database(path, create=True)
    assert path.read_bytes() == before


def test_any_published_table_can_be_read_again(path):
    first, other, second = entry(), entry(device=H200), entry(small=LARGE)
    accept(path, first, other, second)
    runs = [each.run for each in store.acceptances(Database(path))]
    tables = [list(store.table_after(Database(path), run[:13])) for run in runs]
    assert tables == [[first], [first, other], [second, other]]
    with pytest.raises(InputError, match="0 runs"):
        store.table_after(Database(path), "%")
