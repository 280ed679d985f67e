"""Random problems, as the tuner runs them."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from gemmtune.kernels.core.problem import Config, Key, Problem, ceil_div
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.call import Form, Operation, Tensors, call
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.tuner.measure.floor import read_only
from gemmtune.tuner.measure.reference import GuardedOutput

REFERENCE_ROWS, FEW_REFERENCE_ROWS = 128, 16  # for one matrix of weights, and for each of many


class Call(Protocol):
    def __call__(self, weights: torch.Tensor, turn: int = 0, /) -> object:
        """Runs once on a copy of the weights.

        Where a call reads only some of them, each turn reads others, which keeps them cold. Only turn 0 is checked.
        """


class Buffer(Protocol):
    """Where a checked call leaves one of its outputs."""

    @property
    def out(self) -> torch.Tensor: ...

    def wipe(self) -> None: ...

    def error(self) -> float:
        """The worst element's, as a share of its tolerance."""


@dataclass(frozen=True)
class Case:
    """Fresh inputs for one M."""

    buffers: Sequence[Buffer]
    direct: Callable[[Config], Call]  # computes the outputs with one config
    served: Callable[[Dispatcher], Call]  # computes them on the path of the public function
    is_deterministic: bool = True  # whether equal calls must give equal bits

    def outputs(self) -> torch.Tensor:
        """A copy of them all."""
        return torch.cat([buffer.out.flatten() for buffer in self.buffers])

    def wipe(self) -> None:
        for buffer in self.buffers:
            buffer.wipe()

    def error(self) -> float:
        return max(buffer.error() for buffer in self.buffers)


class Workload(ABC):
    """Random weights for one key, and the results that they should give."""

    key: Key
    weights: torch.Tensor  # contiguous, and a multiple of 16 bytes

    @abstractmethod
    def case(self, m: int) -> Case: ...

    def compile_ahead(self, m: int, configs: Sequence[Config]) -> None:  # noqa: B027
        """Starts the compiles that depend on a call's arguments, and returns at once."""

    def case_of(
        self,
        m: int,
        buffers: Sequence[GuardedOutput],
        operation: Operation[Form],
        form: Form,
        inputs: Callable[[torch.Tensor, int], Tensors],
        outs: Tensors,
    ) -> Case:
        """`inputs` gives the operation's, from a copy of the weights and the turn."""

        def direct(config: Config) -> Call:
            instance = catalog.instances(self.key)[config.instance]
            launch = instance.bind(Problem(self.key, m), config.kbatch, (*inputs(self.weights, 0), *outs))
            return lambda weights, turn=0: launch(*inputs(weights, turn), *outs)

        def served(dispatcher: Dispatcher) -> Call:
            return lambda weights, turn=0: call(operation, inputs(weights, turn), form, None, outs, dispatcher)

        return Case(buffers, direct, served)

    def baseline(self, m: int) -> Call:
        """Work of the problem's kind that none of our kernels does. Ratios to it compare across runs."""
        if self.key.is_memory_bound(m):
            return lambda weights, turn=0: read_only(part(weights, self.key.read_bytes(m), turn))
        dense = self._dense
        x = dense.new_empty(self.key.rows(m), self.key.k).normal_()
        out = x.new_empty(len(x), self.key.n)
        return lambda weights, turn=0: torch.mm(x, dense.T, out=out)

    @functools.cached_property
    def _dense(self) -> torch.Tensor:
        # Without 16-bit arithmetic, the baseline would take a CPU longer than the race.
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
