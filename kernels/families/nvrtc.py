"""What the two CUDA C++ families share: compiling an instance, scheduling it and launching it."""

import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch

from gemmtune.kernels.core.errors import CompileError
from gemmtune.kernels.core.keys.dense import TILE_N
from gemmtune.kernels.core.problem import Device, Key, Problem, ceil_div
from gemmtune.kernels.cuda import compiler, devices
from gemmtune.kernels.cuda.launch_spec import Argument, LaunchSpec, Struct, Value
from gemmtune.kernels.cuda.scheduler import FLAG_BYTES, Scheduler, StreamKScheduler, StreamKSplit, Tiles
from gemmtune.kernels.families.binding import Binding, MainLoop, Matrix
from gemmtune.kernels.families.instance import Footprint, K, Launch, Operands, TiledInstance
from gemmtune.kernels.families.strides import with_layouts

ENTRY = "gemm"


@dataclass(frozen=True, eq=False)
class NvrtcInstance(TiledInstance[K]):
    synchronous: ClassVar[bool]  # whether a warp waits for its own multiplications
    binding: Binding[K] = field(repr=False)
    warpgroups: int  # side by side along N
    stages: int

    @property
    def n_fragments(self) -> int:
        """The weight tiles that each warpgroup multiplies."""
        return self.block_n // TILE_N // self.warpgroups

    @property
    def source(self) -> compiler.Source:
        path = Path(__file__).with_name(self.family) / "main_loop.cu"
        return compiler.Source(path, self.binding.components(self.family))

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
    def occupancy(self, key: K, device: Device) -> int:
        """About how many blocks fit on an SM; 0 if none does. Only speed depends on the estimate."""

    @abstractmethod
    def activations(self, matrix: Matrix) -> Value | Struct:
        """The family's `Activations`."""

    @property
    def operation_registers(self) -> int:
        return self.binding.registers + self.n_fragments * self.k_tiles * self.binding.registers_a_tile

    def format_registers(self, key: K) -> int:
        return self.n_fragments * self.k_tiles * self.binding.tile(key).registers

    def pipeline_bytes(self, key: K) -> int:
        tile = self.binding.tile(key)
        return self.stages * self.k_tiles * (self.block_m * tile.token_bytes + self.block_n // TILE_N * tile.size)

    def constants(self, key: K, device: Device) -> dict[str, int | str]:
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "BLOCK_K": self.block_k,
            "N_FRAGMENTS": self.n_fragments,
            "STAGES": self.stages,
            "THREADS": self.threads,
            "SEVERAL_PROBLEMS": int(self.binding.several_problems),
            "GATHERS": int(self.binding.gathers),
            "PAIRED_TILES": 0,
            "VISITOR_BYTES": self.binding.visitor_bytes(key),
            **self.binding.constants(key),
        }

    def source_hash(self) -> str:
        return compiler.source_hash(self.source)

    def why_not(self, key: K, device: Device) -> str | None:
        if self.occupancy(key, device) == 0:
            return f"it needs {self.shared_bytes(key) // 1024} KB of shared memory, more than {device.arch} has"
        return None

    def tiles(self, key: K, m_blocks: int) -> Tiles:
        return Tiles(m_blocks, ceil_div(key.n, self.block_n), ceil_div(key.k, self.block_k))

    def scheduler(self, key: K, kbatch: int, device: Device) -> Scheduler[Any]:
        return self._stream_k(kbatch, device, self.occupancy(key, device))

    def footprints(self, problem: Problem[K], kbatches: Sequence[int], device: Device) -> Iterator[Footprint]:
        """Of the stream-K grid."""
        key, resident = problem.key, cached_occupancy(self, problem.key, device)
        tiles = self.tiles(key, self.binding.max_m_blocks(problem, self.block_m))
        busy_tiles = key.m_blocks(problem.m, self.block_m) * tiles.n_blocks
        _, slots, handover, size = self._stream_k(1, device, resident)
        block = self.block_m, self.block_n, self.block_k, self.stages, self.warpgroups * 4, 1, resident
        for kbatch in kbatches:
            split = StreamKScheduler(kbatch, slots, handover, size).split(tiles)
            if busy_tiles <= split.whole_tiles:  # Idle tiles come last, so they may be all that is split.
                split = StreamKSplit(*tiles, busy_tiles, 0, tiles.steps, 0)
            work = split.blocks(slots), split.longest_steps(slots) * self.block_k, ceil_div(busy_tiles, slots)
            yield Footprint(*block, slots, *work, split.parts(), True, self.synchronous)

    def _stream_k(self, kbatch: int, device: Device, resident: int) -> StreamKScheduler:
        sum_bytes = self.block_m * self.block_n * 4
        # Posting a partial sum, and one step of the main loop, in microseconds on an H100.
        posting = 3 + sum_bytes / 50e3
        step = self.block_n // TILE_N * self.k_tiles * max(0.17, 0.1 + self.block_m / 500)
        return StreamKScheduler(
            kbatch,
            slots=resident * device.sm_count,
            handover=posting / (step * resident),
            partial_bytes=sum_bytes + self.warpgroups * 4 * FLAG_BYTES,
        )

    def compile(self, key: K, device: Device) -> None:
        self.cubin(key, device)
        for kernel in self.binding.auxiliaries(key):
            kernel.cubin(device)

    def cubin(self, key: K, device: Device) -> bytes:
        return _build(self, key, device)

    def load(self, problem: Problem[K], kbatch: int, device: torch.device) -> None:
        from gemmtune.kernels.cuda import driver

        key = problem.key
        driver.load(self.cubin(key, devices.describe(device)), ENTRY, self.shared_bytes(key), device.index)

    def launch_spec(self, problem: Problem[K], kbatch: int, operands: Operands, device: Device) -> LaunchSpec:
        """Reads only the operands' sizes and strides, and needs no GPU."""
        key, scheduler = problem.key, self.scheduler(problem.key, kbatch, device)
        tiles = self.tiles(key, self.binding.max_m_blocks(problem, self.block_m))
        visitor = self.binding.argument(problem, operands, MainLoop(self.block_m, self.block_k, self.activations))
        argument = Argument.of({**visitor, "scheduler": scheduler.split(tiles)._asdict()})
        cubin = self.cubin(key, device)
        return LaunchSpec(cubin, ENTRY, self.threads, self.shared_bytes(key), scheduler, tiles, argument)

    def bind(self, problem: Problem[K], kbatch: int, operands: Operands) -> Launch:
        from gemmtune.kernels.cuda import driver, launcher

        device, index = devices.describe(operands[0].device), operands[0].device.index

        def bind_arranged(arranged: Operands) -> Launch:
            spec = self.launch_spec(problem, kbatch, arranged, device)
            kernel, cluster = (spec.cubin, spec.entry, spec.threads, spec.shared_bytes), spec.grid.cluster
            if cluster > 1 and (limit := driver.max_cluster(*kernel, index)) < cluster:
                if problem.key.batch_invariant:  # Fewer parts would be another order of summation.
                    raise CompileError(f"this GPU runs clusters of at most {limit} such blocks")
                spec = self.launch_spec(problem, limit, arranged, device)  # KBatch is only an upper limit.
            return launcher.launcher(spec, index)

        return with_layouts(self.binding.layouts(problem.key), operands, bind_arranged)


@functools.lru_cache(maxsize=4096)  # A search asks at every M.
def cached_occupancy(instance: NvrtcInstance[Any], key: Key, device: Device) -> int:
    return instance.occupancy(key, device)


@functools.lru_cache(maxsize=4096)
def _build(instance: NvrtcInstance[Any], key: Key, device: Device) -> bytes:
    header = compiler.defines(instance.constants(key, device))
    return compiler.build(instance.source, header, compiler.target(device) or device.arch)
