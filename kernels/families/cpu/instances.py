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
from gemmtune.kernels.families.cpu import in_torch, native
from gemmtune.kernels.families.cpu.in_torch import Reader as Reader
from gemmtune.kernels.families.cpu.schedule import Schedule
from gemmtune.kernels.families.instance import Family, Footprint, K, Launch, Operands, TiledInstance, python_source_hash
from gemmtune.kernels.formats.packed.layout import dequantize_tiles
from gemmtune.kernels.formats.tensors import TORCH_DTYPES

_SOURCES = (*sorted(Path(__file__).parent.glob("*.py")), *native.SOURCES)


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
        """out = x @ weights.T + addends, for a matrix x. `out` has contiguous rows, and an addend may be a vector."""


@dataclass(frozen=True, eq=False)
class CpuInstance(TiledInstance[K]):
    family: ClassVar[str] = "cpu"
    adapt: Callable[[K, Multiply], Launch] = field(repr=False)

    @property
    def kbatches(self) -> Sequence[int]:
        return (1, 2, 4)

    @classmethod
    def source_hash(cls) -> str:
        return python_source_hash(*_SOURCES)

    def why_not(self, key: K, device: Device) -> str | None:
        is_refused = key.batch_invariant and device.arch != "cpu"
        return "it keeps an order of summation only on a CPU" if is_refused else None

    def summation_order(self, key: K, kbatch: int) -> str | None:
        """The native kernel always keeps it, but the torch operations only for a key that asks."""
        return f"cpu-{self._schedule(key, kbatch).parts(key.k)}" if key.batch_invariant else None

    def footprints(self, problem: Problem[K], kbatches: Sequence[int], device: Device) -> list[Footprint]:
        return [self.split_k_footprint(problem, kbatch, device, stages=1, warps=1) for kbatch in kbatches]

    def load(self, problem: Problem[K], kbatch: int, device: torch.device) -> None:
        key = problem.key.dense() if isinstance(problem.key, GroupedKey) and problem.key.format else problem.key
        if device.type == "cpu" and isinstance(key, DenseKey):
            native.kernel(key, TORCH_DTYPES[key.dtype])

    def bind(self, problem: Problem[K], kbatch: int, operands: Operands) -> Launch:
        return self.adapt(problem.key, functools.partial(self._run, self._schedule(problem.key, kbatch)))

    def _schedule(self, key: K, kbatch: int) -> Schedule:
        return Schedule(self.block_m, self.block_n, self.block_k, kbatch, key.batch_invariant)

    def _run(
        self, schedule: Schedule, x: torch.Tensor, weights: Reader, out: torch.Tensor, *addends: torch.Tensor | None
    ) -> None:
        added = [each for each in addends if each is not None]
        if x.is_cpu and isinstance(weights, PackedReader) and (kernel := native.kernel(weights.key, x.dtype)):
            kernel(schedule, x, weights.tiles, out, added)
        else:
            in_torch.multiply(schedule, x, weights, out, added)


def family(adapt: Callable[[K, Multiply], Launch]) -> Family:
    """`adapt` makes an operation's launch from a tiled product."""
    tiles = list(itertools.product((64, 512), (128, 256, 512), (256, 512, 1024)))
    return Family("cpu", 2, lambda device: True, lambda: (CpuInstance(*tile, adapt) for tile in tiles))
