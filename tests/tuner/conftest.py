import pytest

from gemmtune.tuner.search.screening import Screening
from gemmtune.tuner.tuning import tuning_run
from gemmtune.tuner.workers import pool
from tests.db.conftest import location, postgresql, postgresql_server  # noqa: F401
from tests.tuner.machine import Machine


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """In a folder that holds only its job file."""
    monkeypatch.chdir(tmp_path)
    machine = Machine()
    monkeypatch.setattr(pool, "local_links", machine.links)
    monkeypatch.setattr(tuning_run, "trained_ranker", lambda *arguments: None)
    monkeypatch.setattr(Screening, "forecast", lambda *arguments: {})  # It would enter contenders that are hidden.
    return machine
