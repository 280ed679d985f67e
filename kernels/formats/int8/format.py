"""The int8 format."""

from dataclasses import dataclass
from pathlib import Path

from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.core.weight_format import PER_CHANNEL, CudaType, WeightFormat

# byte [load 4][quarter 4][pair 8][quad 4][mma 2][far k 2][next k 2][next n 2]
INT8 = WeightFormat(
    bits=8,
    code_order=(0, 4, 5, 1, 2, 8, 6, 7, 9, 3),
    decode=lambda codes: codes.float().sub_(128),
    decoder=CudaType("Int8Decoder", Path(__file__).with_name("decoder.cuh")),
    decoder_registers=8,  # twice the codes
)


@dataclass(frozen=True)
class Int8Key(DenseKey):
    op, format = "int8", INT8
    group_size: int = PER_CHANNEL
