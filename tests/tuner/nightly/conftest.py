import dataclasses
import json

import pytest

from gemmtune.kernels.families.cpu.instances import CpuInstance
from gemmtune.tuner.cli import main
from gemmtune.tuner.nightly import job_file, nightly_run
from gemmtune.tuner.search.ranker import Ranker
from gemmtune.tuner.tuning import tuning_run
from tests.tuner.scripted import ENVIRONMENT, InlineLink, ScriptedWorker

JOB = """
trials = 4

[output]
csv = "table.csv"

[[tune]]
shapes = ["128x1024", "256x1024"]
m = [1, 16]
"""


class UntrainedRanker(Ranker):
    """Training takes most of a scripted run's time, and has tests of its own."""

    def __init__(self, *arguments):
        super().__init__([])

    def learn(self, run):
        pass


class Site:
    """A folder with a job file in it, where runs are run."""

    def __init__(self, folder):
        self.folder, self.db, self.table = folder, folder / "gemmtune.db", folder / "table.json"

    def write(self, text):
        (self.folder / "job.toml").write_text(text)

    def job(self):
        return job_file.read(self.folder / "job.toml")

    def worker(self, driver="1", **script):
        return ScriptedWorker(
            self.folder, CpuInstance.source_hash(), dataclasses.replace(ENVIRONMENT, driver=driver), **script
        )

    def nightly(self, links=None, retry_failed=False, accept_regressions=False, **script):
        links = links or [InlineLink(self.worker(**script))]
        summary = nightly_run.run_job(self.job(), links, retry_failed, accept_regressions)
        assert self.summary() == dataclasses.asdict(summary)
        return summary

    def dry_run(self, retry_failed=False, **script):
        return list(map(str, nightly_run.steps(self.job(), [InlineLink(self.worker(**script))], retry_failed)))

    def command(self, *options):
        """The exit status of `gemmtune nightly`."""
        with pytest.raises(SystemExit) as stop:
            main(["nightly", str(self.folder / "job.toml"), *options])
        return stop.value.code

    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning_run, "trained_ranker", UntrainedRanker)
    site = Site(tmp_path)
    site.write(JOB)
    return site


@pytest.fixture
def scripted_command(site, monkeypatch):
    def run(*options, **script):
        monkeypatch.setattr(nightly_run, "links_for", lambda job: [InlineLink(site.worker(**script))])
        return site.command(*options)

    return run
