import csv
import errno
import os

import pytest

from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.problem import Device
from gemmtune.kernels.core.table import Table
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.reports import export
from tests.db.test_store import accept
from tests.samples import H200, SMALL, entry

ENTRIES = [entry(), entry(device=H200), entry(Int4Key(64, 96, "bf16", 32, True))]


@pytest.fixture
def db(tmp_path):
    accept(tmp_path / "t.db", *ENTRIES)
    return tmp_path / "t.db"


def test_the_exported_table_is_what_was_accepted(db, tmp_path):
    export(tmp_path / "table.json", db)
    assert list(table_file.read(tmp_path / "table.json")) == list(Table(ENTRIES))
    export(tmp_path / "table.json", db, device="H200")
    assert list(table_file.read(tmp_path / "table.json")) == [ENTRIES[1]]


@pytest.mark.parametrize("format", ["json", "csv"])
def test_equal_data_gives_equal_bytes(db, tmp_path, format):
    accept(tmp_path / "other.db", *reversed(ENTRIES), ENTRIES[0])
    assert export(db=db, format=format) == export(db=tmp_path / "other.db", format=format)


def test_csv_has_a_line_for_each_row_and_keeps_text_as_text(tmp_path):
    accept(tmp_path / "t.db", entry(device=Device('=cmd("a,b")', "sm_90", 132)))
    export(tmp_path / "table.CSV", tmp_path / "t.db")
    with (tmp_path / "table.CSV").open(newline="") as file:
        first, last = csv.DictReader(file)
    assert (first["device"], first["instance"], first["time_us"]) == ('\'=cmd("a,b")', SMALL.instance, "14.5")
    assert (last["m_min"], last["m_max"], last["time_us"]) == ("17", "", "")


def test_a_failed_write_leaves_the_old_file_and_no_litter(db, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "table.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*table\.json"):
        export(tmp_path / "table.json", db)
    assert (tmp_path / "table.json").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["t.db", "table.json"]
