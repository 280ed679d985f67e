"""The hopper family's instances."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from gemmtune.kernels.core.keys.dense import TILE_K
from gemmtune.kernels.core.problem import Device, Problem, ceil_div
from gemmtune.kernels.cuda import compiler, limits
from gemmtune.kernels.cuda.launch_spec import TensorMap
from gemmtune.kernels.cuda.scheduler import ClusterScheduler, Scheduler, SerialScheduler, Tiles
from gemmtune.kernels.families.binding import Binding, Matrix
from gemmtune.kernels.families.instance import Family, Footprint, K
from gemmtune.kernels.families.nvrtc import NvrtcInstance, cached_occupancy

MAX_CLUSTER, UNIT_BYTES = 8, 512
PRODUCER_REGISTERS = 32
MAX_ROWS_A_WARP = 32  # that one warp gathers alone
_CLUSTER_SIZES = (1, 2, 3, 4, 5, 6, MAX_CLUSTER)


@dataclass(frozen=True, eq=False)
class HopperInstance(NvrtcInstance[K]):
    family: ClassVar[str] = "hopper"
    synchronous: ClassVar[bool] = False
    k_slices: int
    stream_k: bool  # a persistent grid, in place of a cluster of KBatch blocks for each tile

    @functools.cached_property
    def name(self) -> str:
        return f"{super().name}-w{self.warpgroups}x{self.k_slices}-s{self.stages}" + "-stream" * self.stream_k

    @property
    def kbatches(self) -> Sequence[int]:
        return (1, 2, 8) if self.stream_k else _CLUSTER_SIZES

    def summation_order(self, key: K, kbatch: int) -> str | None:
        if self.k_slices > 1 or (self.stream_k and kbatch > 1):  # Where stream-K splits K follows M.
            return None
        return _order_of_parts(key.k, self.block_k, kbatch)

    @property
    def k_tiles(self) -> int:
        return self.block_k // TILE_K

    @property
    def consumers(self) -> int:
        """The warpgroups that multiply."""
        return self.warpgroups * self.k_slices

    @property
    def accumulators(self) -> int:
        """The copies of its tile of sums that a consumer holds."""
        return self.binding.accumulators

    @functools.cached_property
    def registers(self) -> int:
        """About what ptxas needs for a consumer if it is not to serialise wgmma."""
        accumulators, operands_and_codes = self.accumulators * self.block_m // 2, 30
        second_tile = 24 if self.block_k > TILE_K else 0
        rest = second_tile + (34 if self.stream_k else 28) + self.operation_registers
        return self.n_fragments * (accumulators + operands_and_codes) + rest

    @property
    def even_registers(self) -> int:
        """What each thread gets if the producer has as many as a consumer."""
        return min(248, limits.REGISTERS_A_LANE // (self.consumers + 1) // 8 * 8)

    @property
    def max_registers(self) -> int:
        """What a consumer gets once the producer has given up all that it can."""
        pool = self.even_registers * (self.consumers + 1)
        return min(248, (pool - PRODUCER_REGISTERS) // self.consumers // 8 * 8)

    @property
    def moves_registers(self) -> bool:
        headroom = 8 if self.stream_k and self.consumers == 4 else self.binding.headroom  # Gains would spill there.
        return self.registers + headroom >= self.even_registers < self.max_registers

    @functools.cached_property
    def threads(self) -> int:
        gather_warps = (1 if self.block_m <= MAX_ROWS_A_WARP else 3) * self.binding.gathers
        # Only a whole warpgroup can give up registers.
        return self.consumers * 128 + (128 if self.moves_registers else 32 + gather_warps * 32)

    def shared_bytes(self, key: K) -> int:
        reused = max(self.pipeline_bytes(key), 0 if self.stream_k else self._cluster_sum_bytes)
        return reused + self.binding.visitor_bytes(key) + (2 * self.stages + 1) * 8

    @property
    def _cluster_sum_bytes(self) -> int:
        """As cluster_sum.cuh lays out its buffer. Dealing the units to the blocks rounds up by at most one for each."""
        units = ceil_div(self.block_m // 8 * self.n_fragments, self.k_slices) * self.consumers * 4
        return (units * self.k_slices * (self.k_slices > 1) + units + MAX_CLUSTER) * UNIT_BYTES

    def occupancy(self, key: K, device: Device) -> int:
        registers = min(self.registers + self.format_registers(key), self.even_registers)
        return limits.resident_blocks(device, self.threads // 32, registers, self.shared_bytes(key))

    def constants(self, key: K, device: Device) -> dict[str, int | str]:
        count = self.block_m // 2
        d, a = (", ".join(f"%{i}" for i in numbers) for numbers in (range(count), range(count, count + 4)))
        return super().constants(key, device) | {
            "K_SLICES": self.k_slices,
            "STREAM_K": int(self.stream_k),
            "SERIAL": 0,
            "SHARED_BYTES": self.shared_bytes(key),
            "PRODUCER_REGISTERS": PRODUCER_REGISTERS,
            "CONSUMER_REGISTERS": self.max_registers if self.moves_registers else 0,
            "WGMMA_SHAPE": f'"m64n{self.block_m}"',
            "WGMMA_OPERANDS": f'"{{{d}}}, {{{a}}}, %{count + 4}"',
            "WGMMA_ADDS": f'"%{count + 5}"',
            "WGMMA_OUTPUTS(d)": ", ".join(f'"+f"(d[{i}])' for i in range(count)),
        }

    def scheduler(self, key: K, kbatch: int, device: Device) -> Scheduler[Any]:
        if self.stream_k:
            return super().scheduler(key, kbatch, device)
        return ClusterScheduler(kbatch, one_row=self.binding.several_problems)

    def footprints(self, problem: Problem[K], kbatches: Sequence[int], device: Device) -> Iterator[Footprint]:
        if self.stream_k:
            yield from super().footprints(problem, kbatches, device)
            return
        key, resident = problem.key, cached_occupancy(self, problem.key, device)
        block = self.block_m, self.block_n, self.block_k, self.stages, self.consumers * 4, self.k_slices, resident
        m_blocks, n_blocks, steps = self.tiles(key, key.m_blocks(problem.m, self.block_m))
        for parts in (min(kbatch, steps) for kbatch in kbatches):
            slots, depth = limits.cluster_slots(device, resident, parts), ceil_div(steps, parts) * self.block_k
            yield Footprint(*block, slots, m_blocks * n_blocks * parts, depth, 1, parts, False, self.synchronous)

    def activations(self, matrix: Matrix) -> TensorMap:
        return TensorMap(matrix.operand, self.block_m, *matrix[1:])


@dataclass(frozen=True, eq=False)
class SerialInstance(HopperInstance[K]):
    """Gives the bits of a cluster of KBatch blocks at an M where that many blocks for a tile would be slow."""

    serial: bool = True

    @property
    def only_for_invariance(self) -> bool:
        return True

    @functools.cached_property
    def name(self) -> str:
        return super().name.removesuffix("-stream") + "-serial"

    @property
    def kbatches(self) -> Sequence[int]:
        return _CLUSTER_SIZES[1:]

    def summation_order(self, key: K, kbatch: int) -> str | None:
        return _order_of_parts(key.k, self.block_k, kbatch)

    @property
    def accumulators(self) -> int:
        return super().accumulators + 1

    def constants(self, key: K, device: Device) -> dict[str, int | str]:
        return super().constants(key, device) | {"SERIAL": 1}

    def scheduler(self, key: K, kbatch: int, device: Device) -> Scheduler[Any]:
        return SerialScheduler(kbatch, self.occupancy(key, device) * device.sm_count)

    def footprints(self, problem: Problem[K], kbatches: Sequence[int], device: Device) -> Iterator[Footprint]:
        """Each part drains the tensor cores, as the end of a tile does."""
        (whole,), steps = super().footprints(problem, [1], device), ceil_div(problem.key.k, self.block_k)
        return (whole._replace(tiles=whole.tiles * min(kbatch, steps)) for kbatch in kbatches)


@functools.lru_cache(maxsize=4096)
def _order_of_parts(k: int, block_k: int, kbatch: int) -> str:
    """The weight tiles in each part of K, such as wgmma-22+21+21. The parts' sums are added from left to right."""
    split = ClusterScheduler(kbatch, one_row=False).split(Tiles(1, 1, ceil_div(k, block_k)))
    ends = itertools.accumulate(split.steps + (part < split.longer_parts) for part in range(split.kbatch))
    edges = 0, *(ceil_div(min(end * block_k, k), TILE_K) for end in ends)
    return "wgmma-" + "+".join(str(end - start) for start, end in itertools.pairwise(edges))


