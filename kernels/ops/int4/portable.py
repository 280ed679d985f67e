"""The triton family, for ROCm and as a last resort. The kernel is in triton_kernel.py."""

import contextlib
import importlib.util
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch

from gemmtune.kernels.core.keys.dense import TILE_K, DenseKey
from gemmtune.kernels.core.problem import Device, Problem, ceil_div
from gemmtune.kernels.families.instance import Family, Footprint, Instance, Launch, python_source_hash

_REDUCE_BLOCK = 1024


@dataclass(frozen=True)
class TritonInstance(Instance[DenseKey]):
    family: ClassVar[str] = "triton"
    warps: int
    stages: int

    @property
    def name(self) -> str:
        return f"{super().name}-w{self.warps}-s{self.stages}"

    @property
    def kbatches(self) -> Sequence[int]:
        return (1, 2, 4, 8)

    def source_hash(self) -> str:
        return python_source_hash(Path(__file__).with_name("triton_kernel.py"))

    def footprint(self, problem: Problem[DenseKey], kbatch: int, device: Device) -> Footprint:
        return self.plain_footprint(problem, kbatch, device, self.stages, self.warps)

    def constants(self, key: DenseKey) -> dict[str, int | bool]:
        return {
            "N": key.n,
            "K": key.k,
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "TILE_GROUPS": key.tile_groups,
            "ZERO_POINTS": key.zero_points,
        }

    def bind(self, problem: Problem[DenseKey], kbatch: int, device: torch.device) -> Launch:
        from gemmtune.kernels.ops.int4 import triton_kernel

        key, m = problem.key, problem.m
        parts = min(kbatch, key.k_tiles)
        grid = (ceil_div(m, self.block_m), ceil_div(key.n, self.block_n), parts)
        options = {**self.constants(key), "num_warps": self.warps, "num_stages": self.stages}

        def launch(x: torch.Tensor, stride: int, w: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
            sums = out if parts == 1 else out.new_empty(parts, m, key.n, dtype=torch.float32)
            with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
                triton_kernel.gemm[grid](x, w, bias, sums, m, stride, **options)
                if parts > 1:
                    count = m * key.n
                    triton_kernel.reduce[(ceil_div(count, _REDUCE_BLOCK),)](sums, out, count, parts, _REDUCE_BLOCK)

        return launch


def _instances() -> Iterator[TritonInstance]:
    """Two stages of the largest tile fit the 64 KB of shared memory that AMD's GPUs have."""
    for block_m, (block_n, warps) in itertools.product((16, 32, 64, 128), ((64, 4), (128, 8))):
        for stages in (2, 3) if block_m <= 32 else (2,):
            yield TritonInstance(block_m, block_n, TILE_K, warps, stages)


def _runs_on(device: Device) -> bool:
    return (device.capability >= 80 or device.arch.startswith("gfx")) and importlib.util.find_spec("triton") is not None


FAMILY = Family("triton", 1, _runs_on, _instances)
