"""8-bit weights."""

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import PER_CHANNEL
from gemmtune.kernels.formats.int8.format import Int8Key
from gemmtune.kernels.formats.packed import packing
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.formats.tensors import require_values

SIGN_BIT = 0x80


class Int8Weight(PackedWeight):
    """Packed weights [N, K], as `pack_int8` and `quantize_int8` return them."""

    key_type = Int8Key


def pack_int8(q: torch.Tensor, scales: torch.Tensor) -> Int8Weight:
    """Packs weights whose values are q * scale.

    `q` is [N, K]: int8, or uint8 that holds each value plus 128. `scales` is [N] or [N, K / group size], in the
    activations' dtype.
    """
    require_values(scales, "scales")
    if _matrix(q, "q").dtype not in (torch.int8, torch.uint8):
        raise InputError(f"q must be int8, or uint8 that holds each value plus 128, not {q.dtype}")
    codes = q.view(torch.uint8) ^ SIGN_BIT if q.dtype == torch.int8 else q
    return packing.pack(Int8Weight, codes, scales[:, None] if scales.dim() == 1 else scales, None)


def quantize_int8(weight: torch.Tensor, group_size: int = PER_CHANNEL) -> Int8Weight:
    """Rounds an fp16 or bf16 `weight` [N, K] to the nearest of 256 levels in each row or group, and packs it."""
    return packing.quantize(Int8Weight, _matrix(weight, "weight"), group_size, zero_points=False)


def _matrix(tensor: torch.Tensor, name: str) -> torch.Tensor:
    require_values(tensor, name)
    if tensor.dim() != 2:
        raise InputError(f"{name} must be a matrix, not {list(tensor.shape)}; only int4 weights can be stacked")
    return tensor
