"""The int4 format."""

from pathlib import Path

from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.core.weight_format import CudaType, WeightFormat

# nibble [load 2][quarter 4][pair 8][quad 4][mma 4][next k 2][far k 2][next n 2]
INT4 = WeightFormat(
    bits=4,
    code_order=(0, 4, 5, 1, 2, 8, 6, 9, 7, 3),
    decode=lambda codes: codes.float().sub_(8),
    decoder=CudaType("Int4Decoder", Path(__file__).with_name("decoder.cuh")),
    has_zero_points=True,
    fp8_decoder=CudaType("Int4Fp8Decoder", Path(__file__).with_name("fp8_decoder.cuh")),
)


class Int4Key(DenseKey):
    op, format = "int4", INT4
