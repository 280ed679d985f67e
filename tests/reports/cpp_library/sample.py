"""A table with both families and schedulers, odd sizes, each kind of group, and a name that would break out of C++."""

from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.kernels.core.problem import Config, Device
from gemmtune.kernels.core.table import Entry, Row, Table
from gemmtune.kernels.formats.fp4.format import Mxfp4Key, Nvfp4Key
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.kernels.formats.int8.format import Int8Key
from tests.samples import environment

DEVICE = Device('H100"; ??/\n#error é */ \\', "sm_90", 132)
CLUSTER, STREAM_K, AMPERE = "hopper-16x64x128-w1x2-s8", "hopper-32x128x256-w2x1-s4-stream", "ampere-16x128x128-w2-s4"
PLAIN, ZEROS, INT8 = Int4Key(4096, 8192), Int4Key(131, 416, "bf16", 32, zero_points=True), Int8Key(70, 201)
MXFP4, NVFP4 = Mxfp4Key(70, 2880, "bf16"), Nvfp4Key(131, 208)


def entry(key, *rows, device=DEVICE):
    """Each row is its last M, its instance and its KBatch."""
    firsts = [1, *(last + 1 for last, _, _ in rows[:-1])]
    listed = [Row(first, last, Config(*config), "") for first, (last, *config) in zip(firsts, rows, strict=True)]
    return Entry(environment(device), key, listed)


DENSE = [
    entry(PLAIN, (1, CLUSTER, 8), (16, CLUSTER, 3), (17, AMPERE, 16), (300, STREAM_K, 2), (None, STREAM_K, 8)),
    entry(Int4Key(4096, 256), (7, CLUSTER, 8), (None, AMPERE, 4)),
    entry(Int4Key(512, 16384), (None, STREAM_K, 8)),
    entry(ZEROS, (5, CLUSTER, 2), (None, AMPERE, 2)),
    entry(INT8, (None, CLUSTER, 2)),
    entry(MXFP4, (None, CLUSTER, 2)),
    entry(NVFP4, (None, AMPERE, 2)),
]
TABLE = Table([*DENSE, entry(BatchedKey(8, 8), (None, "torch-bmm", 1))])
