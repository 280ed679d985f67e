"""The cublas family's instances. At large M, writing the weights out costs little beside a better main loop."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import torch

from gemmtune.kernels.core.keys.dense import TILE_K, TILE_N, DenseKey
from gemmtune.kernels.core.problem import Device, Problem, ceil_div
from gemmtune.kernels.cuda import compiler
from gemmtune.kernels.cuda.auxiliary import AuxiliaryKernel
from gemmtune.kernels.cuda.launch_spec import Pointer, Struct
from gemmtune.kernels.families.binding import Binding
from gemmtune.kernels.families.instance import Family, Instance, Launch, Operands, ParamValue

SCRATCH_MIB = (16, 64, 256)  # A small panel stays in L2, and a large one fills cuBLAS's waves.
MIN_M = 512
THREADS, STAGING_BYTES = 128, TILE_N * (TILE_K * 2 + 16)
PANEL_STEP = 4  # rows of tiles, which make cuBLAS's widest tile
_REDUCTION_LOCK = threading.Lock()


@dataclass(frozen=True, eq=False)
class CublasInstance(Instance[DenseKey]):
    """It has no footprint, so the fallback passes it over, and only tuning puts it in a table."""

    family: ClassVar[str] = "cublas"
    binding: Binding[DenseKey] = field(repr=False)
    scratch_mib: int

    @property
    def name(self) -> str:
        return f"{self.family}-{self.scratch_mib}MiB"

    @property
    def params(self) -> dict[str, ParamValue]:
        return super().params | {"scratch_mib": self.scratch_mib}

    def source_hash(self) -> str:
        return compiler.source_hash(_source(self.binding))

    def why_not(self, key: DenseKey, device: Device) -> str | None:
        return None if self._most_tiles(key) else f"{TILE_N} rows of K={key.k} do not fit in its scratch"

    def may_win(self, problem: Problem[DenseKey], device: Device) -> bool:
        """The hopper family keeps up with cuBLAS by itself."""
        return problem.m >= MIN_M and device.arch != "sm_90"

    def panel_tiles(self, key: DenseKey) -> int:
        """The rows of tiles in each panel but the last. The panels are as few as fit, and about even."""
        step = PANEL_STEP if (most := self._most_tiles(key)) >= PANEL_STEP else 1
        panels = ceil_div(key.n_tiles, most // step * step)
        return min(ceil_div(key.n_tiles, panels * step) * step, key.n_tiles)

    def compile(self, key: DenseKey, device: Device) -> None:
        _dequantizer(self.binding, key).cubin(device)

    def bind(self, problem: Problem[DenseKey], kbatch: int, operands: Operands) -> Launch:
        key, device, tiles = problem.key, operands[0].device, self.panel_tiles(problem.key)
        kernel, shared_bytes = _dequantizer(self.binding, key), self.binding.tile(key).size + STAGING_BYTES

        @functools.cache
        def dequantizer(count: int) -> Launch:
            weights: Struct = {"values": Pointer(0), "n_tiles": count, "k_tiles": key.k_tiles}
            return kernel.bind(device, count * key.k_tiles, {"w": weights, "panel": Pointer(1)}, shared_bytes)

        panels = [(first, dequantizer(min(tiles, key.n_tiles - first))) for first in range(0, key.n_tiles, tiles)]

        @torch.inference_mode()  # Autograd would refuse tensors that a kernel takes.
        def launch(x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
            _make_handle(device)
            # Scratch of its own makes a call safe beside any other, in any stream or graph.
            rows, scratch = x.reshape(-1, key.k), x.new_empty(tiles * TILE_N, key.k_tiles * TILE_K)
            for first, dequantize in panels:
                dequantize(w[first], scratch)
                columns = slice(first * TILE_N, (first + tiles) * TILE_N)
                target = out.view(-1, key.n)[:, columns]
                panel = scratch[: target.shape[1], : key.k].T
                with _reducing_in_fp32(key.dtype):
                    if bias is None:
                        torch.mm(rows, panel, out=target)
                    else:
                        torch.addmm(bias[columns], rows, panel, out=target)

        return launch

    def _most_tiles(self, key: DenseKey) -> int:
        return (self.scratch_mib << 20) // (TILE_N * key.k_tiles * TILE_K * 2)


def _source(binding: Binding[DenseKey]) -> compiler.Source:
    return compiler.Source(Path(__file__).with_name("dequantize.cu"), compiler.DecoderOnly(binding.decoder))


def _dequantizer(binding: Binding[DenseKey], key: DenseKey) -> AuxiliaryKernel:
    fixed = {"BLOCK_M": 0, "BLOCK_K": TILE_K, "N_FRAGMENTS": 1, "PAIRED_TILES": 0}  # which decoders read of a main loop
    return AuxiliaryKernel(_source(binding), THREADS, {**binding.constants(key), **fixed})


@contextlib.contextmanager
def _reducing_in_fp32(dtype: str) -> Iterator[None]:
    """By default cuBLAS may add up the parts of a split K in 16 bits. torch's only switch is the whole process's."""
    matmul, switch = torch.backends.cuda.matmul, f"allow_{dtype}_reduced_precision_reduction"
    with _REDUCTION_LOCK, contextlib.ExitStack() as stack:
        if getattr(matmul, switch):
            stack.callback(setattr, matmul, switch, True)
            setattr(matmul, switch, False)
        yield


def _make_handle(device: torch.device) -> None:
    """A thread's first use of cuBLAS allocates memory, which a capture would otherwise forbid."""
    if device.type == "cuda":
        from gemmtune.kernels.cuda import driver

        with torch.cuda.device(device), driver.relaxed_capture():
            torch.cuda.current_blas_handle()


def family(binding: Binding[DenseKey]) -> Family:
    def runs_on(device: Device) -> bool:
        return device.capability >= 80 and compiler.target(device) is not None

    return Family(CublasInstance.family, 0, runs_on, lambda: (CublasInstance(binding, mib) for mib in SCRATCH_MIB))
