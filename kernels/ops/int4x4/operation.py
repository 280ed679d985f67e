"""The int4x4 operation, as the tuner sees it."""

from gemmtune.kernels.families import ampere, cpu
from gemmtune.kernels.families.binding import Tile
from gemmtune.kernels.ops.int4x4.launch import Int4x4Binding, on_cpu
from gemmtune.kernels.ops.int4x4.workload import Int4x4Workload, peers
from gemmtune.kernels.ops.operation import Operation

# Nothing here is transposed, so BLOCK_M may be any multiple of 16. Wider warps widen fewer nibbles for each MMA.
_LAYOUTS = (
    *ampere.PLAIN,
    (128, 1, 4, (48, 80, 96)),
    (128, 1, 3, (112,)),
    (192, 1, 3, (32, 48, 64, 80)),
    (256, 2, 4, (48, 80, 96, 112, 128)),
)
_FAMILIES = ampere.family(Int4x4Binding(), (Tile.plain(4).depth, _LAYOUTS)), cpu.family(on_cpu)

OPERATION = Operation(_FAMILIES, Int4x4Workload, peers)
