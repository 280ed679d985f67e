"""How a batch reaches the families. A launch takes (a, b, out), as `torch.bmm` does, and `out` is contiguous."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch

from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.kernels.core.problem import Device, Problem
from gemmtune.kernels.families.binding import Binding, Kernel, Matrix, Tile
from gemmtune.kernels.families.instance import Footprint, Instance, Launch
from gemmtune.kernels.formats import tensors


class BatchedBinding(Binding[BatchedKey]):
    folder = Path(__file__).parent
    several_products = True

    def tile(self, key: BatchedKey) -> Tile:
        return Tile.plain(16)

    def constants(self, key: BatchedKey) -> dict[str, int]:
        # The kernel calls an operand transposed if K is not its contiguous axis.
        layouts = {"TRANSPOSED_X": int(key.transpose_a), "TRANSPOSED_W": int(not key.transpose_b)}
        return {"BF16": int(key.dtype == "bf16"), "EVEN_N": 0, **layouts}

    def launch(self, problem: Problem[BatchedKey], kernel: Kernel) -> Launch:
        key, m = problem.key, problem.m
        if key.m_blocks(m, kernel.block_m) * kernel.block_m > MAX_M:
            raise InputError(f"a batch may have {MAX_M} rows in all, padding included; split it")

        def pack(x: Matrix, x_stride: int, w: Matrix, w_stride: int, out: int, scratch: int = 0) -> bytes:
            rest = struct.pack("QQii qq Q", out, 0, m, key.n, x_stride, w_stride, scratch)
            return kernel.activations(x) + w.packed() + rest + kernel.schedule

        def launch(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
            x, w = tensors.aligned(a.mT if key.transpose_a else a), tensors.aligned(b.mT if key.transpose_b else b)
            kernel.call(pack, Matrix.of(x), x.stride(0) * 2, Matrix.of(w), w.stride(0) * 2, out.data_ptr())

        return launch


@dataclass(frozen=True)
class TorchInstance(Instance[BatchedKey]):
    """`torch.bmm` competes, so that tuning never loses to it. Its tile is only a guess for the ranker."""

    family: ClassVar[str] = "torch"

    @property
    def name(self) -> str:
        return "torch-bmm"

    @property
    def kbatches(self) -> Sequence[int]:
        return (1,)

    def source_hash(self) -> str:
        return "torch"  # Its version is part of the environment.

    def footprint(self, problem: Problem[BatchedKey], kbatch: int, device: Device) -> Footprint:
        return self.plain_footprint(problem, kbatch, device, stages=4, warps=4)

    def bind(self, problem: Problem[BatchedKey], kbatch: int, device: torch.device) -> Launch:
        def launch(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
            with torch.inference_mode():  # Autograd would refuse tensors that a kernel takes.
                torch.bmm(a, b, out=out)

        return launch
