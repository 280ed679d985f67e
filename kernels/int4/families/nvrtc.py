"""What the two CUDA C++ families share: compiling an instance, scheduling it and passing its arguments."""

import functools
import operator
import struct
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from gemmtune.kernels.cuda import compiler
from gemmtune.kernels.cuda.schedule import ClusterSchedule, StreamSchedule
from gemmtune.kernels.devices import allocator, describe
from gemmtune.kernels.family import Footprint, Instance, Launch
from gemmtune.kernels.int4.key import TILE_K, TILE_N, Int4Key
from gemmtune.kernels.problem import Device, Problem, ceil_div

SOURCES = Path(__file__).parent.parent / "csrc"
# `Arguments` after its first field: scratch, Weights and Output. The schedule follows.
_ARGUMENTS = struct.Struct("Q Qii QQii")
_SCHEDULE_BYTES = 80  # with the padding that TensorMap's alignment adds


class Grid(NamedTuple):
    blocks: tuple[int, int]
    cluster: int
    scratch_bytes: int
    schedule: StreamSchedule | ClusterSchedule
    footprint: Footprint


@dataclass(frozen=True)
class NvrtcInstance(Instance[Int4Key]):
    groups: int  # of four warps, side by side along N
    stages: int

    @property
    def strips(self) -> int:
        """The weight tiles that each group of four warps multiplies."""
        return self.block_n // TILE_N // self.groups

    @property
    @abstractmethod
    def threads(self) -> int: ...

    @abstractmethod
    def shared_bytes(self, key: Int4Key) -> int: ...

    @abstractmethod
    def resident(self, key: Int4Key, device: Device) -> int:
        """About how many blocks fit on an SM; 0 if none does. Only speed depends on the estimate."""

    @abstractmethod
    def describe_activations(self, problem: Problem[Int4Key], index: int) -> Callable[[int, int], bytes]:
        """A function from x's address and row stride to the first field of `Arguments`."""

    def format_registers(self, key: Int4Key) -> int:
        """What further scales and zero points add."""
        return self.strips * self.block_k // TILE_K * (3 * key.tile_groups * (1 + key.zero_points) - 3)

    def ring_bytes(self, key: Int4Key) -> int:
        tiles = self.block_n // TILE_N * self.block_k // TILE_K
        return self.stages * (self.block_m * self.block_k * 2 + tiles * key.tile_bytes)

    def constants(self, key: Int4Key, device: Device) -> dict[str, int | str]:
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": self.block_k,
            "STRIPS": self.strips,
            "STAGES": self.stages,
            "THREADS": self.threads,
            "BF16": int(key.dtype == "bf16"),
            "TILE_GROUPS": key.tile_groups,
            "ZERO_POINTS": int(key.zero_points),
            "EVEN_N": int(key.n % 2 == 0),
        }

    def grid(self, problem: Problem[Int4Key], kbatch: int, device: Device) -> Grid:
        """The stream-K grid."""
        resident = self.resident(problem.key, device)
        slots, warps = resident * device.sm_count, self.groups * 4
        m_blocks, n_blocks, steps = self.counts(problem)
        plan = StreamSchedule.plan(m_blocks, n_blocks, steps, slots, kbatch, self._handover_steps(resident))
        blocks = plan.blocks(slots)
        depth, tiles = plan.longest_steps(slots) * self.block_k, ceil_div(m_blocks * n_blocks, slots)
        tile = (self.block_m, self.block_n, self.block_k, self.stages)
        footprint = Footprint(*tile, warps, 1, resident, slots, blocks, depth, tiles, plan.parts, persistent=True)
        return Grid((blocks, 1), 1, plan.scratch_bytes(self.block_m * self.block_n, warps), plan, footprint)

    def counts(self, problem: Problem[Int4Key]) -> tuple[int, int, int]:
        """The blocks along M and N, and the steps along K."""
        key = problem.key
        return ceil_div(problem.m, self.block_m), ceil_div(key.n, self.block_n), ceil_div(key.k, self.block_k)

    def _handover_steps(self, resident: int) -> float:
        """Posting a partial sum against one step of the main loop, both in microseconds on an H100."""
        posting = 3 + self.block_m * self.block_n * 4 / 50e3
        step = self.block_n // TILE_N * self.block_k // TILE_K * max(0.17, 0.1 + self.block_m / 500)
        return posting / (step * resident)

    @classmethod
    def source_hash(cls) -> str:
        return compiler.source_hash(SOURCES / f"{cls.family}.cu")

    def why_not(self, key: Int4Key, device: Device) -> str | None:
        if self.resident(key, device) == 0:
            return f"it needs {self.shared_bytes(key) // 1024} KB of shared memory, more than {device.arch} has"
        return None

    def footprint(self, problem: Problem[Int4Key], kbatch: int, device: Device) -> Footprint:
        return self.grid(problem, kbatch, device).footprint

    def compile(self, key: Int4Key, device: Device) -> None:
        self.cubin(key, device)

    def cubin(self, key: Int4Key, device: Device) -> bytes:
        return _build(self, key, device)

    def bind(self, problem: Problem[Int4Key], kbatch: int, where: torch.device) -> Launch:
        from gemmtune.kernels.cuda import driver

        key, device = problem.key, describe(where)
        blocks, cluster, scratch_bytes, schedule, _ = self.grid(problem, kbatch, device)
        run = driver.launcher(
            self.cubin(key, device), where.index, blocks, self.threads, self.shared_bytes(key), cluster
        )
        activations = self.describe_activations(problem, where.index)
        tail = struct.pack(f"{len(schedule)}i", *schedule).ljust(_SCHEDULE_BYTES, b"\0")
        tiles, sizes, new_scratch = (
            (key.n_tiles, key.k_tiles),
            (problem.m, key.n),
            allocator((scratch_bytes,), torch.uint8, where),
        )

        def pack(x: int, stride: int, w: int, bias: int, out: int, scratch: int) -> driver.Argument:
            return driver.Argument(
                activations(x, stride) + _ARGUMENTS.pack(scratch, w, *tiles, out, bias, *sizes) + tail
            )

        def launch(x: torch.Tensor, stride: int, w: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
            # Scratch of its own makes a call safe beside any other, on any stream and in any graph.
            scratch = new_scratch() if scratch_bytes else None
            bias_at, scratch_at = 0 if bias is None else bias.data_ptr(), 0 if scratch is None else scratch.data_ptr()
            run(_memoised(pack, x.data_ptr(), stride, w.data_ptr(), bias_at, out.data_ptr(), scratch_at))

        return launch


# torch's allocator hands out the same addresses again and again, so most calls find their argument ready.
_memoised = functools.lru_cache(maxsize=1 << 14)(operator.call)


@functools.lru_cache(maxsize=4096)
def _build(instance: NvrtcInstance, key: Int4Key, device: Device) -> bytes:
    header = "".join(f"#define {name} {value}\n" for name, value in instance.constants(key, device).items())
    arch = "sm_90a" if device.arch == "sm_90" else device.arch
    return compiler.build(SOURCES / f"{instance.family}.cu", header, arch)
