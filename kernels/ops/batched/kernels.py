"""The batched operation's kernels. Their operands are a and b, as `torch.bmm` takes them, and a contiguous output."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import torch

from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.kernels.core.problem import Config, Problem
from gemmtune.kernels.core.weight_format import CudaType
from gemmtune.kernels.cuda.launch_spec import SCRATCH, Int64, Pointer, Struct
from gemmtune.kernels.families.ampere import instances as ampere
from gemmtune.kernels.families.binding import PLAIN_DECODER, Binding, MainLoop, Matrix, WeightTile
from gemmtune.kernels.families.instance import Family, Instance, Kernels, Launch, Operands
from gemmtune.kernels.families.strides import Layout, aligned


class BatchedBinding(Binding[BatchedKey]):
    decoder, visitor = PLAIN_DECODER, CudaType("BatchedProblems", Path(__file__).with_name("visitor.cuh"))
    several_problems = True

    def tile(self, key: BatchedKey) -> WeightTile:
        return WeightTile.plain(16)

    def constants(self, key: BatchedKey) -> dict[str, int]:
        # The kernel calls an operand transposed if K is not its contiguous axis.
        layouts = {"TRANSPOSED_X": int(key.transpose_a), "TRANSPOSED_W": int(not key.transpose_b)}
        return {"BITS": 16, "BF16": int(key.dtype == "bf16"), "EVEN_N": 0, **layouts}

    def layouts(self, key: BatchedKey) -> Sequence[Layout | None]:
        return [_aligned_columns if is_transposed else aligned for is_transposed in (key.transpose_a, key.transpose_b)]

    def argument(self, problem: Problem[BatchedKey], operands: Operands, loop: MainLoop) -> Struct:
        key, (a, b, _) = problem.key, operands
        if key.m_blocks(problem.m, loop.block_m) * loop.block_m > MAX_M:
            raise InputError(f"a batch may have {MAX_M} rows in all, padding included; split it")
        return {
            "x": loop.activations(Matrix.of(0, a.mT if key.transpose_a else a)),
            "w": Matrix.of(1, b.mT if key.transpose_b else b).struct(),
            "out": {"values": Pointer(2), "bias": Int64(0), "m": problem.m, "n": key.n},
            "x_stride": Int64(a.stride(0) * 2),
            "w_stride": Int64(b.stride(0) * 2),
            "scratch": SCRATCH,
        }


def _aligned_columns(stack: torch.Tensor) -> torch.Tensor:
    columns = stack.mT
    return stack if (own := aligned(columns)) is columns else own.mT


class TorchInstance(Instance[BatchedKey]):
    """`torch.bmm` competes, so that tuning never loses to it."""

    family: ClassVar[str] = "torch"
    name = "torch-bmm"

    def source_hash(self) -> str:
        return "torch"  # Its version is part of the environment.

    def bind(self, problem: Problem[BatchedKey], kbatch: int, operands: Operands) -> Launch:
        def launch(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor) -> None:
            if a.requires_grad or b.requires_grad or out.requires_grad or out.is_inference():
                with torch.inference_mode():  # Autograd would refuse tensors that a kernel takes.
                    torch.bmm(a, b, out=out)
            else:
                torch.bmm(a, b, out=out)

        return launch


_KERNELS = Kernels(
    ampere.family(BatchedBinding(), WeightTile.plain(16).depth, ampere.PLAIN),
    Family(TorchInstance.family, 0, lambda device: True, lambda: [TorchInstance()]),
    default=Config(TorchInstance.name),
)


def kernels(key: BatchedKey) -> Kernels:
    return _KERNELS
