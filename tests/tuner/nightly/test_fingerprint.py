"""An idle run skips the look at the devices only while nothing can have gone stale."""

import json
import sys
import types
from pathlib import Path

import pytest

from gemmtune.tuner.nightly import fingerprint, job_file
from gemmtune.tuner.workers import pool
from tests.samples import python
from tests.tuner.machine import FAST
from tests.tuner.shapes.configs import DENSE

NIGHTLY = """
import atexit, sys
from gemmtune.tuner.cli import main
atexit.register(lambda: print("torch" in sys.modules))
main(["nightly", "job.toml"])
"""


@pytest.fixture
def looks(machine, monkeypatch):
    """Runs the job as if in a new process, and says whether it asked for the devices."""
    asked = []
    monkeypatch.setattr(fingerprint, "sys", types.SimpleNamespace(**vars(sys) | {"modules": {}, "path": ["packages"]}))
    monkeypatch.setattr(fingerprint, "_gpus", lambda: [machine.driver])
    monkeypatch.setattr(pool, "local_links", lambda names: asked.append(names) or machine.links(names))

    def looks(status=0):
        asked.clear()
        machine.nightly(FAST, status=status)
        return bool(asked)

    machine.write_job(ns=[128], ms=[1])
    assert (looks(), looks()) == (True, False)
    return looks


@pytest.mark.parametrize(
    "change",
    [
        lambda machine: machine.upgrade(),
        lambda machine: machine.write_job(ns=[128], ms=[1, 16]),
        lambda machine: machine.run(f"deny {FAST}"),
        lambda machine: Path("packages/torch-9.dist-info").mkdir(parents=True),
    ],
)
def test_a_change_is_noticed_once(machine, looks, change):
    change(machine)
    assert (looks(), looks()) == (True, False)


def test_a_run_that_held_rows_back_leaves_work_for_the_next(machine, looks):
    machine.upgrade(slows=[128])
    assert (looks(status=3), looks(status=3)) == (True, True)


def test_an_idle_run_still_restores_a_missing_table(looks):
    Path("table.json").unlink()
    assert (looks(), Path("table.json").exists()) == (False, True)


def test_a_models_files_are_watched_without_building_the_model(machine):
    Path("model").mkdir()
    Path("job.toml").write_text('[[tune]]\nsources = "model"')
    digests = []
    for name, text in (("config.json", "{}"), ("config.json", "{ }"), ("quantize_config.json", "{}"), ("notes.md", "")):
        Path("model", name).write_text(text)
        digests.append(repr(list(fingerprint._sources(job_file.read(Path("job.toml"))))))
    assert [digests.index(each) for each in digests] == [0, 1, 2, 2]
    assert "job.toml: in [[tune]] number 1, " in machine.run("nightly job.toml", 2)
    assert not Path("gemmtune.db").exists()


@pytest.mark.slow
def test_an_idle_run_does_not_import_torch(tmp_path, transformers):
    (tmp_path / "config.json").write_text(json.dumps(DENSE | {"hidden_size": 128, "intermediate_size": 128}))
    (tmp_path / "job.toml").write_text('trials = 1\ndevices = "cpu"\n[[tune]]\nsources = "config.json"\nm = 1')
    assert [python("-c", NIGHTLY, cwd=tmp_path).split()[-1] for _ in range(2)] == ["True", "False"]
