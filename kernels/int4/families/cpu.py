"""The cpu family: tiled torch operations with a real K split. It runs on any torch device."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch

from gemmtune.kernels.family import Family, Footprint, Instance, Launch, python_source_hash
from gemmtune.kernels.int4.key import TILE_K, TILE_N, Int4Key
from gemmtune.kernels.int4.packing import dequantize_tiles
from gemmtune.kernels.problem import Device, Problem, ceil_div


@dataclass(frozen=True)
class CpuInstance(Instance[Int4Key]):
    family: ClassVar[str] = "cpu"

    @property
    def kbatches(self) -> Sequence[int]:
        return (1, 2, 4)

    @classmethod
    def source_hash(cls) -> str:
        return python_source_hash(Path(__file__))

    def footprint(self, problem: Problem[Int4Key], kbatch: int, device: Device) -> Footprint:
        return self.plain_footprint(problem, kbatch, device, stages=1, warps=1)

    def bind(self, problem: Problem[Int4Key], kbatch: int, where: torch.device) -> Launch:
        steps = ceil_div(problem.key.k, self.block_k)
        parts = min(kbatch, steps)
        edges = [steps * part // parts * self.block_k for part in range(parts + 1)]
        return functools.partial(self._run, problem.key, list(itertools.pairwise(edges)))

    @torch.no_grad()
    def _run(
        self,
        key: Int4Key,
        parts: list[tuple[int, int]],
        x: torch.Tensor,
        stride: int,
        w: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        x, out = x.reshape(-1, key.k), out.view(-1, key.n)
        for m in range(0, len(x), self.block_m):
            rows = x[m : m + self.block_m].float()
            for n in range(0, key.n, self.block_n):
                target = out[m : m + self.block_m, n : n + self.block_n]
                tiles = w[n // TILE_N : (n + self.block_n) // TILE_N]
                sums = [self._multiply(key, rows, tiles, *part) for part in parts]
                total = functools.reduce(torch.add, sums)[:, : target.shape[1]]
                target.copy_(total if bias is None else total + bias[n : n + self.block_n])

    def _multiply(self, key: Int4Key, rows: torch.Tensor, tiles: torch.Tensor, first: int, last: int) -> torch.Tensor:
        total = rows.new_zeros(len(rows), len(tiles) * TILE_N)
        for k in range(first, last, self.block_k):
            depth = rows[:, k : k + self.block_k]
            weights = dequantize_tiles(tiles[:, k // TILE_K : (k + self.block_k) // TILE_K], key)
            total.addmm_(depth, weights[:, : depth.shape[1]].T)  # In place, so that autocast leaves it in fp32.
        return total


def _instances() -> Iterator[CpuInstance]:
    return itertools.starmap(CpuInstance, itertools.product((64, 512), (128, 256, 512), (256, 512, 1024)))


FAMILY = Family("cpu", 2, lambda device: True, _instances)
