import dataclasses

import pytest
import typer

from gemmtune.tuner.dev import scale


def test_the_benchmark_runs_each_query_and_fails_one_that_is_over_its_limit(monkeypatch, capsys):
    look_up, *exports = (dataclasses.replace(query, rounds=2, limit_ms=1e9) for query in scale.QUERIES)
    monkeypatch.setattr(scale, "QUERIES", [dataclasses.replace(look_up, limit_ms=0), *exports])
    monkeypatch.setattr(scale, "KEYS", scale.KEYS[:2])
    monkeypatch.setattr(scale, "MAX_GROWTH", 1e9)
    with pytest.raises(typer.Exit):
        scale.main(nights=3)
    _, large, _, *results = capsys.readouterr().out.splitlines()
    assert large.startswith("large: 1,200 measurements")
    assert [line.split()[-1] for line in results] == ["FAILED", "ok", "ok"]
