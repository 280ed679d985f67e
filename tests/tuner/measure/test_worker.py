import itertools
import types

import pytest
import torch

from gemmtune.kernels.core.errors import CompileError
from gemmtune.kernels.core.problem import Config, Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.families.cpu.instances import CpuInstance
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.tuner.measure import timer
from gemmtune.tuner.measure.local import LocalWorker

PROBLEM = Problem(Int4Key(130, 1024, "bf16", 64, True), 19)
GOOD, SUSPECT = Config("cpu-64x128x256"), Config("cpu-64x256x256")


@pytest.fixture
def worker():
    with LocalWorker(torch.device("cpu")) as worker:
        yield worker


@pytest.fixture
def sabotage(monkeypatch):
    """Makes SUSPECT call `fault(run, x, out)` in place of its kernel, which `run(x)` still runs."""
    real = CpuInstance._run

    def install(fault):
        def patched(self, kbatch, x, weights, out, bias):
            def run(x):
                real(self, kbatch, x, weights, out, bias)

            return fault(run, x, out) if self.name == SUSPECT.instance else run(x)

        monkeypatch.setattr(CpuInstance, "_run", patched)

    return install


FAULTS = {
    "does nothing": lambda run, x, out: None,
    "spoils one element": lambda run, x, out: (run(x), out[-1, -1].add_(0.25)),
    "skips 16 values of K": lambda run, x, out: run(x * (torch.arange(x.shape[1]) >= 16)),
    "swaps rows": lambda run, x, out: run(x.flip(0)),
    "writes past the end": lambda run, x, out: (run(x), out.as_strided((out.numel() + 1,), (1,))[-1].zero_()),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_never_timed(worker, sabotage, fault):
    sabotage(FAULTS[fault])
    for measure in (worker.screen, worker.race):
        suspect, good = measure(PROBLEM, [SUSPECT, GOOD])
        assert (suspect.failure[:12], suspect.samples_us) == ("wrong result", ())
        assert good.failure is None
        assert good.time_us > 0


def test_the_audit_sees_what_the_tolerance_hides(worker, sabotage):
    sabotage(lambda run, x, out: (run(x), out[0, 0].view(torch.int16).add_(1)))
    assert worker.screen(PROBLEM, [SUSPECT])[0].failure is None
    assert "wrong result" in worker.audit(PROBLEM, [SUSPECT])[0].failure
    assert worker.audit(PROBLEM, [GOOD])[0].failure is None


def test_the_audit_sees_results_that_vary(worker, sabotage):
    calls = itertools.count()
    sabotage(lambda run, x, out: (run(x), out[0, 0].view(torch.int16).add_(next(calls) == 3)))
    assert worker.audit(PROBLEM, [SUSPECT])[0].failure == "equal calls give different bits"


def test_a_compile_failure_is_recorded(worker, monkeypatch):
    def refuse(*arguments):
        raise CompileError("it spills")

    monkeypatch.setattr(CpuInstance, "compile", refuse)
    assert worker.screen(PROBLEM, [GOOD])[0].failure == "it spills"


def test_a_round_with_a_slow_baseline_is_dropped(worker, monkeypatch):
    baselines, own = [10, 10, 30, 10, 10, 10, 10, 10], [1, 2, 3, 4, 5, 6, 7, 8]
    monkeypatch.setattr(timer, "interleave", lambda *arguments: [baselines, own])
    (result,) = worker.race(PROBLEM, [GOOD])
    assert (result.samples_us, result.anchor_us) == ((1, 2, 4, 5, 6, 7, 8), 10)


def test_a_round_in_which_the_clock_changes_is_dropped():
    fast, slow = [729, 730, 826, 826], [742, 741, 742, 838]
    assert timer.undisturbed([800] * 4, [fast, slow]) == [[729, 730, 826], [742, 741, 838]]


@pytest.mark.parametrize(
    ("waits", "cpu_seconds", "seconds", "takes"),
    [([0], 0, 1, 1), ([5, 3, 0], 0, 1, 3), ([5, 3, 2, 4, 0], 0, 3, 4), ([5, 0], 1, 6, 1)],
)
def test_a_short_cpu_sample_is_taken_again_if_it_was_preempted(waits, cpu_seconds, seconds, takes, monkeypatch):
    waited = []
    clocks = {"perf_counter": lambda: len(waited) + sum(waited), "thread_time": lambda: len(waited) * cpu_seconds}
    monkeypatch.setattr(timer, "time", types.SimpleNamespace(**clocks))
    monkeypatch.setattr(timer, "preemptions", lambda: sum(waited))
    samples = timer.HostTimer().time([[lambda: waited.append(waits[len(waited)])]], [0])
    assert (samples, len(waited)) == ([seconds * 1e6], takes)


def test_rounds_are_interleaved_and_shuffled(monkeypatch):
    monkeypatch.setattr(timer, "preemptions", lambda: 0)
    ran = []
    batches = [[lambda name=name: ran.append(name)] for name in range(5)]
    timer.interleave(timer.HostTimer(), batches, 8)
    rounds = [tuple(ran[start : start + 5]) for start in range(0, len(ran), 5)]
    assert [sorted(each) for each in rounds] == [[0, 1, 2, 3, 4]] * 8
    assert len(set(rounds)) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("key", [Int4Key(64, 128), Int4Key(8192, 8192)])
def test_no_copy_of_the_weights_is_read_twice_while_it_could_be_cached(key, monkeypatch):
    device, timed = torch.device("cuda:0"), []
    monkeypatch.setattr(timer.GraphTimer, "time", lambda self, batches, order: timed.extend(batches) or [1, 1])
    with LocalWorker(device) as worker:
        worker.screen(Problem(key, 1), list(catalog.candidates(Problem(key, 1), worker.environment.device))[:1])
    addresses = [call.args[0].data_ptr() for call in timed[0]]
    distinct, cache = len(set(addresses)), torch.cuda.get_device_properties(device).L2_cache_size
    assert distinct == len(addresses) or (distinct - 1) * key.weight_bytes() >= 4 * cache


@pytest.mark.gpu
def test_memory_stays_flat_over_many_configs():
    problem = Problem(Int4Key(1024, 8192), 16)
    with LocalWorker(torch.device("cuda:0")) as worker:
        configs = list(catalog.candidates(problem, worker.environment.device, "ampere"))
        assert not any(each.failure for each in worker.screen(problem, configs))
        before = torch.cuda.memory_reserved()
        for _ in range(10):
            worker.screen(problem, configs)
        assert torch.cuda.memory_reserved() <= before
