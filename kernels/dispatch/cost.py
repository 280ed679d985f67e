"""A cost model: roughly how long a config takes, from its footprint alone."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmtune.kernels.core.problem import Device, Key, Problem
from gemmtune.kernels.families.instance import Footprint

COEFFICIENTS = Path(__file__).with_name("data") / "cost.json"
Array = NDArray[np.float64]


class Launches(NamedTuple):
    """Footprints with their problems, as one array for each field."""

    m: Array
    n: Array
    k: Array
    traffic_bytes: Array
    sm_count: Array
    block_m: Array
    block_n: Array
    block_k: Array
    stages: Array
    warps: Array
    k_slices: Array
    resident: Array
    slots: Array
    blocks: Array
    depth: Array
    tiles: Array
    parts: Array
    persistent: Array
    synchronous: Array

    @staticmethod
    def row(problem: Problem[Key], device: Device, footprint: Sequence[int]) -> tuple[int, ...]:
        key = problem.key
        return (key.rows(problem.m), key.n, key.k, key.traffic_bytes(problem.m), device.sm_count, *footprint)

    @classmethod
    def of(cls, problem: Problem[Key], device: Device, footprints: Sequence[Footprint]) -> "Launches":
        shared = cls.row(problem, device, ())
        return cls.stack([shared + each for each in footprints])

    @classmethod
    def stack(cls, rows: list[tuple[int, ...]]) -> "Launches":
        return cls(*np.array(rows, dtype=np.float64).reshape(-1, len(cls._fields)).T)

    @property
    def waves(self) -> Array:
        return np.ceil(self.blocks / self.slots)

    @property
    def stacked(self) -> Array:
        """The blocks that the busiest SM runs."""
        return np.ceil(self.blocks * self.resident / self.slots)

    @property
    def crowded(self) -> Array:
        """1 where clusters may share SMs, which the hardware fills unevenly."""
        return (1 - self.persistent) * (self.parts > 2) * (self.resident > 1)


@dataclass(frozen=True)
class CostModel:
    """The longest of four limits, plus fixed costs. Times are in microseconds, and a tile is 64 x 128 weights."""

    launch: float = 2.0
    megabyte: float = 0.32  # limit 1: device memory
    tile: float = 0.06  # limit 2: the busiest SM's arithmetic
    tile_token: float = 0.002
    tile_activations: float = 0.0005
    tile_synchronous: float = 1.0
    lone_tile: float = 0.15  # limit 3: one group of warps, which nothing overlaps with
    lone_tile_token: float = 0.002
    latency: float = 0.8  # limit 4: the bytes in flight
    power: float = 0.2  # how much idle SMs speed up the busy ones
    sharpness: float = 4.0  # of the corner between two limits
    wave: float = 0.5
    store: float = 0.02
    split: float = 0.3
    split_tile: float = 0.05
    split_part: float = 0.03
    crowding: float = 0.05
    handover: float = 2.0
    handover_tile: float = 0.05

    @classmethod
    def shipped(cls) -> "CostModel":
        return cls(**json.loads(COEFFICIENTS.read_text()))

    def limits(self, at: Launches) -> Array:
        steps, width = at.depth / 128, at.block_n / 64
        slowdown = 1 + self.tile_synchronous * at.synchronous
        tile = self.tile + at.block_m * (self.tile_token * slowdown + self.tile_activations / width)
        busy = at.m * at.n * at.k / (at.stacked * at.depth * at.block_m * at.block_n * at.sm_count)
        lone_tile = self.lone_tile + at.block_m * self.lone_tile_token * slowdown
        return np.stack(
            [
                at.traffic_bytes / 1e6 * self.megabyte,
                at.stacked * steps * width * tile * busy**self.power,
                at.waves * steps * width / np.ceil(at.warps / 4) * lone_tile,
                at.waves * at.depth / at.block_k / np.maximum(at.stages - at.k_slices, 1) * self.latency,
            ]
        )

    def time_us(self, at: Launches) -> Array:
        outputs = np.minimum(at.block_m, at.m) * at.block_n / 1e3
        summands = at.parts * at.k_slices
        summing = self.split + self.split_tile * outputs + self.split_part * summands
        in_cluster = (1 - at.persistent) * (summands > 1) * summing
        in_memory = at.persistent * (at.parts > 1) * (self.handover + self.handover_tile * outputs * at.parts)
        ends = at.waves * (at.tiles * (self.wave + self.store * outputs) + in_cluster) + in_memory
        crowding = 1 + self.crowding * at.crowded / at.stacked
        loop = np.linalg.norm(self.limits(at), ord=self.sharpness, axis=0) * crowding
        total: Array = self.launch + ends + loop
        return total
