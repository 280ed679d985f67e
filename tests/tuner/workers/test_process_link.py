import os

import pytest

from gemmtune.tuner.workers import process_link
from tests.tuner.scripted import ScriptedWorker


def test_a_link_takes_the_spare_child(tmp_path):
    worker = ScriptedWorker(tmp_path)
    link = process_link.ProcessLink(worker, worker.environment)
    with process_link.spare_child("json"):
        spare = process_link._spares[0][0].pid
        link.call("environment", (), 60)
    link.stop()
    assert worker.logged("starts") == [str(spare)]


def test_a_spare_child_that_nobody_takes_is_ended():
    with process_link.spare_child():
        spare = process_link._spares[0][0].pid
    with pytest.raises(ProcessLookupError):
        os.kill(spare, 0)
