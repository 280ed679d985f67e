"""The batched operation, as the tuner sees it."""

from gemmtune.kernels.core.problem import Config
from gemmtune.kernels.families import ampere
from gemmtune.kernels.families.binding import Tile
from gemmtune.kernels.families.instance import Family
from gemmtune.kernels.ops.batched.launch import BatchedBinding, TorchInstance
from gemmtune.kernels.ops.batched.workload import BatchedWorkload, peers
from gemmtune.kernels.ops.operation import Operation

_BMM = TorchInstance(64, 64, 64)
_FAMILIES = (
    ampere.family(BatchedBinding(), (Tile.plain(16).depth, ampere.PLAIN)),
    Family(_BMM.family, 0, lambda device: True, lambda: [_BMM]),
)

OPERATION = Operation(_FAMILIES, BatchedWorkload, peers, default=Config(_BMM.name))
