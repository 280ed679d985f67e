"""The least time that a problem can take on a device, from ceilings that are measured there."""

import functools
import statistics
from dataclasses import dataclass
from typing import Self

import torch

from gemmtune.kernels.core.problem import Key, Problem
from gemmtune.tuner.measure import timer
from gemmtune.tuner.measure.floor import read_only

ROUNDS = 5


@dataclass(frozen=True)
class Roofline:
    gb_per_s: float  # of a kernel that only reads
    tflop_per_s: float  # of a large dense product: in fp16 on a GPU, and in fp32 on a CPU

    @classmethod
    def measure(cls, device: torch.device, clock: timer.Timer) -> Self:
        caches, side, dtype = (32, 8192, torch.float16) if device.type == "cuda" else (4, 512, torch.float32)
        data = torch.ones(caches * clock.cache_bytes // 4, dtype=torch.int32, device=device)
        matrix = torch.randn(side, side, dtype=dtype, device=device)
        calls = functools.partial(read_only, data), functools.partial(torch.mm, matrix, matrix.T)
        for call in calls:
            call()
        read_us, product_us = map(statistics.median, timer.interleave(clock, [[call] for call in calls], ROUNDS))
        return cls(data.nbytes / read_us / 1e3, 2 * side**3 / product_us / 1e6)

    def time_us(self, problem: Problem[Key]) -> float:
        """The weights' bytes or the arithmetic, whichever takes longer. A launch counts as free."""
        key, m = problem.key, problem.m
        rate = self.tflop_per_s * (2 if key.fields.get("activations") == "fp8" else 1)  # as tensor cores are built
        return max(key.read_bytes(m) / self.gb_per_s / 1e3, key.flops(m) / rate / 1e6)
