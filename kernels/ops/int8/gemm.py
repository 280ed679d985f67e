"""`int8_gemm`."""

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Config
from gemmtune.kernels.formats.int8.packing import Int8Weight
from gemmtune.kernels.ops.packed.gemm import custom_op, gemm

_op = custom_op(Int8Weight)


def int8_gemm(
    x: torch.Tensor,
    w: Int8Weight,
    bias: torch.Tensor | None = None,
    *,
    out: torch.Tensor | None = None,
    config: Config | None = None,
) -> torch.Tensor:
    """`int4_gemm` for 8-bit weights."""
    if type(w) is not Int8Weight:
        raise InputError(f"w must come from pack_int8 or quantize_int8, not be a {type(w).__name__}")
    return gemm(_op, x, w, bias, out, config)
