import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from gemmtune.db.connection import Database
from gemmtune.db.run import Run
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Config, Device
from gemmtune.kernels.core.table import Table
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.reports import diff
from gemmtune.reports.changes import compare_entries
from tests.reports.entries import publish, ranges, timing
from tests.samples import H100, H200, KEY, entry, python

A, B, C = Config("a"), Config("b"), Config("b", 2)
ENTRIES = st.builds(
    lambda first, rest: ranges((1, first), *sorted(rest.items())),
    st.sampled_from([A, B, C]),
    st.dictionaries(st.integers(2, 12), st.sampled_from([A, B, C])),
)


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def compare(old, new, **options):
        for name, entries in (("old.json", old), ("new.json", new)):
            (tmp_path / name).write_text(table_file.dumps(Table(entries)))
        return diff("old.json", "new.json", **options)

    return compare


@given(ENTRIES, ENTRIES)
def test_the_changed_ranges_hold_exactly_the_ms_whose_config_differs(old, new):
    listed = []
    for change in compare_entries(old, new).ranges:
        ends = change.span.replace("+", "-20").split("-")
        listed += [(m, change.old, change.new) for m in range(int(ends[0]), int(ends[-1]) + 1)]
    pairs = [(m, old.row(m).config, new.row(m).config) for m in range(1, 21)]
    assert listed == [(m, was, now) for m, was, now in pairs if was != now]


def test_a_moved_boundary_shows_only_the_ms_that_it_crossed(compare):
    old = ranges((1, A), (17, B), (25, B, timing(32, 20, 10)), (65, B))
    new = ranges((1, A, timing(32, 36, 20)), (33, B), (100, C))
    assert compare([old], [new]).splitlines() == [
        "Shapes from old.json to new.json: 1 changed, 0 added, 0 removed, 0 unchanged",
        "",
        f"{KEY} on {H100.name}",
        "",
        "  M      old         new         time / baseline",
        "  17-32  b KBatch 1  a KBatch 1  -10.0% at M=32",
        "  100+   b KBatch 1  b KBatch 2",
    ]


def test_added_and_removed_keys_and_devices_are_listed(compare):
    other = Int4Key(64, 128)
    text = compare([entry(), entry(other)], [entry(), entry(device=H200)])
    assert "0 changed, 1 added, 1 removed, 1 unchanged" in text
    assert text.endswith(f"Added\n\n- {KEY} on {H200.name}\n\nRemoved\n\n- {other} on {H100.name}\n")


def test_a_new_environment_or_source_is_a_change_though_the_rows_stay(compare):
    assert compare([ranges((1, A))], [ranges((1, A), driver="590")]).endswith("\n- driver: 580 -> 590\n")
    assert compare([ranges((1, A))], [ranges((1, A), source="def")]).endswith("\n- kernel source changed: a\n")
    assert "1 unchanged" in compare([ranges((1, A), source="")], [ranges((1, A))])


def test_a_side_may_be_a_run_and_the_default_is_the_last_two_that_put_rows_in_force(tmp_path):
    db, file = tmp_path / "t.db", tmp_path / "table.json"
    first, second, third = (publish(db, ranges((1, config))) for config in (A, B, C))
    Run(Database(db)).propose(entry())
    file.write_text(table_file.dumps(Table([ranges((1, C))])))
    assert diff(db=db) == diff(second, third, db)
    assert "1+  b KBatch 1  b KBatch 2" in diff(db=db)
    assert "1+  a KBatch 1  b KBatch 2" in diff(first[:8], file, db)


@pytest.mark.parametrize(
    ("sides", "cause"),
    [
        ((), "has 1 run that"),
        (("abc",), "give two"),
        (("absent.json", "abc"), "'absent.json' is neither a table file nor a run"),
        (("", ""), "neither"),
        (("0123456789", "abc"), "0 runs .* '0123456789'"),
    ],
)
def test_a_wrong_side_is_named(tmp_path, sides, cause):
    publish(tmp_path / "t.db", entry())
    with pytest.raises(InputError, match=cause):
        diff(*sides, db=tmp_path / "t.db")


@pytest.mark.parametrize("name", ["a|b", r"a\|b", "`x`` <b>", "[x](y) *z* &amp; <img src=x>"])
def test_names_stay_text_in_markdown(compare, name):
    device = Device(name, "sm_90", 132)
    old, new = ranges((1, A), device=device), ranges((1, Config(name)), device=device, driver=name)
    tokens = MarkdownIt().enable("table").parse(compare([old], [new], format="markdown"))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline"}
    assert [child.content for child in inline].count(name) == 3
    assert [token.type for token in tokens].count("td_open") == 4


@pytest.mark.parametrize("format", ["text", "markdown"])
def test_line_breaks_and_control_codes_are_spelled_out(compare, format):
    assert r"x\n# y\x1b[2J" in compare([ranges((1, A))], [ranges((1, Config("x\n# y\x1b[2J")))], format=format)


def test_a_terminal_that_lacks_a_letter_gets_it_spelled_out(tmp_path):
    for name in ("a", "ë"):
        publish(tmp_path / "t.db", ranges((1, Config(name))))
    printed = python("-m", "gemmtune.tuner.cli", "diff", "--db", tmp_path / "t.db", PYTHONIOENCODING="ascii")
    assert r"\xeb KBatch 1" in printed
