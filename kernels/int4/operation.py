"""The int4 operation, as the tuner sees it."""

from gemmtune.kernels.int4.families import FAMILIES
from gemmtune.kernels.int4.peers import peers
from gemmtune.kernels.int4.workload import Int4Workload
from gemmtune.kernels.operation import Operation

OPERATION = Operation(FAMILIES, Int4Workload, peers)
