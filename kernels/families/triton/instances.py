"""The triton family's instances."""

import contextlib
import functools
import importlib.util
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from gemmtune.kernels.core.errors import CompileError
from gemmtune.kernels.core.keys.dense import TILE_K, DenseKey
from gemmtune.kernels.core.problem import Device, Problem, ceil_div
from gemmtune.kernels.families.instance import Family, Footprint, K, Launch, Operands, TiledInstance, python_source_hash
from gemmtune.kernels.families.strides import as_rows, row_stride, with_layouts
from gemmtune.kernels.formats.tensors import TORCH_DTYPES

FORMATS = ("int4", "mxfp4", "nvfp4")
# Two stages of the largest fit the 64 KB of shared memory that AMD's GPUs have.
TILES = [
    (block_m, block_n, TILE_K, warps, stages)
    for block_m, (block_n, warps) in itertools.product((16, 32, 64, 128), ((64, 4), (128, 8)))
    for stages in ((2, 3) if block_m <= 32 else (2,))
]
_REDUCE_BLOCK = 1024


@dataclass(frozen=True, eq=False)
class TritonInstance(TiledInstance[K]):
    family: ClassVar[str] = "triton"
    warps: int
    stages: int

    @property
    def name(self) -> str:
        return f"{super().name}-w{self.warps}-s{self.stages}"

    def summation_order(self, key: K, kbatch: int) -> str:
        """Triton picks the MMA instruction by the tile, so no two tiles are taken to agree."""
        return f"{self.family}-{self.block_m}x{self.block_n}-k{min(kbatch, ceil_div(key.k, TILE_K))}"

    def footprints(self, problem: Problem[K], kbatches: Sequence[int], device: Device) -> list[Footprint]:
        return [self.split_k_footprint(problem, kbatch, device, self.stages, self.warps) for kbatch in kbatches]

    def constants(self, key: DenseKey) -> dict[str, int | str]:
        return {
            "N": key.n,
            "K": key.k,
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "FORMAT": key.op,
            "TILE_GROUPS": key.tile_groups,
            "ZERO_POINTS": key.zero_points,
            "TILE_BYTES": key.tile_bytes,
            "ROW_BYTES": key.weight_bytes() // key.n_tiles,
        }

    def options(self, key: DenseKey) -> dict[str, Any]:
        """Triton's default for FP fusion differs between its releases."""
        return {**self.constants(key), "num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}


class DenseInstance(TritonInstance[DenseKey]):
    @property
    def kbatches(self) -> Sequence[int]:
        return (1, 2, 4, 8)

    def source_hash(self) -> str:
        return python_source_hash(Path(__file__).with_name("main_loop.py"))

    def load(self, problem: Problem[DenseKey], kbatch: int, device: torch.device) -> None:
        key = problem.key
        x = as_rows(torch.zeros(problem.m, key.k, dtype=TORCH_DTYPES[key.dtype], device=device))
        w, out = x.new_zeros(key.weight_bytes(), dtype=torch.uint8), x.new_empty(problem.m, key.n)
        for bias in (None, x.new_zeros(key.n)):  # Triton compiles for each.
            self.bind(problem, kbatch, (x, w, bias, out))(x, w, bias, out)

    def bind(self, problem: Problem[DenseKey], kbatch: int, operands: Operands) -> Launch:
        bind_arranged = functools.partial(self._bind_arranged, problem, kbatch)
        return with_layouts((as_rows, None, torch.Tensor.contiguous), operands, bind_arranged)

    def _bind_arranged(self, problem: Problem[DenseKey], kbatch: int, operands: Operands) -> Launch:
        from gemmtune.kernels.families.triton.main_loop import gemm, reduce

        key, m, stride, device = problem.key, problem.m, row_stride(operands[0]), operands[0].device
        parts, count = min(kbatch, key.k_tiles), m * key.n
        grid = (ceil_div(m, self.block_m), ceil_div(key.n, self.block_n), parts)
        options = self.options(key)

        def sums_for(out: torch.Tensor) -> torch.Tensor:
            return out if parts == 1 else out.new_empty(parts, count, dtype=torch.float32)

        def launch(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
            with on_device(device):
                gemm[grid](x, w, bias, sums := sums_for(out), m, stride, **options)
                if parts > 1:
                    reduce[(ceil_div(count, _REDUCE_BLOCK),)](
                        sums, out, count, parts, _REDUCE_BLOCK, enable_fp_fusion=True
                    )

        with on_device(device):
            load(gemm, grid, *operands[:3], sums_for(operands[3]), m, stride, **options)
        return launch


def on_device(device: torch.device) -> Any:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def load(function: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    from triton.runtime.errors import OutOfResources

    try:
        if kernel := function.warmup(*arguments, grid=grid, **options):
            kernel[grid]  # This loads it, without launching. The interpreter gives nothing to load.
    except OutOfResources as error:
        raise CompileError(str(error)) from None


def runs_on(device: Device) -> bool:
    return (device.capability >= 80 or device.arch.startswith("gfx")) and importlib.util.find_spec("triton") is not None


FAMILY = Family("triton", 1, runs_on, lambda: itertools.starmap(DenseInstance, TILES))
