"""The int4 operation, as the tuner sees it."""

from pathlib import Path

from gemmtune.kernels.core.keys.dense import TILE_K, TILE_N
from gemmtune.kernels.families import ampere, cpu, hopper
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.kernels.ops.int4 import portable
from gemmtune.kernels.ops.operation import Operation
from gemmtune.kernels.ops.packed.launch import PackedBinding, on_cpu
from gemmtune.kernels.ops.packed.peers import peers
from gemmtune.kernels.ops.packed.workload import PackedWorkload


class Int4Binding(PackedBinding):
    folder = Path(__file__).parent


_BINDING, _LARGEST = Int4Binding(), Int4Key(TILE_N, TILE_K, group_size=32, zero_points=True)
_CUDA = hopper.family(_BINDING, _LARGEST), ampere.family(_BINDING, (TILE_K, ampere.PACKED))

OPERATION = Operation((*_CUDA, portable.FAMILY, cpu.family(on_cpu)), PackedWorkload, peers)
