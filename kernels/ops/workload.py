"""Random problems, as the tuner runs them."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from gemmtune.kernels.core.problem import Key, ceil_div
from gemmtune.kernels.cuda.floor import read_only
from gemmtune.kernels.families.instance import Launch
from gemmtune.kernels.ops.reference import Sheet

STOCK_ROWS, FEW_STOCK_ROWS = 128, 16  # for one matrix of weights, and for each of many


class Call(Protocol):
    def __call__(self, weights: torch.Tensor, turn: int = 0, /) -> object:
        """Runs once on a copy of the weights.

        Where a call reads only some of them, each turn reads others, which keeps them cold. Only turn 0 is checked.
        """


@dataclass(frozen=True)
class Case:
    """Fresh inputs for one M."""

    sheets: Sequence[Sheet]
    operands: Callable[[torch.Tensor, int], tuple[object, ...]]  # of a launch, from the weights and the turn
    serve: Callable[[torch.Tensor], object]

    def direct(self, launch: Launch) -> Call:
        """Computes the outputs with one config."""
        return lambda weights, turn=0: launch(*self.operands(weights, turn))

    def served(self) -> Call:
        """Computes them through the public function and its dispatcher."""
        return lambda weights, turn=0: self.serve(weights)

    def outputs(self) -> torch.Tensor:
        """A copy of them all."""
        return torch.cat([sheet.out.flatten() for sheet in self.sheets])

    def wipe(self) -> None:
        for sheet in self.sheets:
            sheet.wipe()

    def error(self) -> float:
        return max(sheet.error() for sheet in self.sheets)


class Workload(ABC):
    """Random weights for one key, and the results that they should give."""

    key: Key
    weights: torch.Tensor  # contiguous, and a multiple of 16 bytes

    @abstractmethod
    def case(self, m: int) -> Case: ...

    def baseline(self, m: int) -> Call:
        """Work of the problem's kind that none of our kernels does. Ratios to it compare across nights."""
        if self.key.is_memory_bound(m):
            return lambda weights, turn=0: read_only(part(weights, self.key.read_bytes(m), turn))
        dense = self._dense
        x = dense.new_empty(self.key.rows(m), self.key.k).normal_()
        out = x.new_empty(len(x), self.key.n)
        return lambda weights, turn=0: torch.mm(x, dense.T, out=out)

    @functools.cached_property
    def _dense(self) -> torch.Tensor:
        # A CPU without 16-bit arithmetic would take longer over the baseline than over the race.
        dtype = torch.float16 if self.weights.is_cuda else torch.float32
        return self.weights.new_empty(self.key.n, self.key.k, dtype=dtype).normal_(std=0.02)


def part(weights: torch.Tensor, size: int, turn: int) -> torch.Tensor:
    """About `size` of their bytes, and others at each turn."""
    chunks = weights.view(-1).view(torch.uint8).view(-1, 16)
    count = min(ceil_div(size, 16), len(chunks))
    start = turn % (len(chunks) // count) * count
    return chunks[start : start + count]


def plain_weights(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, exact: bool, k: int
) -> torch.Tensor:
    """Exact ones are so sparse that every partial sum fits in 16 bits, to which cuBLAS may round them."""
    weights = torch.empty(shape, dtype=dtype, device=device)
    if not exact:
        return weights.normal_(std=0.02)
    return weights.random_(-1, 2).mul_(torch.empty_like(weights).bernoulli_(min(1, 64 / k)))
