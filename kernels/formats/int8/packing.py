"""8-bit weights."""

from dataclasses import dataclass

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import PER_CHANNEL
from gemmtune.kernels.formats.packed import packing
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.formats.tensors import require_values

SIGN_BIT = 0x80


@dataclass(frozen=True, eq=False)
class Int8Weight(PackedWeight):
    """Packed weights [N, K], or stacked experts [E, N, K], as `pack_int8` and `quantize_int8` return them."""

    format: str = "int8"


# For `torch.load(weights_only=True)`, which knows a class by the name that it was saved under.
torch.serialization.add_safe_globals([Int8Weight, (Int8Weight, "gemmtune.kernels.int8.packing.Int8Weight")])


def pack_int8(q: torch.Tensor, scales: torch.Tensor) -> Int8Weight:
    """Packs weights whose values are q * scale.

    `q` is [N, K]: int8, or uint8 that holds each value plus 128. `scales` is [N] or [N, K / group size], in the
    activations' dtype. Stacked experts add an axis in front.
    """
    require_values(q, "q")
    require_values(scales, "scales")
    if q.dtype not in (torch.int8, torch.uint8):
        raise InputError(f"q must be int8, or uint8 that holds each value plus 128, not {q.dtype}")
    codes = q.view(torch.uint8) ^ SIGN_BIT if q.dtype == torch.int8 else q
    return Int8Weight.of(*packing.pack("int8", codes, scales[..., None] if scales.dim() < q.dim() else scales, None))


def quantize_int8(weight: torch.Tensor, group_size: int = PER_CHANNEL) -> Int8Weight:
    """Rounds an fp16 or bf16 `weight`, [N, K] or [E, N, K], to the nearest of 256 levels in each row or group."""
    return Int8Weight.of(*packing.quantize("int8", weight, group_size, zero_points=False))
