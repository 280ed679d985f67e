"""The int8 operation, as the tuner sees it."""

from pathlib import Path

from gemmtune.kernels.core.keys.dense import TILE_K, TILE_N
from gemmtune.kernels.families import ampere, cpu, hopper
from gemmtune.kernels.formats.int8.format import Int8Key
from gemmtune.kernels.ops.operation import Operation
from gemmtune.kernels.ops.packed.launch import PackedBinding, on_cpu
from gemmtune.kernels.ops.packed.peers import peers
from gemmtune.kernels.ops.packed.workload import PackedWorkload


class Int8Binding(PackedBinding):
    folder = Path(__file__).parent
    registers_a_tile = 8  # twice the codes


_BINDING, _LARGEST = Int8Binding(), Int8Key(TILE_N, TILE_K, group_size=32)
_CUDA = hopper.family(_BINDING, _LARGEST), ampere.family(_BINDING, (TILE_K, ampere.PACKED))

OPERATION = Operation((*_CUDA, cpu.family(on_cpu)), PackedWorkload, peers)
