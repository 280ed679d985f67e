"""Checks a table through the real dispatcher."""

from collections.abc import Iterator

import torch

from gemmtune.kernels.core.errors import CompileError
from gemmtune.kernels.core.keys.ck import CkKey
from gemmtune.kernels.core.keys.tunable import TunableKey
from gemmtune.kernels.core.problem import Device, Key, Problem
from gemmtune.kernels.core.table import Entry, Row, Table
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import catalog, orders
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.kernels.ops.tunable.declaration import DECLARATIONS
from gemmtune.tuner.measure import workloads
from gemmtune.tuner.measure.row_bits import RowBits
from gemmtune.tuner.measure.worker import Verdict
from gemmtune.tuner.measure.workload import Call, Case, Workload


def served_entries(table: Table, device: Device) -> list[Entry]:
    """The entries that the dispatcher would use on this device."""
    ours = (entry for entry in table if _has_code(entry.key))
    return [entry for entry in ours if table.entries_for(entry.key, device)[:1] == [entry]]


def _has_code(key: Key) -> bool:
    return key.op != CkKey.op and (key.operation != TunableKey.operation or key.op in DECLARATIONS)


def verify(table: Table, device: torch.device) -> Iterator[Verdict]:
    target = devices.describe(device)
    entries = served_entries(table, target)
    with catalog.compile_pool() as pool:
        for entry in entries:
            for config in {row.config for row in entry.rows if not catalog.why_not(row.config, entry.key, target)}:
                pool.submit(catalog.instances(entry.key)[config.instance].compile, entry.key, target)
        for entry in entries:
            exact, random = (workloads.workload(entry.key, device, e) for e in (True, False))
            dispatcher, bits = Dispatcher(table, batch_invariant=entry.key.batch_invariant), RowBits()
            for row in entry.rows:
                if reason := orders.why_not(row.config, entry.key, target, orders.order_of(entry)):
                    yield Verdict(entry.key, row, f"unreachable: {reason}")
                else:
                    yield Verdict(entry.key, row, _fault(dispatcher, row, target, exact, random, bits))


def _fault(
    dispatcher: Dispatcher, row: Row, device: Device, exact: Workload, random: Workload, bits: RowBits
) -> str | None:
    key = random.key
    try:
        catalog.instances(key)[row.config.instance].compile(key, device)
    except CompileError as error:
        return f"unreachable: {error}"
    # The last row has no end, so take a ragged M beyond all that is tuned.
    for m in sorted({row.m_min, row.m_max or max(row.m_min, key.buckets[-1]) + 1}):
        if (served := dispatcher.resolve(Problem(key, m), device)) != row.config:
            return f"unreachable: M={m} is served by {served}"
        for workload in (exact, random):
            case = workload.case(m)
            case.served(dispatcher)(workload.weights)
            if case.error() > 1:
                return f"wrong result at M={m}"
        if not is_repeatable(case, case.served(dispatcher), random.weights):
            return f"equal calls give different bits at M={m}"
        if key.batch_invariant and not bits.hold_at(m, random, dispatcher):
            return f"at M={m} a row has other bits than it has elsewhere"
        if random.weights.is_cuda:
            if (case := _replayed(dispatcher, random, m)).error() > 1:
                return f"wrong result from a CUDA graph at M={m}"
            if key.batch_invariant and not bits.hold_in(case):
                return f"at M={m} a row has other bits from a CUDA graph"
    return None


def is_repeatable(case: Case, call: Call, weights: torch.Tensor) -> bool:
    """Whether three calls into one dirty output give equal bits, where they must."""
    if not case.is_deterministic:
        return True
    call(weights)
    first = case.outputs()
    for _ in range(2):
        call(weights)
        if not torch.equal(case.outputs(), first):
            return False
    return True


def _replayed(dispatcher: Dispatcher, workload: Workload, m: int) -> Case:
    case, graph, device = workload.case(m), torch.cuda.CUDAGraph(), workload.weights.device
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        case.served(dispatcher)(workload.weights)
    for _ in range(2):
        case.wipe()
        graph.replay()
    return case
