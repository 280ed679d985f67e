"""The grouped operation, as the tuner sees it."""

from gemmtune.kernels.families import ampere, cpu, hopper
from gemmtune.kernels.families.binding import Tile
from gemmtune.kernels.grouped.key import MOST_EXPERTS, GroupedKey
from gemmtune.kernels.grouped.launch import GroupedBinding, on_cpu
from gemmtune.kernels.grouped.peers import peers
from gemmtune.kernels.grouped.workload import GroupedWorkload
from gemmtune.kernels.operation import Operation
from gemmtune.kernels.packed.key import TILE_K, TILE_N

_BINDING = GroupedBinding()
_FAMILIES = (
    hopper.family(_BINDING, GroupedKey(TILE_N, TILE_K, group_size=32, zero_points=True, experts=MOST_EXPERTS)),
    ampere.family(_BINDING, (TILE_K, ampere.PACKED), (Tile.plain(16).depth, ampere.PLAIN)),
    cpu.family(on_cpu),
)

OPERATION = Operation(_FAMILIES, GroupedWorkload, peers)
