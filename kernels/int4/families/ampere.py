"""The ampere family: mma.sync and cp.async, for sm_80 and later. The kernel is csrc/ampere.cu."""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from gemmtune.kernels.cuda import compiler, limits
from gemmtune.kernels.family import Family
from gemmtune.kernels.int4.families.nvrtc import NvrtcInstance
from gemmtune.kernels.int4.key import TILE_K, Int4Key
from gemmtune.kernels.problem import Device, Problem

_ACTIVATIONS = struct.Struct("QQQ")


@dataclass(frozen=True)
class AmpereInstance(NvrtcInstance):
    family: ClassVar[str] = "ampere"

    @property
    def name(self) -> str:
        return f"{super().name}-w{self.groups}-s{self.stages}"

    @property
    def kbatches(self) -> Sequence[int]:
        return (1, 2, 4, 8, 16)

    @property
    def threads(self) -> int:
        return self.groups * 128

    def shared_bytes(self, key: Int4Key) -> int:
        return self.ring_bytes(key)

    def resident(self, key: Int4Key, device: Device) -> int:
        estimate = self.strips * (self.block_m // 2 + 20) + self.block_m // 2 + 80 + self.format_registers(key)
        registers = min(estimate, limits.MOST_REGISTERS)
        return limits.resident_blocks(device, self.threads // 32, registers, self.shared_bytes(key))

    def constants(self, key: Int4Key, device: Device) -> dict[str, int | str]:
        return super().constants(key, device) | {"RESIDENT": self.resident(key, device)}

    def describe_activations(self, problem: Problem[Int4Key], index: int) -> Callable[[int, int], bytes]:
        k = problem.key.k
        return lambda address, stride: _ACTIVATIONS.pack(address, stride, k)


_LAYOUTS = (
    # BLOCK_N, groups, stages, BLOCK_Ms
    (64, 1, 4, (8, 16, 32)),
    (128, 1, 4, (8, 16, 32)),
    (128, 2, 4, (8, 16, 32)),
    (256, 2, 3, (8, 16, 32, 48, 64)),
    (128, 1, 3, (48, 64)),
    (128, 1, 2, (48, 64)),
    (256, 2, 2, (48, 64)),
    (128, 2, 2, (96, 128)),
)


def _instances() -> Iterator[AmpereInstance]:
    for block_n, groups, stages, block_ms in _LAYOUTS:
        yield from (AmpereInstance(block_m, block_n, TILE_K, groups, stages) for block_m in block_ms)


FAMILY = Family("ampere", 0, lambda device: device.capability >= 80 and compiler.version() is not None, _instances)
