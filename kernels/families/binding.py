"""The seam between an operation and the CUDA main loops."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Generic, NamedTuple

import torch

from gemmtune.kernels import formats
from gemmtune.kernels.core.keys.dense import TILE_K, TILE_N, DenseKey
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.core.weight_format import CudaType
from gemmtune.kernels.cuda.auxiliary import AuxiliaryKernel
from gemmtune.kernels.cuda.compiler import Components, included
from gemmtune.kernels.cuda.launch_spec import Int64, Pointer, Struct, Value
from gemmtune.kernels.families.instance import K, Operands
from gemmtune.kernels.families.strides import Layout

PLAIN_ROW_BYTES = 128
PLAIN_DECODER = CudaType("PlainDecoder", Path(formats.__file__).with_name("plain") / "decoder.cuh")


class Matrix(NamedTuple):
    """An operand as contiguous lines that each start on 16 bytes."""

    operand: int
    stride_bytes: int
    line_bytes: int
    lines: int

    @classmethod
    def of(cls, operand: int, tensor: torch.Tensor) -> "Matrix":
        """A tensor's last two axes."""
        size = tensor.element_size()
        return cls(operand, tensor.stride(-2) * size, tensor.shape[-1] * size, tensor.shape[-2])

    def struct(self) -> Struct:
        """As shared_tile.cuh declares it."""
        sizes = {"stride": Int64(self.stride_bytes), "line_bytes": Int64(self.line_bytes)}
        return {"values": Pointer(self.operand), **sizes, "lines": self.lines}


class WeightTile(NamedTuple):
    """64 output columns of weights, as a main loop copies them."""

    depth: int  # the values of K
    size: int  # in bytes
    token_bytes: int  # of the activations that it multiplies, for each token
    registers: int = 0  # what further scales and zero points add for each thread

    @classmethod
    def plain(cls, bits: int) -> "WeightTile":
        """For activations of the same type."""
        return cls(PLAIN_ROW_BYTES * 8 // bits, TILE_N * PLAIN_ROW_BYTES, PLAIN_ROW_BYTES)

    @classmethod
    @functools.lru_cache(maxsize=256)  # Every footprint asks.
    def packed(cls, key: DenseKey) -> "WeightTile":
        scales = key.tile_groups // 2 + 2 if key.format.has_row_scales else 3 * key.tile_groups * (1 + key.zero_points)
        return cls(TILE_K, key.tile_bytes, TILE_K * 2, registers=scales - 3)


class MainLoop(NamedTuple):
    """What an argument depends on in the instance that takes it."""

    block_m: int
    block_k: int
    activations: Callable[[Matrix], Value | Struct]  # the family's `Activations`


class Binding(ABC, Generic[K]):
    decoder: CudaType
    epilogue = included("BiasEpilogue", "bias_epilogue.cuh")
    visitor = included("SingleProblem", "single_problem.cuh")
    mmas: Mapping[str, CudaType] = {
        "ampere": included("HalfMma", "half_mma.cuh"),
        "hopper": included("HalfWgmma", "half_wgmma.cuh"),
    }
    several_problems = False
    gathers = False  # whether its activations are gathered_rows.cuh's
    accumulators = 1  # the copies of its tile of sums that the MMA holds
    registers = registers_a_tile = 0  # what a thread needs beyond dense int4's
    headroom = 0  # further registers that it takes where a block can give them

    def components(self, family: str) -> Components:
        return Components(self.decoder, self.mmas[family], self.epilogue, self.visitor)

    @abstractmethod
    def tile(self, key: K) -> WeightTile: ...

    @abstractmethod
    def constants(self, key: K) -> Mapping[str, int]:
        """The macros that the components read."""

    def auxiliaries(self, key: K) -> Sequence[AuxiliaryKernel]:
        """The kernels that a call runs beside the main loop, to be compiled with it."""
        return ()

    def visitor_bytes(self, key: K) -> int:
        """The shared memory that the problem visitor needs."""
        return 0

    def max_m_blocks(self, problem: Problem[K], block_m: int) -> int:
        """However the rows fall among the problems."""
        return problem.key.m_blocks(problem.m, block_m)

    @abstractmethod
    def layouts(self, key: K) -> Sequence[Layout | None]:
        """Of the inputs."""

    @abstractmethod
    def argument(self, problem: Problem[K], operands: Operands, loop: MainLoop) -> Struct:
        """The members of the problem visitor, but for the last, which is the scheduler."""
