"""Rows for the shapes that a table lacks: the few kernels that the cost model expects to serve all shapes best."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gemmtune.kernels.core.errors import CompileError
from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.core.problem import MAX_SIDE, Config, Device, Problem
from gemmtune.kernels.core.table import Row, rejoined
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.correction import expected_us
from gemmtune.kernels.dispatch.cost import Array, Launches
from gemmtune.kernels.families.nvrtc import NvrtcInstance

KERNELS_BY_PARITY = (16, 3)  # An odd N needs kernels of its own, and is rare.
# Each size stands for those down to the one before, and the last for all above it too.
NS = tuple(size << shift for shift in range(7) for size in (512, 768))[:-1]
KS = (1024, 2048, 4096, 8192, 16384)
MS = (16, 32, 48, 64, 80, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096)
SAMPLE_STEP = 7  # Kernels are chosen on one problem in this many.


class Region(NamedTuple):
    max_n: int
    max_k: int
    rows: Sequence[Row]


def regions(key: DenseKey, device: Device) -> list[list[Region]]:
    """For even N and for odd N, in ascending order. The key's N and K play no part."""
    problems = [Problem(replace(key, n=n, k=k), m) for n, k, m in itertools.product(NS, KS, MS)]
    instances = (each for each in catalog.competitors(key, device) if isinstance(each, NvrtcInstance))
    sample = {each: _times(each, problems[::SAMPLE_STEP], device).min(1) for each in instances if each.block_m in MS}
    return [
        list(_regions(_best_few(sample, count, replace(key, n=2 + parity), device), problems, device))
        for parity, count in enumerate(KERNELS_BY_PARITY)
    ]


def _times(instance: NvrtcInstance[Any], problems: Sequence[Problem[DenseKey]], device: Device) -> Array:
    """For each problem and KBatch."""
    footprints = ((each, instance.footprints(each, instance.kbatches, device)) for each in problems)
    launches = Launches.stack([Launches.row(problem, device, each) for problem, own in footprints for each in own])
    return expected_us(problems[0].key, device, launches).reshape(len(problems), -1)


def _best_few(
    times: dict[NvrtcInstance[Any], Array], count: int, key: DenseKey, device: Device
) -> list[NvrtcInstance[Any]]:
    """Greedily, each time the one that most lowers the geometric mean."""
    chosen, left, best = list[NvrtcInstance[Any]](), list(times), np.array(np.inf)
    while left and len(chosen) < count:
        left.remove(instance := min(left, key=lambda each: np.log(np.minimum(best, times[each])).sum()))
        with contextlib.suppress(CompileError):
            instance.compile(key, device)
            chosen.append(instance)
            best = np.minimum(best, times[instance])
    return chosen


def _regions(
    instances: Sequence[NvrtcInstance[Any]], problems: Sequence[Problem[DenseKey]], device: Device
) -> Iterator[Region]:
    configs = [Config(each.name, kbatch) for each in instances for kbatch in each.kbatches]
    winners = np.hstack([_times(each, problems, device) for each in instances]).argmin(1).reshape(-1, len(MS))
    spans = list(zip((1, *(m + 1 for m in MS[:-1])), (*MS[:-1], None), strict=True))
    for sizes, own in zip(itertools.product((*NS[:-1], MAX_SIDE), (*KS[:-1], MAX_SIDE)), winners, strict=True):
        yield Region(*sizes, rejoined(Row(*span, configs[at], "") for span, at in zip(spans, own, strict=True)))
