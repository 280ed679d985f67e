"""The ampere family's instances."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from gemmtune.kernels.core.problem import Device
from gemmtune.kernels.cuda import compiler, limits
from gemmtune.kernels.cuda.launch_spec import Struct
from gemmtune.kernels.families.binding import Binding, Matrix
from gemmtune.kernels.families.instance import Family, K
from gemmtune.kernels.families.nvrtc import NvrtcInstance


@dataclass(frozen=True, eq=False)
class AmpereInstance(NvrtcInstance[K]):
    family: ClassVar[str] = "ampere"
    synchronous: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return f"{super().name}-w{self.warpgroups}-s{self.stages}"

    @property
    def kbatches(self) -> Sequence[int]:
        return (1, 2, 4, 8, 16)

    def summation_order(self, key: K, kbatch: int) -> str | None:
        return "mma" if kbatch == 1 else None  # Where stream-K splits K follows M.

    @property
    def k_tiles(self) -> int:
        return 1

    @property
    def threads(self) -> int:
        return self.warpgroups * 128

    def shared_bytes(self, key: K) -> int:
        return self.pipeline_bytes(key) + self.binding.visitor_bytes(key)

    def occupancy(self, key: K, device: Device) -> int:
        estimate = self.n_fragments * (self.block_m // 2 + 20) + self.block_m // 2 + 80
        registers = min(estimate + self.operation_registers + self.format_registers(key), limits.MAX_REGISTERS)
        return limits.resident_blocks(device, self.threads // 32, registers, self.shared_bytes(key))

    def constants(self, key: K, device: Device) -> dict[str, int | str]:
        return {"TRANSPOSED_X": 0, "RESIDENT": self.occupancy(key, device)} | super().constants(key, device)

    def activations(self, matrix: Matrix) -> Struct:
        return matrix.struct()


# BLOCK_N, warpgroups, stages, BLOCK_Ms
Layouts = Sequence[tuple[int, int, int, tuple[int, ...]]]
PACKED: Layouts = (
    (64, 1, 4, (8, 16, 32)),
    (128, 1, 4, (8, 16, 32)),
    (128, 2, 4, (8, 16, 32)),
    (256, 2, 3, (8, 16, 32, 48, 64, 80, 96)),
    (192, 1, 3, (32, 48, 64)),
    (256, 1, 3, (32, 48)),
    (128, 1, 3, (48, 64)),
    (128, 1, 2, (48, 64, 80)),
    (256, 2, 2, (48, 64)),
    (128, 2, 2, (96, 128)),
)
# A stage of plain weights is half as deep. A transposed tile needs a power of two for BLOCK_M.
PLAIN: Layouts = (
    (64, 1, 4, (8, 16, 32, 64)),
    (64, 1, 8, (8, 16, 32, 64)),
    (128, 1, 4, (8, 16, 32, 64)),
    (128, 2, 3, (16, 32, 64, 128)),
    (128, 2, 6, (8, 16, 32, 64, 128)),
    (256, 2, 4, (32, 64)),
)


def family(binding: Binding[K], depth: int, layouts: Layouts) -> Family:
    """`depth` is that of the operation's weight tiles."""

    def instances() -> Iterator[AmpereInstance[K]]:
        for block_n, warpgroups, stages, block_ms in layouts:
            yield from (AmpereInstance(block_m, block_n, depth, binding, warpgroups, stages) for block_m in block_ms)

    return Family(
        "ampere", 0, lambda device: device.capability >= 80 and compiler.target(device) is not None, instances
    )
