"""The guides to nightly jobs and to Python, from top to bottom."""

import re
from pathlib import Path

import pytest

from gemmtune.reports import export
from tests.samples import ROOT


def blocks(guide, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / "docs/guides" / guide).read_text(), re.S | re.M)
    return [text for kind, text in found if kind == language]


def test_the_guide_to_nightly_jobs(machine):
    def follow(block, **ids):
        for line in block.splitlines():
            words = line.partition(" #")[0].split()[1:]
            machine.run(" ".join(ids.get(word, word) for word in words))

    set_up, review, accept, undo, overrule = blocks("nightly.md", "")
    Path("job.toml").write_text(*blocks("nightly.md", "toml"))
    follow(set_up)

    machine.upgrade(slows=[1024])
    held = machine.json("nightly job.toml", 3)["run"]
    follow(review + accept, HELD=held)
    good = Path("table.json").read_text()
    assert good == Path("candidate.json").read_text()

    last_good = machine.json("runs")[-1]["run"]
    machine.upgrade()
    assert machine.json("nightly job.toml")["published"]
    follow(undo, GOOD=last_good)
    assert Path("table.json").read_text() == good

    follow(overrule, ID="1")
    assert [rule["kind"] for rule in machine.json("rules")][-2:] == ["deny", "pin"]
    assert "cpu-512x" not in export()


@pytest.mark.slow
def test_the_guide_to_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("".join(blocks("python.md", "python")), names := {})
    best = names["best"]
    assert (best.instance, best.kbatch) in set(names["races"].query("chosen")[["instance", "kbatch"]].itertuples(False))
