import contextlib

import pytest

from gemmtune.tuner.search.screening import Screening
from gemmtune.tuner.tuning import tuning_run
from gemmtune.tuner.workers import pool, process_link
from tests.db.conftest import location, postgresql, postgresql_server  # noqa: F401
from tests.tuner.machine import Machine
from tests.tuner.scripted import InlineLink


@pytest.fixture
def in_process(monkeypatch):
    """The CPU's worker runs in this process, which spares a child the import of torch."""

    def links(names, local_links=pool.local_links):
        found = local_links(names)
        return [
            each if each.environment.device.arch != "cpu" else InlineLink(each._make_worker, each.environment)
            for each in found
        ]

    monkeypatch.setattr(pool, "local_links", links)
    monkeypatch.setattr(process_link, "spare_child", lambda *modules: contextlib.nullcontext())


@pytest.fixture
def machine(tmp_path, monkeypatch, in_process):
    """In a folder that holds only its job file."""
    monkeypatch.chdir(tmp_path)
    machine = Machine()
    monkeypatch.setattr(pool, "local_links", machine.links)
    monkeypatch.setattr(tuning_run, "trained_ranker", lambda *arguments: None)
    monkeypatch.setattr(Screening, "forecast", lambda *arguments: {})  # It would enter contenders that are hidden.
    return machine
