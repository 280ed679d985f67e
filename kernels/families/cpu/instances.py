"""The cpu family's instances: a native kernel where there is one, and else tiled torch operations on any device."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Protocol

import torch

from gemmtune.kernels.core.keys.dense import TILE_K, TILE_N, DenseKey
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.core.problem import Device, Problem, ceil_div
from gemmtune.kernels.families.cpu import native
from gemmtune.kernels.families.instance import Family, Footprint, K, Launch, Operands, TiledInstance, python_source_hash
from gemmtune.kernels.formats.packed.layout import dequantize_tiles

# A block of the weights [N, K] in float32. Its slices start on whole tiles, and it may come with their padding.
Reader = Callable[[slice, slice], torch.Tensor]


@dataclass(frozen=True)
class PackedReader:
    """A Reader of packed weights. In a CPU's memory, the native kernel reads them itself."""

    tiles: torch.Tensor
    key: DenseKey

    def __call__(self, n: slice, k: slice) -> torch.Tensor:
        rows, columns = slice(n.start // TILE_N, ceil_div(n.stop, TILE_N)), slice(k.start // TILE_K, k.stop // TILE_K)
        return dequantize_tiles(self.tiles[rows], self.key, columns)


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
        return python_source_hash(Path(__file__), native.SOURCE)

    def why_not(self, key: K, device: Device) -> str | None:
        is_torch = device.arch != "cpu"
        return "torch's order of summation depends on the batch" if key.batch_invariant and is_torch else None

    def footprints(self, problem: Problem[K], kbatches: Sequence[int], device: Device) -> list[Footprint]:
        return [self.split_k_footprint(problem, kbatch, device, stages=1, warps=1) for kbatch in kbatches]

    def load(self, problem: Problem[K], kbatch: int, device: torch.device) -> None:
        key = problem.key.dense() if isinstance(problem.key, GroupedKey) and problem.key.format else problem.key
        if device.type == "cpu" and isinstance(key, DenseKey):
            native.kernel(key)

    def bind(self, problem: Problem[K], kbatch: int, operands: Operands) -> Launch:
        return self.adapt(problem.key, functools.partial(self._run, kbatch))

    @torch.inference_mode()
    def _run(
        self, kbatch: int, x: torch.Tensor, weights: Reader, out: torch.Tensor, *addends: torch.Tensor | None
    ) -> None:
        steps = ceil_div(x.shape[1], self.block_k)
        count = min(kbatch, steps)
        for rows in (slice(m, m + self.block_m) for m in range(0, len(x), self.block_m)):
            if x.is_cpu and isinstance(weights, PackedReader) and (kernel := native.kernel(weights.key)):
                sums = list(kernel.sums(x[rows], weights.tiles, self.block_n, self.block_k, count)[..., : out.shape[1]])
            else:
                parts = itertools.pairwise(steps * part // count * self.block_k for part in range(count + 1))
                sums = [self._in_torch(x[rows].float(), weights, out.shape[1], *part) for part in parts]
            added = [each.expand_as(out)[rows] for each in addends if each is not None]
            out[rows] = functools.reduce(torch.add, sums + added)

    def _in_torch(self, x: torch.Tensor, weights: Reader, n: int, first_k: int, last_k: int) -> torch.Tensor:
        sums = x.new_zeros(len(x), n)
        for column, k in itertools.product(range(0, n, self.block_n), range(first_k, last_k, self.block_k)):
            columns, depth = slice(column, min(column + self.block_n, n)), x[:, k : k + self.block_k]
            block = weights(columns, slice(k, k + self.block_k))[: columns.stop - column, : depth.shape[1]]
            sums[:, columns].addmm_(depth, block.T)  # In place, so that autocast leaves it in fp32.
        return sums


def family(adapt: Callable[[K, Multiply], Launch]) -> Family:
    """`adapt` makes an operation's launch from a tiled product."""
    tiles = list(itertools.product((64, 512), (128, 256, 512), (256, 512, 1024)))
    return Family("cpu", 2, lambda device: True, lambda: (CpuInstance(*tile, adapt) for tile in tiles))
