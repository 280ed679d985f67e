"""The grouped operation, as the tuner sees it."""

from gemmtune.kernels.core.keys.dense import TILE_K, TILE_N
from gemmtune.kernels.core.keys.grouped import MAX_EXPERTS, GroupedKey
from gemmtune.kernels.families import ampere, cpu, hopper
from gemmtune.kernels.families.binding import Tile
from gemmtune.kernels.ops.grouped.launch import GroupedBinding, on_cpu
from gemmtune.kernels.ops.grouped.peers import peers
from gemmtune.kernels.ops.grouped.workload import GroupedWorkload
from gemmtune.kernels.ops.operation import Operation

_BINDING = GroupedBinding()
_FAMILIES = (
    hopper.family(_BINDING, GroupedKey(TILE_N, TILE_K, group_size=32, zero_points=True, experts=MAX_EXPERTS)),
    ampere.family(_BINDING, (TILE_K, ampere.PACKED), (Tile.plain(16).depth, ampere.PLAIN)),
    cpu.family(on_cpu),
)

OPERATION = Operation(_FAMILIES, GroupedWorkload, peers)
