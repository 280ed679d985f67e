"""Faults, injected into real processes."""

import functools
import gc
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
import torch

from gemmtune.db import measurements
from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.problem import Config, Problem
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.tuner import tune
from gemmtune.tuner.measure import timer
from gemmtune.tuner.measure.local import LocalWorker
from gemmtune.tuner.workers import pool
from gemmtune.tuner.workers import supervisor as supervising
from gemmtune.tuner.workers.link import WorkerGone
from gemmtune.tuner.workers.process_link import ProcessLink
from gemmtune.tuner.workers.supervisor import Supervisor
from tests.samples import ROOT
from tests.tuner.scripted import REJECTED, ScriptedWorker

PROBLEM = Problem(Int4Key(64, 128), 1)
BEFORE, CULPRIT, AFTER = CONFIGS = [Config(f"cpu-64x128x{k}") for k in (256, 512, 1024)]


@pytest.fixture
def supervise(tmp_path, monkeypatch):
    monkeypatch.setattr(supervising, "BUSY_PAUSES_S", (0, 0))
    made, poll, log = [], Connection.poll, ScriptedWorker(tmp_path)

    def poll_patiently(connection, deadline_s):
        """A deadline runs only once the worker hangs, so a loaded machine cannot pass for a hang."""
        wait_until(lambda: poll(connection, 0.02) or set(log.logged("starts")[-1:]) & set(log.logged("hung")))
        return poll(connection, deadline_s)

    monkeypatch.setattr(Connection, "poll", poll_patiently)

    def supervise(faults):
        worker = ScriptedWorker(tmp_path, faults=faults)
        made.append(Supervisor(ProcessLink(worker, worker.environment), 1))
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


@pytest.mark.parametrize("stage", ["screen", "race", "audit"])
def test_a_config_that_does_not_compile_needs_no_restart(supervise, stage):
    supervisor, worker = supervise({CULPRIT.instance: REJECTED})
    results = getattr(supervisor, stage)(PROBLEM, [BEFORE, *(Config(CULPRIT.instance, kbatch) for kbatch in (1, 2, 4))])
    assert [each.failure for each in results] == [None, *[REJECTED] * 3]
    assert len(worker.logged("starts")) == len(worker.logged("calls")) == 1


def test_a_space_full_of_wrong_configs_costs_only_a_few_restarts(supervise):
    supervisor, worker = supervise({CULPRIT.instance: "wrong result"})
    for m in range(1, 11):
        results = supervisor.screen(Problem(PROBLEM.key, m), CONFIGS)
        assert [each.failure for each in results] == [None, "wrong result", None]
    assert len(worker.logged("starts")) == 4

    worker.spoil()  # The config that was right is then wrong too, so nothing is believed.
    assert [each.failure for each in supervisor.screen(PROBLEM, [BEFORE, AFTER])] == [None, None]


def test_a_first_batch_of_wrong_configs_costs_no_more_restarts(supervise):
    supervisor, worker = supervise({CULPRIT.instance: "wrong result"})
    results = supervisor.screen(PROBLEM, [*(Config(CULPRIT.instance, kbatch) for kbatch in range(1, 9)), AFTER])
    assert [each.failure for each in results] == ["wrong result"] * 8 + [None]
    assert len(worker.logged("starts")) == 4


def test_a_restart_is_told_with_its_cause_at_once(supervise, caplog):
    supervise({CULPRIT.instance: "segfault once"})[0].screen(PROBLEM, CONFIGS)
    assert caplog.messages == ["The worker restarts, after this fault in screen: the worker died: Segmentation fault"]


@pytest.mark.parametrize("fault", ["segfault once", "wrong result once", "out of memory once", "busy once"])
def test_a_fault_that_does_not_repeat_is_nobodys(supervise, fault):
    supervisor, worker = supervise({CULPRIT.instance: fault})
    assert [each.failure for each in supervisor.screen(PROBLEM, CONFIGS)] == [None] * 3
    assert len(worker.logged("starts")) == 2


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        ({CULPRIT.instance: "out of memory"}, "full or busy"),
        ({CULPRIT.instance: "killed for memory"}, "full or busy: the worker was killed"),
        ({"*": "segfault"}, "before it runs any candidate"),
    ],
)
def test_a_fault_of_the_device_blames_no_config(supervise, faults, cause):
    with pytest.raises(TuningError, match=cause):
        supervise(faults)[0].screen(PROBLEM, CONFIGS)


def test_a_worker_that_cannot_start_is_gone(supervise, tmp_path):
    (tmp_path / "no more starts").touch()
    with pytest.raises(WorkerGone, match="no such device"):
        supervise({})[0].screen(PROBLEM, CONFIGS)


def test_tune_survives_a_crash_and_skips_the_config_until_asked(tmp_path, monkeypatch):
    culprit, db = "cpu-64x128x256", tmp_path / "gemmtune.db"
    worker = ScriptedWorker(tmp_path, catalog.source_hash(PROBLEM.key, BEFORE), faults={culprit: "segfault"})
    monkeypatch.setattr(pool, "local_links", lambda names: [ProcessLink(worker, worker.environment)])

    def failures_so_far(**options):
        (entry,) = tune("64x128", m=[1], exhaustive=True, db=db, **options)
        assert culprit not in {row.config.instance for row in entry.rows}
        return measurements(db).dropna(subset="failure").instance.tolist()

    assert failures_so_far() == [culprit]
    assert failures_so_far() == [culprit]
    assert failures_so_far(retry_failed=True) == [culprit] * 2


def test_a_worker_holds_no_more_tensors_after_thousands_of_configs(monkeypatch):
    monkeypatch.setattr(timer.HostTimer, "cache_bytes", 1 << 10)
    configs = [Config(f"cpu-{m}x{n}x256", kbatch) for m in (64, 512) for n in (128, 256, 512) for kbatch in (1, 2, 4)]

    def tensors_after(worker, sizes):
        for n in sizes:
            for m in (1, 2, 3, 4):
                assert not any(each.failure for each in worker.screen(Problem(Int4Key(n, 128), m), configs))
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    with LocalWorker(torch.device("cpu")) as worker:
        first = tensors_after(worker, [64])
        assert tensors_after(worker, range(36, 65)) <= first


PARENT = """
import pathlib, sys
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.kernels.core.problem import Problem
from gemmtune.tuner.workers.process_link import ProcessLink
from tests.tuner.scripted import ScriptedWorker

worker = ScriptedWorker(pathlib.Path(sys.argv[1]), faults={"*": "hang with the interpreter lock"})
ProcessLink(worker, worker.environment).call("race", (Problem(Int4Key(64, 128), 1), []), 600)
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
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
        wait_until(lambda: log.logged("hung"))
        (pid,) = log.logged("starts")
        assert is_running(pid)
        parent.kill()
    wait_until(lambda: not is_running(pid))


class WildPointer:
    def data_ptr(self):
        return 1 << 46


def worker_with_a_wild_kernel(culprit):
    instance = catalog.instances(PROBLEM.key)[culprit.instance]
    bind = type(instance).bind

    def wild_bind(self, *rest):
        launch = bind(self, *rest)
        return (lambda x, w, bias, out: launch(x, w, bias, WildPointer())) if self == instance else launch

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
