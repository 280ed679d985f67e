"""Times the dispatcher beside its peers, interleaved in one run. A peer that fails is named and left out."""

import contextlib
import itertools
import statistics
import time
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from gemmtune.kernels.core.errors import CompileError, TuningError
from gemmtune.kernels.core.problem import Key, Problem
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import catalog, dispatcher
from gemmtune.kernels.ops.tunable.declaration import summary
from gemmtune.tuner.measure import timer, workloads
from gemmtune.tuner.measure.comparison import OURS, Cell
from gemmtune.tuner.measure.peer import Peer, Variants
from gemmtune.tuner.measure.roofline import Roofline
from gemmtune.tuner.measure.timer import Batch

ROUNDS, SAMPLE_LENGTH = 9, 3  # A sample is this many times as long as the tuner's.
HOST_CALLS = 100


class OneFamily(dispatcher.Dispatcher):
    """Takes a table's row only if it names the family, and otherwise the fallback's best guess in that family."""

    def __init__(self, family: str, base: dispatcher.Dispatcher) -> None:
        super().__init__(*base.tables)
        self._family = family

    def choices(self, problem: Problem[Key], *rest: Any) -> Iterator[dispatcher.Choice]:
        instances = catalog.instances(problem.key)
        return (
            each for each in super().choices(problem, *rest) if instances[each.config.instance].family == self._family
        )


class Bench:
    def __init__(self, device: torch.device, without: Collection[str] = ()) -> None:
        """`without` names peers that are not to run."""
        self._device, self._without, self._clock = device, without, timer.for_device(device)
        self.roofline = Roofline.measure(device, self._clock)

    def cells(self, key: Key, ms: Sequence[int]) -> Iterator[Cell]:
        peers = {name: peer for name, peer in workloads.peers(key, self._device).items() if name not in self._without}
        calls, copies, unbuilt = self._calls(Problem(key, ms[0])), dict[str, list[Variants]](), dict[str, str]()
        for name, peer in peers.items():
            with self._noting_failure(name, unbuilt):
                copies[name] = [peer.copy() for _ in range(timer.copies_needed(self._clock, peer.weight_bytes, calls))]
        with catalog.compile_pool() as pool:  # A first call may compile for seconds. If it fails, so will the check.
            for m, (name, own) in itertools.product(ms, copies.items()):
                for for_m in own[0] if m in peers[name].ms else ():
                    pool.submit(_call_once, for_m, m, self._device)
        for m in ms:
            problem, arms, left_out = Problem(key, m), list[tuple[str, Batch]](), dict(unbuilt)
            for name in (name for name in copies if m in peers[name].ms):
                for variant in zip(*copies[name], strict=True):
                    with self._noting_failure(name, left_out):
                        arms.append((name, self._checked_batch(problem, peers[name], variant)))
            yield self._cell(problem, arms, left_out, with_host_times=m == ms[0] and self._device.type == "cuda")

    def _calls(self, problem: Problem[Key]) -> int:
        return self._clock.calls_for(problem) * SAMPLE_LENGTH

    def _checked_batch(self, problem: Problem[Key], peer: Peer, copies: Variants) -> Batch:
        batch = [for_m(problem.m, turn) for for_m, turn in timer.turns(copies, self._calls(problem))]
        result = batch[0]()
        if peer.check and (error := peer.check(problem.m, result)) > 1:
            raise CompileError(f"wrong result: {error:.3g} times the tolerance")
        if self._device.type == "cuda":  # Not every call can be captured in a graph.
            _call_without_waiting(batch[0])
            self._clock.time([batch[:1]], [0])
        return batch

    def _cell(
        self,
        problem: Problem[Key],
        arms: Sequence[tuple[str, Batch]],
        left_out: Mapping[str, str],
        with_host_times: bool,
    ) -> Cell:
        names, batches = [name for name, _ in arms], [batch for _, batch in arms]
        times = best_variants(names, timer.interleave(self._clock, batches, ROUNDS))
        host = best_variants(
            names, host_times([batch[0] for batch in batches], self._device) if with_host_times else []
        )
        config = dispatcher.current.resolve(problem, devices.describe(self._device))
        least = sum(self.roofline.time_us(Problem(key, problem.m)) for key in workloads.gemms(problem.key))
        return Cell(problem, config, times, host, least, left_out)

    @contextlib.contextmanager
    def _noting_failure(self, name: str, failures: dict[str, str]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            failures[name] = str(error) if isinstance(error, CompileError) else _with_place(error)
            if self._device.type == "cuda":
                _stop_if_faulted(name, self._device)


def _with_place(error: Exception) -> str:
    """Libraries often fail an assertion that says nothing."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{summary(error)} ({Path(frame.filename).name}:{frame.lineno})"


def _stop_if_faulted(name: str, device: torch.device) -> None:
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as fault:
        way_out = "" if name == OURS else f"; if it is to blame, run with --without {name}"
        raise TuningError(f"the GPU had faulted when {name} was tried ({summary(fault)}){way_out}") from fault


def _call_without_waiting(call: Callable[[], object]) -> None:
    """Raises if it waits for the GPU. Inside a capture, a wait would leave torch unable to capture the other peers."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _call_once(for_m: Callable[[int, int], Callable[[], object]], m: int, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)  # A new thread has no context yet.
    for_m(m, 0)()


def host_times(calls: Sequence[Callable[[], object]], device: torch.device, rounds: int = ROUNDS) -> list[list[float]]:
    """So few calls never fill the launch queue, so the host does not wait for the device."""
    samples: list[list[float]] = [[] for _ in calls]
    for _, (call, own) in itertools.product(range(rounds), zip(calls, samples, strict=True)):
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(HOST_CALLS):
            call()
        own.append((time.perf_counter() - start) * 1e6 / HOST_CALLS)
    return samples


def best_variants(names: Sequence[str], samples: Sequence[Sequence[float]]) -> dict[str, float]:
    best: dict[str, float] = {}
    for name, median in zip(names, map(statistics.median, samples), strict=False):
        best[name] = round(min(median, best.get(name, median)), 2)
    return best
