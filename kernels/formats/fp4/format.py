"""The MXFP4 and NVFP4 formats. Their codes are E2M1, and they differ in their scales.

Packing recodes the scales, without loss, as factors of a float32 scale for each row. That brings them into the range
where a decoder needs one multiplication for a pair of weights. decoder.cuh says how.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.core.weight_format import CudaType, ScaleType, WeightFormat
from gemmtune.kernels.formats.int4.format import INT4

if TYPE_CHECKING:
    from torch import Tensor

MAGNITUDES, SIGN_BIT = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0), 8
VALUES = (*MAGNITUDES, *(-each for each in MAGNITUDES))


def _decode(codes: "Tensor") -> "Tensor":
    return codes.new_empty(0).float().new_tensor(VALUES)[codes.int()]


def _format(decoder: str, group_size: int, decode_scales: Callable[["Tensor"], "Tensor"]) -> WeightFormat:
    return WeightFormat(
        bits=4,
        code_order=INT4.code_order,
        decode=_decode,
        decoder=CudaType(decoder, Path(__file__).with_name("decoder.cuh")),
        group_sizes=(group_size,),
        scale_type=ScaleType("uint8", 8, decode_scales),
    )


MXFP4 = replace(
    _format("Mxfp4Decoder", 32, lambda stored: (stored.double() - 253).exp2()),
    fp8_decoder=CudaType("Mxfp4Fp8Decoder", Path(__file__).with_name("fp8_decoder.cuh")),
)
NVFP4 = _format("Nvfp4Decoder", 16, lambda stored: (8 + (stored & 7)) * ((stored >> 3).double() - 32).exp2())


@dataclass(frozen=True)
class Mxfp4Key(DenseKey):
    op, format = "mxfp4", MXFP4
    group_size: int = 32


@dataclass(frozen=True)
class Nvfp4Key(DenseKey):
    op, format = "nvfp4", NVFP4
    group_size: int = 16
