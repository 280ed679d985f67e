import dataclasses
import json

import pytest
import typer

from gemmtune.db import measurements
from gemmtune.tuner.dev import scale


@pytest.fixture(autouse=True)
def _two_keys(monkeypatch):
    monkeypatch.setattr(scale, "KEYS", scale.KEYS[:2])


@pytest.mark.slow
def test_the_benchmark_times_an_idle_run_and_fails_a_query_that_is_over_its_limit(monkeypatch, capsys):
    look_up, *exports = (dataclasses.replace(query, rounds=2, limit_ms=1e9) for query in scale.QUERIES)
    monkeypatch.setattr(scale, "QUERIES", [dataclasses.replace(look_up, limit_ms=0), *exports])
    monkeypatch.setattr(scale, "COMMANDS", dict(list(scale.COMMANDS.items())[1:2]))
    monkeypatch.setattr(scale, "MAX_GROWTH", 1e9)
    compare = scale._compare

    def check_the_folder(query, short, long):
        summary = json.loads(long.with_name("summary.json").read_text())
        assert (summary["status"], summary["tuned"], len(measurements(long))) == ("success", [], 1200)
        return compare(query, short, long)

    monkeypatch.setattr(scale, "_compare", check_the_folder)
    with pytest.raises(typer.Exit):
        scale.main(runs=3)
    _, nightly, _, *results = capsys.readouterr().out.splitlines()
    assert "CPU s" in nightly
    assert [line.split()[-1] for line in results] == ["FAILED", "ok", "ok"]
