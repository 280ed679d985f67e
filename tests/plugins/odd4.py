"""A weight format from outside the package: four bits for the odd numbers from -15 to 15."""

from pathlib import Path

from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.core.weight_format import CudaType, WeightFormat


class Odd4Key(DenseKey):
    op = "odd4"
    format = WeightFormat(
        bits=4,
        code_order=(0, 4, 5, 1, 2, 8, 6, 7, 3, 9),
        decode=lambda codes: 2 * codes.float() - 15,
        decoder=CudaType("Odd4Decoder", Path(__file__).with_suffix(".cuh")),
        group_sizes=(128,),
    )
