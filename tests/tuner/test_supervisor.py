"""Faults, injected into real processes."""

import functools
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from gemmtune.kernels import catalog, devices
from gemmtune.kernels.errors import TuningError
from gemmtune.kernels.int4.key import Int4Key
from gemmtune.kernels.problem import Config, Problem
from gemmtune.tuner.measure import supervisor as supervising
from gemmtune.tuner.measure.link import WorkerGone
from gemmtune.tuner.measure.local import LocalWorker
from gemmtune.tuner.measure.process_link import ProcessLink
from gemmtune.tuner.measure.supervisor import Supervisor
from tests.samples import ROOT
from tests.tuner.scripted import ScriptedWorker

PROBLEM = Problem(Int4Key(64, 128), 1)
BEFORE, CULPRIT, AFTER = CONFIGS = [Config(f"cpu-64x128x{k}") for k in (256, 512, 1024)]


@pytest.fixture
def supervise(tmp_path, monkeypatch):
    monkeypatch.setattr(supervising, "BUSY_PAUSES_S", (0, 0))
    made = []

    def supervise(faults):
        worker = ScriptedWorker(tmp_path, faults=faults)
        made.append(Supervisor(ProcessLink(worker, worker.environment), 1 if "hang" in faults.values() else 60))
        return made[-1], worker

    yield supervise
    for each in made:
        each.close()


@pytest.mark.parametrize(
    ("stage", "fault", "recorded"),
    [
        ("screen", "segfault", "the worker died: Segmentation fault"),
        ("screen", "sticky error", "RuntimeError: CUDA error: an illegal memory access was encountered"),
        ("screen", "hang", "the worker hung for 1 s"),
        ("screen", "NVRTC failed", "NVRTC failed"),
        ("race", "segfault", "the worker died: Segmentation fault"),
        ("audit", "wrong result", "wrong result"),
    ],
)
def test_only_the_config_at_fault_is_blamed(supervise, stage, fault, recorded):
    supervisor, worker = supervise({CULPRIT.instance: fault})
    results = getattr(supervisor, stage)(PROBLEM, CONFIGS)
    assert [(each.config, each.failure) for each in results] == [(BEFORE, None), (CULPRIT, recorded), (AFTER, None)]
    assert len(worker.logged("starts")) > 1


@pytest.mark.parametrize("fault", ["segfault once", "wrong result once", "out of memory once", "busy once"])
def test_a_fault_that_does_not_repeat_is_nobodys(supervise, fault):
    supervisor, worker = supervise({CULPRIT.instance: fault})
    assert [each.failure for each in supervisor.screen(PROBLEM, CONFIGS)] == [None] * 3
    assert len(worker.logged("starts")) == 2


@pytest.mark.parametrize(
    ("faults", "cause"),
    [({CULPRIT.instance: "out of memory"}, "full or busy"), ({"*": "segfault"}, "before it runs any candidate")],
)
def test_a_fault_of_the_device_blames_no_config(supervise, faults, cause):
    with pytest.raises(TuningError, match=cause):
        supervise(faults)[0].screen(PROBLEM, CONFIGS)


def test_a_worker_that_cannot_start_is_gone(supervise, tmp_path):
    (tmp_path / "no more starts").touch()
    with pytest.raises(WorkerGone, match="no such device"):
        supervise({})[0].screen(PROBLEM, CONFIGS)


PARENT = """
import pathlib, sys
from gemmtune.kernels.int4.key import Int4Key
from gemmtune.kernels.problem import Problem
from gemmtune.tuner.measure.process_link import ProcessLink
from tests.tuner.scripted import ScriptedWorker

worker = ScriptedWorker(pathlib.Path(sys.argv[1]), faults={"*": "hang"})
ProcessLink(worker, worker.environment).call("race", (Problem(Int4Key(64, 128), 1), []), 600)
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_a_hung_worker_dies_with_its_parent(tmp_path):
    log = ScriptedWorker(tmp_path)
    with subprocess.Popen([sys.executable, "-c", PARENT, tmp_path], cwd=ROOT) as parent:
        wait_until(lambda: log.logged("calls"))
        (pid,) = log.logged("starts")
        assert is_running(pid)
        parent.kill()
    wait_until(lambda: not is_running(pid))


class WildPointer:
    def data_ptr(self):
        return 1 << 46


def worker_with_a_wild_kernel(culprit):
    instance = catalog.instances("int4")[culprit.instance]
    bind = type(instance).bind

    def wild_bind(self, *rest):
        launch = bind(self, *rest)
        return (
            (lambda x, stride, w, bias, out: launch(x, stride, w, bias, WildPointer())) if self == instance else launch
        )

    type(instance).bind = wild_bind
    return LocalWorker(torch.device("cuda:0"))


@pytest.mark.gpu
def test_a_real_illegal_memory_access_is_survived():
    configs = [Config(f"ampere-{m}x64x128-w1-s4") for m in (8, 16, 32)]
    link = ProcessLink(
        functools.partial(worker_with_a_wild_kernel, configs[1]), devices.environment(torch.device("cuda:0"))
    )
    try:
        before, culprit, after = Supervisor(link).screen(PROBLEM, configs)
    finally:
        link.stop()
    assert "illegal memory access" in culprit.failure
    assert before.time_us > 0
    assert after.time_us > 0
