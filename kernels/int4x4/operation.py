"""The int4x4 operation, as the tuner sees it."""

from gemmtune.kernels.families import ampere, cpu
from gemmtune.kernels.families.binding import Tile
from gemmtune.kernels.int4x4.launch import Int4x4Binding, on_cpu
from gemmtune.kernels.int4x4.workload import Int4x4Workload, peers
from gemmtune.kernels.operation import Operation

_FAMILIES = ampere.family(Int4x4Binding(), (Tile.plain(4).depth, ampere.PLAIN)), cpu.family(on_cpu)

OPERATION = Operation(_FAMILIES, Int4x4Workload, peers)
