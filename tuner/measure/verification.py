"""Checks a table through the real dispatcher."""

import contextlib
import os
from collections.abc import Iterator

import torch

from gemmtune.kernels.core.buckets import M_BUCKETS
from gemmtune.kernels.core.errors import CompileError
from gemmtune.kernels.core.keys import registry
from gemmtune.kernels.core.keys.ck import CkKey
from gemmtune.kernels.core.problem import Device, Key, Problem
from gemmtune.kernels.core.table import Entry, Row, Table
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import catalog, dispatcher
from gemmtune.kernels.ops.workload import Call, Case, Workload
from gemmtune.tuner.measure.worker import Verdict


def served_entries(table: Table, device: Device) -> list[Entry]:
    """The entries that the dispatcher would use on this device."""
    ours = (entry for entry in table if entry.key.op != CkKey.op)
    return [entry for entry in ours if table.entries_for(entry.key, device)[:1] == [entry]]


def verify(table: Table, device: torch.device) -> Iterator[Verdict]:
    target = devices.describe(device)
    entries = served_entries(table, target)
    with _serving(table), catalog.compile_pool() as pool:
        for entry in entries:
            for config in {row.config for row in entry.rows if not catalog.why_not(row.config, entry.key, target)}:
                pool.submit(catalog.instances(entry.key)[config.instance].compile, entry.key, target)
        for entry in entries:
            exact, random = (registry.operation(entry.key.op).workload(entry.key, device, e) for e in (True, False))
            for row in entry.rows:
                yield Verdict(entry.key, row, _fault(entry.key, row, target, exact, random))


def _fault(key: Key, row: Row, device: Device, exact: Workload, random: Workload) -> str | None:
    if reason := catalog.why_not(row.config, key, device):
        return f"unreachable: {reason}"
    try:
        catalog.instances(key)[row.config.instance].compile(key, device)
    except CompileError as error:
        return f"unreachable: {error}"
    # The last row has no end, so take a ragged M beyond all that is tuned.
    for m in sorted({row.m_min, row.m_max or max(row.m_min, M_BUCKETS[-1]) + 1}):
        if (served := dispatcher.current.resolve(Problem(key, m), device)) != row.config:
            return f"unreachable: M={m} is served by {served}"
        for workload in (exact, random):
            case = workload.case(m)
            case.served()(workload.weights)
            if case.error() > 1:
                return f"wrong result at M={m}"
        if not is_repeatable(case, case.served(), random.weights):
            return f"equal calls give different bits at M={m}"
        if random.weights.is_cuda and not _replays(random, m):
            return f"wrong result from a CUDA graph at M={m}"
    return None


def is_repeatable(case: Case, call: Call, weights: torch.Tensor) -> bool:
    """Whether three calls into one dirty output give equal bits."""
    call(weights)
    first = case.outputs()
    for _ in range(2):
        call(weights)
        if not torch.equal(case.outputs(), first):
            return False
    return True


def _replays(workload: Workload, m: int) -> bool:
    case, graph, device = workload.case(m), torch.cuda.CUDAGraph(), workload.weights.device
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        case.served()(workload.weights)
    for _ in range(2):
        case.wipe()
        graph.replay()
    return case.error() <= 1


@contextlib.contextmanager
def _serving(table: Table) -> Iterator[None]:
    before, dispatcher.current = dispatcher.current, dispatcher.Dispatcher(table)
    recording = os.environ.pop("GEMMTUNE_RECORD", None)  # These calls are not traffic.
    try:
        yield
    finally:
        dispatcher.current = before
        if recording is not None:
            os.environ["GEMMTUNE_RECORD"] = recording
