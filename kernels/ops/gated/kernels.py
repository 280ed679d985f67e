"""The dense operation's instances under their own names, with SiLU times up as their epilogue."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.core.problem import Device, Problem
from gemmtune.kernels.core.weight_format import CudaType
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.families.instance import Instance, Launch, Operands, Runnable
from gemmtune.kernels.families.nvrtc import NvrtcInstance
from gemmtune.kernels.ops.dense.kernels import DenseBinding, packed_constants
from gemmtune.kernels.ops.gated.activations import gated

GATED_EPILOGUE = CudaType("GatedEpilogue", Path(__file__).with_name("gated_epilogue.cuh"))


@functools.lru_cache(maxsize=256)
def instances(key: DenseKey) -> Mapping[str, Runnable]:
    binding = GatedBinding(key.format)
    return {
        name: replace(each, binding=binding) if isinstance(each, NvrtcInstance) else Unfused(each)
        for name, each in catalog.instances(key).items()
    }


class GatedBinding(DenseBinding):
    epilogue = GATED_EPILOGUE

    @staticmethod
    def constants(key: DenseKey) -> dict[str, int]:
        return packed_constants(key) | {"SWIGLU_OAI": 0}


@dataclass(frozen=True)
class Unfused:
    """For a family that takes no epilogue, torch applies the activation."""

    gemm: Instance[Any]

    def compile(self, key: DenseKey, device: Device) -> None:
        self.gemm.compile(key, device)

    def load(self, problem: Problem[DenseKey], kbatch: int, device: torch.device) -> None:
        self.gemm.load(problem, kbatch, device)

    def bind(self, problem: Problem[DenseKey], kbatch: int, operands: Operands) -> Launch:
        shape = *operands[-1].shape[:-1], problem.key.n
        multiply = self.gemm.bind(problem, kbatch, (*operands[:-1], operands[-1].new_empty(shape)))

        def launch(x: Tensor, w: Tensor, bias: Tensor | None, out: Tensor) -> None:
            multiply(x, w, bias, gate_up := out.new_empty(shape))
            out.copy_(gated(gate_up, "silu", interleaved=True))

        return launch
