"""The cpu family's instances."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol

import torch

from gemmtune.kernels.core.problem import Device, Problem, ceil_div
from gemmtune.kernels.families.instance import Family, Footprint, K, Launch, Operands, TiledInstance, python_source_hash

# A block of the weights [N, K] in float32. Its slices start on whole tiles, and it may come with their padding.
Reader = Callable[[slice, slice], torch.Tensor]


class Multiply(Protocol):
    def __call__(self, x: torch.Tensor, weights: Reader, out: torch.Tensor, *addends: torch.Tensor | None) -> None:
        """out = x @ weights.T + addends, for matrices x and out."""


@dataclass(frozen=True, eq=False)
class CpuInstance(TiledInstance[K]):
    family: ClassVar[str] = "cpu"
    adapt: Callable[[K, Multiply], Launch] = field(repr=False)

    @property
    def kbatches(self) -> Sequence[int]:
        return (1, 2, 4)

    @classmethod
    def source_hash(cls) -> str:
        return python_source_hash(Path(__file__))

    def footprints(self, problem: Problem[K], kbatches: Sequence[int], device: Device) -> list[Footprint]:
        return [self.split_k_footprint(problem, kbatch, device, stages=1, warps=1) for kbatch in kbatches]

    def bind(self, problem: Problem[K], kbatch: int, operands: Operands) -> Launch:
        return self.adapt(problem.key, functools.partial(self._run, kbatch))

    @torch.inference_mode()
    def _run(
        self, kbatch: int, x: torch.Tensor, weights: Reader, out: torch.Tensor, *addends: torch.Tensor | None
    ) -> None:
        steps = ceil_div(x.shape[1], self.block_k)
        count = min(kbatch, steps)
        parts = list(itertools.pairwise(steps * part // count * self.block_k for part in range(count + 1)))
        for m in range(0, len(x), self.block_m):
            rows = x[m : m + self.block_m].float()
            for n in range(0, out.shape[1], self.block_n):
                tile = slice(m, m + self.block_m), slice(n, min(n + self.block_n, out.shape[1]))
                sums = [self._multiply(rows, weights, tile[1], *part) for part in parts]
                added = [each.expand_as(out)[tile] for each in addends if each is not None]
                out[tile] = functools.reduce(torch.add, sums + added)

    def _multiply(self, rows: torch.Tensor, weights: Reader, columns: slice, first: int, last: int) -> torch.Tensor:
        total = rows.new_zeros(len(rows), columns.stop - columns.start)
        for k in range(first, last, self.block_k):
            depth = rows[:, k : k + self.block_k]
            block = weights(columns, slice(k, k + self.block_k))[: total.shape[1], : depth.shape[1]]
            total.addmm_(depth, block.T)  # In place, so that autocast leaves it in fp32.
        return total


def family(adapt: Callable[[K, Multiply], Launch]) -> Family:
    """`adapt` makes an operation's launch from a tiled product."""
    tiles = list(itertools.product((64, 512), (128, 256, 512), (256, 512, 1024)))
    return Family("cpu", 2, lambda device: True, lambda: (CpuInstance(*tile, adapt) for tile in tiles))
