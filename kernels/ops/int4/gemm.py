"""`int4_gemm`."""

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Config
from gemmtune.kernels.formats.int4.packing import Int4Weight
from gemmtune.kernels.ops.packed.gemm import custom_op, gemm

_op = custom_op(Int4Weight)


def int4_gemm(
    x: torch.Tensor,
    w: Int4Weight,
    bias: torch.Tensor | None = None,
    *,
    out: torch.Tensor | None = None,
    config: Config | None = None,
) -> torch.Tensor:
    """x @ w.T + bias, for x [..., K] and packed weights [N, K]. It is for inference, and has no gradient.

    The result goes into `out`, if given. `config` overrides the tables.
    """
    if type(w) is not Int4Weight:
        raise InputError(f"w must come from pack_int4 or quantize_int4, not be a {type(w).__name__}")
    return gemm(_op, x, w, bias, out, config)
