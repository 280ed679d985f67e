"""Times the dispatcher beside its peers, interleaved in one run."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import catalog, dispatcher
from gemmtune.tuner.measure import timer, workloads
from gemmtune.tuner.measure.timer import Batch, Timer

OURS = "gemmtune"
ROUNDS, SAMPLE_LENGTH = 9, 3  # A sample is this many times as long as the tuner's.
HOST_CALLS = 100
BANDS: Mapping[str, range] = {
    "M <= 16": range(17),
    "M <= 128": range(129),
    "M > 128": range(129, 1 << 31),
    "all": range(1 << 31),
}


@dataclass(frozen=True)
class Cell:
    problem: Problem[Key]
    config: Config
    times_us: Mapping[str, float]  # by peer, ours included
    host_us: Mapping[str, float]  # of an eager call; only at a key's first M

    def speedup(self, peer: str) -> float:
        return self.times_us[peer] / self.times_us[OURS]


@dataclass(frozen=True)
class Summary:
    band: str
    peer: str
    geomean: float
    worst: float


def bench(keys: Sequence[Key], ms: Sequence[int], device: torch.device) -> Iterator[Cell]:
    clock = timer.for_device(device)
    for key in keys:
        yield from _bench_key(key, ms, device, clock)


def summarise(cells: Sequence[Cell]) -> list[Summary]:
    """Our speed as a multiple of each peer's."""
    peers = dict.fromkeys(peer for cell in cells for peer in cell.times_us if peer != OURS)
    summaries = []
    for (band, ms), peer in itertools.product(BANDS.items(), peers):
        speedups = [cell.speedup(peer) for cell in cells if cell.problem.m in ms and peer in cell.times_us]
        if speedups:
            summaries.append(Summary(band, peer, statistics.geometric_mean(speedups), min(speedups)))
    return summaries


def _bench_key(key: Key, ms: Sequence[int], device: torch.device, clock: Timer) -> Iterator[Cell]:
    peers = workloads.peers(key, device)
    most_calls = clock.calls_for(Problem(key, ms[0])) * SAMPLE_LENGTH
    copies = {
        name: [peer.copy() for _ in range(timer.copies_needed(clock, peer.weight_bytes, most_calls))]
        for name, peer in peers.items()
    }
    with catalog.compile_pool() as pool:  # A first call may compile for seconds.
        firsts = [(for_m, m) for m in ms for name, peer in peers.items() if m in peer.ms for for_m in copies[name][0]]
        list(pool.map(functools.partial(_call_once, device=device), *zip(*firsts, strict=True)))
    for m in ms:
        problem = Problem(key, m)
        arms: list[tuple[str, Batch]] = []
        for name in (name for name, peer in peers.items() if m in peer.ms):
            for variant in zip(*copies[name], strict=True):
                turns = timer.turns(variant, clock.calls_for(problem) * SAMPLE_LENGTH)
                calls = [for_m(m, turn) for for_m, turn in turns]
                calls[0]()
                arms.append((name, calls))
        samples = timer.interleave(clock, [batch for _, batch in arms], ROUNDS)
        host = host_times([batch[0] for _, batch in arms], device) if m == ms[0] and device.type == "cuda" else []
        names = [name for name, _ in arms]
        config = dispatcher.current.resolve(problem, devices.describe(device))
        yield Cell(problem, config, best_variants(names, samples), best_variants(names, host))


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
