"""What the two CUDA C++ families share: compiling an instance, scheduling it and launching it."""

import functools
import struct
from abc import abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

from gemmtune.kernels.core.problem import Device, Key, Problem, ceil_div
from gemmtune.kernels.cuda import compiler
from gemmtune.kernels.cuda.devices import allocator, describe
from gemmtune.kernels.cuda.schedule import ClusterSchedule, StreamSchedule
from gemmtune.kernels.families.binding import TILE_N, Binding, Kernel, Matrix
from gemmtune.kernels.families.instance import Footprint, Instance, K, Launch


class Grid(NamedTuple):
    blocks: tuple[int, int]
    cluster: int
    scratch_bytes: int
    schedule: StreamSchedule | ClusterSchedule
    footprint: Footprint


@dataclass(frozen=True)
class NvrtcInstance(Instance[K]):
    alignment: ClassVar[int]  # of the family's `Activations`
    binding: Binding[K] = field(repr=False)
    groups: int  # of four warps, side by side along N
    stages: int

    @property
    def strips(self) -> int:
        """The weight tiles that each group of four warps multiplies."""
        return self.block_n // TILE_N // self.groups

    @property
    def source(self) -> compiler.Source:
        return compiler.Source(Path(__file__).with_name(f"{self.family}.cu"), self.binding.folder)

    @property
    @abstractmethod
    def k_tiles(self) -> int:
        """In a stage."""

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @abstractmethod
    def shared_bytes(self, key: K) -> int: ...

    @abstractmethod
    def resident(self, key: K, device: Device) -> int:
        """About how many blocks fit on an SM; 0 if none does. Only speed depends on the estimate."""

    @abstractmethod
    def activations(self, index: int, matrix: Matrix) -> bytes:
        """The family's `Activations`, for the GPU of that index."""

    @property
    def operation_registers(self) -> int:
        return self.binding.registers + self.strips * self.k_tiles * self.binding.registers_a_tile

    def format_registers(self, key: K) -> int:
        return self.strips * self.k_tiles * self.binding.tile(key).registers

    def ring_bytes(self, key: K) -> int:
        tile = self.binding.tile(key)
        return self.stages * self.k_tiles * (self.block_m * tile.token_bytes + self.block_n // TILE_N * tile.size)

    def constants(self, key: K, device: Device) -> dict[str, int | str]:
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": self.block_k,
            "STRIPS": self.strips,
            "STAGES": self.stages,
            "THREADS": self.threads,
            "SEVERAL_PRODUCTS": int(self.binding.several_products),
            "NOTES_BYTES": self.binding.notes_bytes(key),
            **self.binding.constants(key),
        }

    def grid(self, problem: Problem[K], kbatch: int, device: Device) -> Grid:
        """The stream-K grid."""
        resident = self.resident(problem.key, device)
        slots, warps = resident * device.sm_count, self.groups * 4
        m_blocks, n_blocks, steps, busy_tiles = self.counts(problem)
        plan = StreamSchedule.plan(m_blocks, n_blocks, steps, slots, kbatch, self._handover_steps(resident))
        # Idle tiles come last, so they may be all that is split.
        busy = plan if busy_tiles > plan.whole_tiles else StreamSchedule.plan(busy_tiles, 1, steps, slots, 1, 0)
        depth, tiles = busy.longest_steps(slots) * self.block_k, ceil_div(busy_tiles, slots)
        tile = (self.block_m, self.block_n, self.block_k, self.stages)
        footprint = Footprint(*tile, warps, 1, resident, slots, busy.blocks(slots), depth, tiles, busy.parts, True)
        return Grid((plan.blocks(slots), 1), 1, plan.scratch_bytes(self.block_m * self.block_n, warps), plan, footprint)

    def counts(self, problem: Problem[K]) -> tuple[int, int, int, int]:
        """The grid's blocks along M and N, the steps along K, and the tiles that are expected to have rows."""
        key, n_blocks = problem.key, ceil_div(problem.key.n, self.block_n)
        m_blocks, busy = self.binding.most_m_blocks(problem, self.block_m), key.m_blocks(problem.m, self.block_m)
        return m_blocks, n_blocks, ceil_div(key.k, self.block_k), busy * n_blocks

    def _handover_steps(self, resident: int) -> float:
        """Posting a partial sum against one step of the main loop, both in microseconds on an H100."""
        posting = 3 + self.block_m * self.block_n * 4 / 50e3
        step = self.block_n // TILE_N * self.k_tiles * max(0.17, 0.1 + self.block_m / 500)
        return posting / (step * resident)

    def source_hash(self) -> str:
        return compiler.source_hash(self.source)

    def why_not(self, key: K, device: Device) -> str | None:
        if self.block_k != self.k_tiles * self.binding.tile(key).depth:
            return "it is for weights of another width"
        if self.resident(key, device) == 0:
            return f"it needs {self.shared_bytes(key) // 1024} KB of shared memory, more than {device.arch} has"
        return None

    def footprint(self, problem: Problem[K], kbatch: int, device: Device) -> Footprint:
        return self.grid(problem, kbatch, device).footprint

    def compile(self, key: K, device: Device) -> None:
        self.cubin(key, device)

    def cubin(self, key: K, device: Device) -> bytes:
        return _build(self, key, device)

    def bind(self, problem: Problem[K], kbatch: int, device: torch.device) -> Launch:
        from gemmtune.kernels.cuda import driver

        key, target = problem.key, describe(device)
        blocks, cluster, scratch_bytes, schedule, _ = self.grid(problem, kbatch, target)
        cubin, new_scratch = self.cubin(key, target), allocator((scratch_bytes,), torch.uint8, device)
        run = driver.launcher(cubin, device.index, blocks, self.threads, self.shared_bytes(key), cluster)

        def run_with_scratch(*recipe: object) -> None:
            scratch = new_scratch()  # Scratch of its own makes a call safe beside any other, in any stream or graph.
            run(*recipe, scratch.data_ptr())

        call, activations = (
            run_with_scratch if scratch_bytes else run,
            functools.partial(self.activations, device.index),
        )
        numbers = struct.pack(f"{len(schedule)}i", *schedule)
        kernel = Kernel(self.block_m, self.block_k, self.alignment, activations, numbers, call)
        return self.binding.launch(problem, kernel)


@functools.lru_cache(maxsize=4096)
def _build(instance: NvrtcInstance[Any], key: Key, device: Device) -> bytes:
    header = "".join(f"#define {name} {value}\n" for name, value in instance.constants(key, device).items())
    return compiler.build(instance.source, header, "sm_90a" if device.arch == "sm_90" else device.arch)
