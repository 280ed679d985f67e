"""What fits on one SM."""

import functools

from gemmtune.kernels.core.problem import Device

_RESERVED_BYTES = 1024  # of shared memory, for each block
REGISTERS_A_LANE = 512  # in each of an SM's four partitions
MAX_REGISTERS = 255
# A cluster must lie in one GPC. These sizes give the cluster counts that the driver reports for an H100 SXM; its
# other 8 SMs serve only clusters of one or two.
_H100_GPC_SIZES, _H100_SMS = (8, 16, 16, 16, 16, 16, 18, 18), 132


def shared_bytes(device: Device) -> int:
    kilobytes = {80: 164, 87: 164, 90: 228, 100: 228, 103: 228, 110: 228}.get(device.capability, 100)
    return kilobytes * 1024


def resident_blocks(device: Device, warps: int, registers: int, shared: int) -> int:
    """The blocks of this size that an SM holds at once; 0 if none fits."""
    warps_that_fit = min(48, 4 * (REGISTERS_A_LANE // (registers + -registers % 8)))
    by_registers = warps_that_fit // warps if registers <= MAX_REGISTERS else 0
    return min(by_registers, shared_bytes(device) // (shared + _RESERVED_BYTES))


def cluster_slots(device: Device, resident: int, cluster: int) -> int:
    """About how many blocks run at once in clusters of this size."""
    if cluster <= 2:
        return resident * device.sm_count
    clusters = _h100_clusters(resident, cluster)
    return max(1, clusters * device.sm_count // _H100_SMS) * cluster


@functools.cache
def _h100_clusters(resident: int, cluster: int) -> int:
    return sum(size * resident // cluster for size in _H100_GPC_SIZES)