_BLOCK_MS = (8, 16, 24, 32, *range(48, 257, 16))
# BLOCK_N, BLOCK_K, warpgroups, k_slices, most stages, stream-K, the range of BLOCK_M where it can win
_Layout = tuple[int, int, int, int, int, bool, tuple[int, int]]
_LAYOUTS = (
    (64, 128, 1, 1, 4, False, (8, 128)),
    (64, 256, 1, 1, 4, False, (8, 64)),
    (64, 128, 1, 2, 8, False, (8, 192)),
    (64, 256, 1, 2, 8, False, (8, 48)),
    (64, 128, 1, 4, 16, False, (8, 48)),
    (128, 128, 1, 1, 4, False, (8, 64)),
    (128, 128, 2, 1, 4, False, (8, 64)),
    (128, 128, 2, 1, 6, False, (48, 256)),
    (128, 256, 2, 1, 4, False, (8, 96)),
    (128, 128, 2, 2, 8, False, (8, 96)),
    (192, 128, 3, 1, 6, False, (8, 192)),
    (192, 256, 3, 1, 4, False, (8, 96)),
    (256, 128, 4, 1, 5, False, (8, 96)),
    (256, 128, 2, 1, 5, False, (48, 128)),
    (320, 128, 5, 1, 5, False, (8, 48)),
    (128, 256, 2, 1, 4, True, (8, 96)),
    (128, 128, 2, 1, 6, True, (112, 256)),
    (192, 128, 3, 1, 6, True, (48, 176)),
    (256, 128, 4, 1, 5, True, (8, 80)),
    (256, 128, 2, 1, 5, True, (96, 128)),
)
_SERIAL_LAYOUTS = ((128, 128, 2, 1, 6, True, (64, 160)), (192, 128, 3, 1, 6, True, (48, 96)))


def family(binding: Binding[K], largest: K) -> Family:
    """`largest` is the key that takes the most shared memory."""
    hopper = Device("", "sm_90", 1)

    def fitting(kind: type[HopperInstance[K]], layouts: Sequence[_Layout]) -> Iterator[HopperInstance[K]]:
        """Each layout that fits in the registers, with as many of its stages as fit for every key."""
        for block_m, (n, k, warpgroups, k_slices, stages, stream_k, (least, most)) in itertools.product(
            _BLOCK_MS, layouts
        ):
            instance = kind(block_m, n, k, binding, warpgroups, stages, k_slices, stream_k)
            if least <= block_m <= most and instance.registers <= instance.max_registers:
                while instance.why_not(largest, hopper):
                    instance = replace(instance, stages=instance.stages - k_slices)
                if instance.stages >= 2 * k_slices:
                    yield instance

    def instances() -> Iterator[HopperInstance[K]]:
        return itertools.chain(fitting(HopperInstance, _LAYOUTS), fitting(SerialInstance, _SERIAL_LAYOUTS))

    return Family("hopper", 0, lambda device: device.arch == "sm_90" and compiler.target(device) is not None, instances)
