"""Checks the batch-invariant promise on a workload, whose cases all draw their rows from one small set."""

from typing import Protocol, cast

import torch

from gemmtune.kernels.core.problem import ceil_div
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.tuner.measure.reference import CHUNK_VALUES
from gemmtune.tuner.measure.workload import Case, Workload

MIN_ROWS = 64  # at each M, since another order of summation leaves most values as they were


class _Rows(Protocol):
    """The buffer of an operation that can be batch-invariant."""

    out: torch.Tensor  # [M, N]
    picks: torch.Tensor  # [M]. Rows with equal picks had equal inputs.


class RowBits:
    """The bits that each input row gave when it was first seen."""

    def __init__(self) -> None:
        self._bits: dict[int, dict[int, torch.Tensor]] = {}  # by output, and then by pick

    def hold_at(self, m: int, workload: Workload, dispatcher: Dispatcher) -> bool:
        for _ in range(ceil_div(MIN_ROWS, m)):
            case = workload.case(m)
            case.served(dispatcher)(workload.weights)
            if not self.hold_in(case):
                return False
        return True

    def hold_in(self, case: Case) -> bool:
        """Whether each row of a finished case has them, wherever it stands."""
        for index, buffer in enumerate(cast("list[_Rows]", case.buffers)):
            known, bits = self._bits.setdefault(index, {}), buffer.out.view(torch.uint8)
            step = max(1, CHUNK_VALUES // bits.shape[1])
            for first in range(0, len(bits), step):
                rows, picks = bits[first : first + step], buffer.picks[first : first + step].tolist()
                for place, pick in enumerate(picks):
                    if pick not in known:
                        known[pick] = rows[place].clone()
                if not torch.equal(rows, torch.stack([known[pick] for pick in picks])):
                    return False
        return True
