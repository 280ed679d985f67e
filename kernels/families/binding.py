"""The seam between an operation and the CUDA main loops: the host's half of its operation.cuh."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Generic, NamedTuple

import torch

from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.families.instance import K, Launch

TILE_N = 64
PLAIN_ROW_BYTES = 128


class Matrix(NamedTuple):
    """Contiguous lines that each start on 16 bytes."""

    address: int
    stride_bytes: int
    line_bytes: int
    lines: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Matrix":
        """A tensor's last two axes."""
        size = tensor.element_size()
        return cls(tensor.data_ptr(), tensor.stride(-2) * size, tensor.shape[-1] * size, tensor.shape[-2])

    def packed(self) -> bytes:
        """As panel.cuh declares it."""
        return struct.pack("Qqqi4x", *self)


@dataclass(frozen=True)
class Tile:
    """One tile of weights, which is 64 output columns wide."""

    depth: int  # the values of K
    size: int  # in bytes
    token_bytes: int  # of the activations that it multiplies, for each token
    registers: int = 0  # what further scales and zero points add for each thread

    @classmethod
    def plain(cls, bits: int) -> "Tile":
        """Of weights that are not packed, and activations of the same type."""
        return cls(PLAIN_ROW_BYTES * 8 // bits, TILE_N * PLAIN_ROW_BYTES, PLAIN_ROW_BYTES)


@dataclass(frozen=True)
class Kernel:
    """A loaded instance, with its grid for one problem."""

    block_m: int
    block_k: int
    alignment: int  # of the structs that hold `Activations`
    activations: Callable[[Matrix], bytes]
    schedule: bytes
    # call(pack, *values) launches with the argument pack(*values), or pack(*values, scratch's address) if it needs any.
    call: Callable[..., None]


class Binding(ABC, Generic[K]):
    folder: ClassVar[Path]  # holds operation.cuh
    several_products: ClassVar[bool] = False
    # What a thread needs beyond int4's registers.
    registers: ClassVar[int] = 0
    registers_a_tile: ClassVar[int] = 0

    @abstractmethod
    def tile(self, key: K) -> Tile: ...

    @abstractmethod
    def constants(self, key: K) -> Mapping[str, int]:
        """The macros that operation.cuh and its headers read."""

    def notes_bytes(self, key: K) -> int:
        """The shared memory in which a block notes where each product lies."""
        return 0

    def most_m_blocks(self, problem: Problem[K], block_m: int) -> int:
        """However the rows fall among the products."""
        return problem.key.m_blocks(problem.m, block_m)

    @abstractmethod
    def launch(self, problem: Problem[K], kernel: Kernel) -> Launch: ...
