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
from gemmtune.kernels.dispatch.cost import Array, CostModel, Launches
from gemmtune.kernels.families.nvrtc import NvrtcInstance

# An odd N needs kernels of its own, and is rare.
KERNELS_BY_PARITY = (8, 2)
# Each size that is modelled, and the largest that it stands for.
NS = {512: 768, 1024: 1536, 2048: 3072, 4096: 6144, 8192: 12288, 16384: 24576, 32768: MAX_SIDE}
KS = {1024: 2048, 4096: 8192, 16384: MAX_SIDE}
MS = {16: 16, 32: 32, 64: 64, 128: 128, 256: 256, 512: 768, 2048: None}


class Region(NamedTuple):
    max_n: int
    max_k: int
    rows: Sequence[Row]


class _Estimate(NamedTuple):
    """Of one instance, for each modelled problem."""

    log_times: Array
    kbatches: Array


def regions(key: DenseKey, device: Device) -> list[list[Region]]:
    """For even N and for odd N, in ascending order. The key's N and K play no part."""
    problems = [Problem(replace(key, n=n, k=k), m) for n, k, m in itertools.product(NS, KS, MS)]
    instances = (each for each in catalog.competitors(key, device) if isinstance(each, NvrtcInstance))
    estimates = {each: _estimate(each, problems, device) for each in instances if each.block_m in MS}
    return [
        list(_regions(_best_few(estimates, count, replace(key, n=2 + parity), device)))
        for parity, count in enumerate(KERNELS_BY_PARITY)
    ]


def _estimate(instance: NvrtcInstance[Any], problems: Sequence[Problem[DenseKey]], device: Device) -> _Estimate:
    footprints = ((each, instance.footprints(each, instance.kbatches, device)) for each in problems)
    launches = Launches.stack([Launches.row(problem, device, each) for problem, own in footprints for each in own])
    times = CostModel.shipped().time_us(launches).reshape(len(problems), -1)
    return _Estimate(np.log(times.min(1)), np.take(instance.kbatches, times.argmin(1)))


def _best_few(
    estimates: dict[NvrtcInstance[Any], _Estimate], count: int, key: DenseKey, device: Device
) -> dict[str, _Estimate]:
    """Greedily, each time the one that most lowers the geometric mean."""
    chosen, left, best = dict[str, _Estimate](), dict(estimates), np.array(np.inf)
    while left and len(chosen) < count:
        instance = min(left, key=lambda each: np.minimum(best, left[each].log_times).sum())
        estimate = left.pop(instance)
        with contextlib.suppress(CompileError):
            instance.compile(key, device)
            chosen[instance.name], best = estimate, np.minimum(best, estimate.log_times)
    return chosen


def _regions(chosen: dict[str, _Estimate]) -> Iterator[Region]:
    positions, spans = itertools.count(), list(itertools.pairwise([0, *MS.values()]))
    for max_n, max_k in itertools.product(NS.values(), KS.values()):
        rows = []
        for (below, m_max), at in zip(spans, positions, strict=False):
            name = min(chosen, key=lambda name: chosen[name].log_times[at])
            rows.append(Row((below or 0) + 1, m_max, Config(name, int(chosen[name].kbatches[at])), source=""))
        yield Region(max_n, max_k, rejoined(rows))
