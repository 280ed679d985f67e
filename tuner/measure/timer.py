"""Times calls whose weights are cold.

A sample is a batch of calls that walks through distinct copies of the weights. The cache is flushed before it, and
no copy comes round again until four caches' worth of others have been read.
"""

import random
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from gemmtune.kernels.core.problem import Key, Problem, ceil_div

CACHES_BETWEEN_USES = 4
MAX_CALLS = 32
BUSY_BASELINE = 1.25  # A round whose baseline takes this many times its median shared the device.
MAX_TAKES, TIME_SLICE_US = 4, 4000  # of a CPU's sample. On a busy machine, a longer one is preempted every time.
CLOCK_STEP = 0.02  # in log time. Smaller ones are left to the confidence interval.

T = TypeVar("T")
Batch = Sequence[Callable[[], object]]


class Samples(NamedTuple):
    """How many each config gets."""

    screen: int
    race: int


class Timer(Protocol):
    @property
    def cache_bytes(self) -> int: ...

    def calls_for(self, problem: Problem[Key]) -> int:
        """How many calls make a sample long enough to time."""

    def samples_for(self, problem: Problem[Key]) -> Samples: ...

    def time(self, batches: Sequence[Batch], order: Sequence[int]) -> list[float]:
        """Microseconds a call, for one sample of each batch that `order` lists. Each call must have run before."""


def for_device(device: torch.device) -> Timer:
    return GraphTimer(device) if device.type == "cuda" else HostTimer()


def cache_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return HostTimer.cache_bytes
    # An MI300X reports its 4 MB of L2, and not the 256 MB behind it.
    return 256 << 20 if torch.version.hip else int(torch.cuda.get_device_properties(device).L2_cache_size)


def copies_needed(stopwatch: Timer, weight_bytes: int, calls: int) -> int:
    return min(calls, 1 + ceil_div(CACHES_BETWEEN_USES * stopwatch.cache_bytes, weight_bytes))


def turns(copies: Sequence[T], calls: int) -> list[tuple[T, int]]:
    """For each call its copy, and how often that has come round before."""
    return [(copies[index % len(copies)], index // len(copies)) for index in range(calls)]


def interleave(stopwatch: Timer, batches: Sequence[Batch], rounds: int) -> list[list[float]]:
    """Each batch's samples, from rounds in shuffled order, so that drift in clocks and power hits all alike."""
    order = [index for _ in range(rounds) for index in random.sample(range(len(batches)), len(batches))]
    samples: list[list[float]] = [[] for _ in batches]
    for index, sample in zip(order, stopwatch.time(batches, order), strict=True):
        samples[index].append(sample)
    return samples


def undisturbed(baseline: Sequence[float], samples: Sequence[Sequence[float]]) -> list[list[float]]:
    """The samples, less the rounds that shared the device, and those that a change of clock cut in two.

    At its power limit a GPU drops its clock by a tenth from one sample to the next, which favours all that ran before.
    """
    if not samples:
        return []
    kept = np.array(samples)[:, np.array(baseline) <= np.median(baseline) * BUSY_BASELINE]
    standings = np.log(kept) - np.median(np.log(kept), axis=0)
    upsets = np.ptp(standings - np.median(standings, axis=1, keepdims=True), axis=0)
    return [list(own) for own in kept[:, upsets <= max(CLOCK_STEP, 4 * np.median(upsets))].tolist()]


class GraphTimer:
    """Replays CUDA graphs, as a server does, so the host's speed plays no part."""

    SAMPLE_US = 250

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self.cache_bytes = cache_bytes(device)
        self._ballast = torch.ones(CACHES_BETWEEN_USES * self.cache_bytes // 4, device=device)
        self._pool = torch.cuda.graph_pool_handle()
        # All graphs share one pool, so memory stays flat. The pool lives only as long as some graph does.
        self._flush = self._capture([self._ballast.sum])

    def calls_for(self, problem: Problem[Key]) -> int:
        return min(MAX_CALLS, ceil_div(self.SAMPLE_US, round(problem.roofline_us)))

    def samples_for(self, problem: Problem[Key]) -> Samples:
        """At one clock they agree within a few parts in a thousand, so few are needed."""
        return Samples(1, 4) if problem.is_long else Samples(2, 6)

    def time(self, batches: Sequence[Batch], order: Sequence[int]) -> list[float]:
        graphs: dict[int, torch.cuda.CUDAGraph] = {}
        spans = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in order]
        with torch.cuda.device(self._device):
            for index, (start, end) in zip(order, spans, strict=True):
                if index not in graphs:  # Captured this late, so that the GPU meanwhile runs the samples before.
                    graphs[index] = self._capture(batches[index])
                    if len(batches[index]) > 1:
                        graphs[index].replay()  # The first replay uploads the graph, which shows beside short calls.
                self._flush.replay()  # It only reads, so no write-back is left for the sample to pay.
                start.record()
                graphs[index].replay()
                end.record()
            torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1e3 / len(batches[i]) for i, (start, end) in zip(order, spans, strict=True)]

    def _capture(self, batch: Batch) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):  # torch.cuda.graph() would also synchronise and empty the allocator.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                for call in batch:
                    call()
            finally:
                graph.capture_end()
        return graph


class HostTimer:
    cache_bytes = 8 << 20

    def __init__(self) -> None:
        self._ballast = torch.ones(CACHES_BETWEEN_USES * self.cache_bytes // 4)

    def calls_for(self, problem: Problem[Key]) -> int:
        return 1

    def samples_for(self, problem: Problem[Key]) -> Samples:
        return Samples(2, 8)

    def time(self, batches: Sequence[Batch], order: Sequence[int]) -> list[float]:
        return [min(self._takes(batches[index])) / len(batches[index]) for index in order]

    def _takes(self, batch: Batch) -> Iterator[float]:
        """A sample in which another process had the core is taken again, or its wait would pass for a slow config."""
        for _ in range(MAX_TAKES):
            self._ballast.sum()
            before, cpu_start, start = preemptions(), time.thread_time(), time.perf_counter()
            for call in batch:
                call()
            yield (time.perf_counter() - start) * 1e6
            if preemptions() == before or (time.thread_time() - cpu_start) * 1e6 > TIME_SLICE_US:
                return


def preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
