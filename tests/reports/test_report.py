import re
from html.parser import HTMLParser

import pytest
import typer
from typer.testing import CliRunner

from gemmtune.db.connection import Database
from gemmtune.db.measurement import Measurement
from gemmtune.db.run import Run
from gemmtune.kernels.core.errors import InputError, NotTunedError
from gemmtune.kernels.core.problem import Config, Device, Problem
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.reports import report
from gemmtune.tuner.cli import reporting
from tests.reports.entries import publish, ranges, timing
from tests.samples import H100, H200, KEY, LARGE, SMALL, entry, environment, python


class Page(HTMLParser):
    def __init__(self, db, **selectors):
        super().__init__()
        self.tags, self.attributes, self.labels, self._parts = [], [], [], []
        report(db.with_name("report.html"), db, **selectors)
        self.source = db.with_name("report.html").read_text(encoding="utf-8")
        self.feed(self.source)
        self.text = " ".join(" ".join(self._parts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self._parts.append(data)
        if self.tags[-1:] == ["text"]:
            self.labels.append(data)


@pytest.fixture
def db(tmp_path):
    return tmp_path / "gemmtune.db"


def fail(db, reason, config=SMALL, key=KEY, device=H100, ms=(16,)):
    failed = [Measurement(Problem(key, m), config, "abc", "screen", failure=reason) for m in ms]
    Run(Database(db, create=True)).record(environment(device), failed)


def test_the_page_gives_the_gain_the_roofline_the_trend_and_the_changes(db):
    first = publish(db, ranges((1, SMALL, timing(16, 10, 10)), (17, SMALL, timing(1024, 200, 200))))
    publish(db, ranges((1, SMALL, timing(16, 11, 10, gain=1.21)), (17, LARGE, timing(1024, 220, 200)), driver="590"))
    page = Page(db)
    assert "Gain over the fallback +10.0% +21.0% at best" in page.text
    assert "Share of the roofline 92%" in page.text
    assert "Time / baseline +10.0%" in page.text
    assert "Roofline: 3460 GB/s, 687.2 TFLOP/s" in page.text
    assert f"1 range of M changed since run {first[:8]}" in page.text
    assert "New driver: 580 → 590" in page.text
    assert f"17+ {SMALL.instance} KBatch 2 {LARGE.instance} KBatch 1 +10.0% 1024" in page.text
    assert {"roofline", "fallback", SMALL.instance, LARGE.instance, "KBatch", "-5%"} <= set(page.labels)


def test_the_page_refers_to_nothing_outside_itself(db):
    publish(db, entry(), entry(device=H200))
    page = Page(db)
    ids = [f"#{value}" for name, value in page.attributes if name == "id"]
    links = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    assert page.tags.count("svg") == 2
    assert len(ids) == len(set(ids))
    assert {*links, *re.findall(r"url\((.*?)\)", page.source)} <= set(ids)


def test_equal_data_gives_equal_bytes(db):
    publish(db, entry(), entry(device=H200))
    assert Page(db).source == Page(db).source


@pytest.mark.filterwarnings("error")
def test_names_stay_text(db):
    name = r'"><script>$\x$&lt;{{1}}核'
    device = Device(name, "sm_90", 132)
    publish(db, entry(device=device))
    publish(db, ranges((1, Config(name)), device=device, driver=name))
    fail(db, name, Config(name), device=device)
    page = Page(db)
    assert "script" not in page.tags
    assert name in page.labels
    assert page.text.count("<script>") == page.text.count(name) > 5


def test_unmeasured_rows_and_missing_baselines_are_said_to_be_so(db):
    publish(db, ranges((1, SMALL)), ranges((1, SMALL, timing(1, 5, 0)), device=H200))
    page = Page(db)
    assert {"No row was measured", "One run so far"} <= set(page.labels)
    assert "roofline" not in page.labels
    assert page.text.count("bandwidth not measured, compute not measured") == 2


def test_large_kbatches_get_colours_of_their_own(db):
    publish(db, ranges(*((kbatch, Config("tile", kbatch)) for kbatch in (1, 9, 16, 29, 58))))
    assert len(set(re.findall(r"stroke: (#\w+); stroke-width: 6\b", Page(db).source))) == 5


def test_failures_are_grouped_and_shown_even_if_nothing_was_tuned(db):
    fail(db, "segfault", ms=(1, 2))
    fail(db, "bad tile", LARGE)
    fail(db, "hang", ms=(3,))
    assert re.search(r"Nothing is tuned.* KBatch 2 3 \S+ at M=3 hang .* KBatch 1 1 \S+ at M=16 bad tile", Page(db).text)


def test_a_flood_of_failures_is_cut_to_the_latest_and_the_rest_counted(db):
    failed = [
        Measurement(Problem(KEY, 1), Config(f"tile-{i}"), "abc", "screen", failure="x" * 9000) for i in range(203)
    ]
    Run(Database(db, create=True)).record(environment(), failed)
    page = Page(db)
    assert re.findall(r"tile-(\d+)", page.text) == [str(i) for i in range(202, 2, -1)]
    assert "Not shown: 3 older configs" in page.text
    assert len(page.source) < 200_000


def test_selectors_narrow_the_shapes_and_the_failures(db):
    longer, other = Device(f"{H200.name} NVL", "sm_90", 132), Int4Key(64, 128, "bf16")
    for key, device in ((KEY, H100), (KEY, H200), (KEY, longer), (other, H200)):
        publish(db, entry(key, device))
        fail(db, "segfault", key=key, device=device)
    page = Page(db, device=H200.name, dtype="fp16")
    assert (page.tags.count("svg"), page.text.count("segfault")) == (1, 1)
    assert not re.search("H100|NVL|bf16", page.text)
    with pytest.raises(NotTunedError, match="device=L4"):
        Page(db, device="L4")


def test_the_report_never_replaces_the_database(db):
    publish(db, entry())
    with pytest.raises(InputError, match="overwrite the database"):
        report(db, db)


def test_the_commands_list_runs_compare_them_and_write_the_page(db, monkeypatch):
    monkeypatch.chdir(db.parent)
    app = typer.Typer()
    for command in (reporting.report, reporting.diff, reporting.runs):
        app.command()(command)

    def run(line):
        return CliRunner().invoke(app, line, catch_exceptions=False).stdout

    uuids = [publish(db, entry(), entry(device=H200)), publish(db, entry(small=LARGE))]
    first, second = run("runs").splitlines()
    assert re.fullmatch(f"{uuids[0]} .* 2 shapes on {H100.name}, {H200.name}", first)
    assert f"| 1-16 | `{SMALL.instance}` KBatch 2 |" in run(f"diff {first[:8]} {second[:8]} --format markdown")
    run("report --device h200")
    assert f"1 shape on {H200.name}" in db.with_name("report.html").read_text(encoding="utf-8")


def test_only_a_report_loads_the_template_library_and_it_needs_no_torch(db):
    publish(db, entry())
    loaded = "print(sorted({'matplotlib', 'jinja2', 'pandas', 'torch'} & set(sys.modules)))"
    code = f"import sys; from gemmtune.tuner.cli import reporting; {loaded}; reporting.report(); {loaded}"
    assert python("-c", code, cwd=db.parent).splitlines() == ["[]", "['jinja2']"]
