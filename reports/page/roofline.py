"""A shape's roofline, from the baselines that were raced beside its rows. ckProfiler races none."""

import statistics
from dataclasses import dataclass

from gemmtune.kernels.core.problem import Key
from gemmtune.kernels.core.table import Entry
from gemmtune.reports.history import timings

# Where a problem is memory-bound the baseline only reads the weights; elsewhere it is a library GEMM.
COMPUTE_BOUND_M = 512  # Below this the library GEMM waits for its weights, and understates the device.
# So it does where the rows are shared out among many weights. This is what 16-bit weights give at COMPUTE_BOUND_M.
COMPUTE_BOUND_FLOPS_PER_BYTE = 512


@dataclass(frozen=True)
class Roofline:
    """Either rate is None where no row was measured at an M that shows it."""

    key: Key
    bytes_per_us: float | None
    flops_per_us: float | None

    def time_us(self, m: int) -> float:
        memory = self.key.traffic_bytes(m) / self.bytes_per_us if self.bytes_per_us else 0
        return max(memory, self.key.flops(m) / self.flops_per_us if self.flops_per_us else 0)


def roofline(entry: Entry) -> Roofline | None:
    key, raced = entry.key, [at for at in timings(entry) if at.anchor_us > 0]
    reads = [key.read_bytes(at.measured_m) / at.anchor_us for at in raced if key.is_memory_bound(at.measured_m)]
    rates = [key.flops(at.measured_m) / at.anchor_us for at in raced if _is_compute_bound(key, at.measured_m)]
    if not reads and not rates:
        return None
    # The reads repeat one measurement. The GEMMs differ, and only the best of them fills the device.
    return Roofline(key, statistics.median(reads) if reads else None, max(rates, default=None))


def _is_compute_bound(key: Key, m: int) -> bool:
    return (
        not key.is_memory_bound(m)
        and m >= COMPUTE_BOUND_M
        and key.flops(m) >= COMPUTE_BOUND_FLOPS_PER_BYTE * key.weight_bytes()
    )
