import json

import pytest

from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.table import Table
from gemmtune.kernels.formats.int4.format import Int4Key
from tests.samples import A100, H200, LARGE, ROOT, SMALL, entry

ENTRIES = [entry(), entry(device=H200), entry(device=A100), entry(Int4Key(64, 96, "bf16", 32, True))]


def test_a_table_survives_its_file_whatever_its_order(tmp_path):
    path = tmp_path / "table.json"
    path.write_text(table_file.dumps(Table(ENTRIES)))
    assert list(table_file.read(path)) == list(Table(ENTRIES))
    assert table_file.dumps(Table(reversed(ENTRIES))) == path.read_text()


def test_version_1_still_opens():
    assert list(table_file.read(ROOT / "tests/data/table_v1.json")) == [entry()]


def test_every_m_has_a_row():
    assert [entry().row(m).config for m in (0, 1, 16, 17, 10**12)] == [SMALL, SMALL, SMALL, LARGE, LARGE]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_saved_again_by_an_editor_opens(tmp_path, encoding):
    text = json.dumps(json.loads(table_file.dumps(Table(ENTRIES))), indent=4, sort_keys=True)
    (path := tmp_path / "table.json").write_text(text, encoding, newline="\r\n")
    assert list(table_file.read(path)) == list(Table(ENTRIES))


def test_whole_numbers_may_be_written_with_or_without_a_point(tmp_path):
    text = table_file.dumps(Table(ENTRIES))
    for rewritten in (json.dumps(json.loads(text, parse_int=float)), text.replace("15.0", "15")):
        (path := tmp_path / "table.json").write_text(rewritten)
        assert table_file.dumps(table_file.read(path)) == text


def edited(tmp_path, old, new):
    text = table_file.dumps(Table([entry(), entry(device=H200)]))
    assert old in text
    (path := tmp_path / "table.json").write_text(text.replace(old, new, 1))
    return path


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "version 2, newer than"),
        ("gemmtune-table", "other", "not a gemmtune table"),
        ("\n]}", "", "not JSON"),
        ('"m_min": 17', '"m_min": 18', "entry 1: .* a gap or an overlap at M=18"),
        ('"m_max": 16', '"m_max": 20', "a gap or an overlap"),
        ('"m_max": null', '"m_max": 99', "stop at M=99"),
        ('"kbatch": 2', '"kbatch": "2"', '"kbatch" must be of type int, not "2"'),
        ('"kbatch": 1,', "", 'entry 1: row 2: "kbatch" is missing'),
        ('"kbatch": 2', '"kbatch": 2.5', '"kbatch" must be of type int, not 2.5'),
        ('"kbatch": 2', '"kbatch": 2, "kbatch": 3', '"kbatch" is given twice'),
        ("14.5", "NaN", "NaN is not a finite number"),
        ("14.5", "1e999", "1e999 is not a finite number"),
        ('"n": 8192', '"n": 0', "N and K must be from 1"),
        ('"n": 8192,', "", "int4 needs the fields"),
        ('"dtype"', '"type"', "no field 'type'"),
        ("H100 80GB HBM3", "H200", "two entries"),
    ],
)
def test_a_damaged_table_is_refused_by_name(tmp_path, old, new, cause):
    before = (path := edited(tmp_path, old, new)).read_bytes()
    with pytest.raises(InputError, match=cause):
        table_file.read(path)
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == {path: before}  # Loading repairs nothing.


def test_an_operation_from_a_later_release_is_passed_over(tmp_path):
    with pytest.warns(UserWarning, match="no operation 'fp3'"):
        assert list(table_file.read(edited(tmp_path, '"op": "int4"', '"op": "fp3"'))) == [entry(device=H200)]


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 33)
    with pytest.raises(InputError, match="at most 64 MB"):
        table_file.read(tmp_path / "huge")
