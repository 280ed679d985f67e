"""4-bit weights."""

from dataclasses import dataclass

import torch

from gemmtune.kernels.formats.packed import packing
from gemmtune.kernels.formats.packed.weight import PackedWeight

SYMMETRIC_ZERO, MAX_CODE = 8, 15


@dataclass(frozen=True, eq=False)
class Int4Weight(PackedWeight):
    """Packed weights [N, K], or stacked experts [E, N, K], as `pack_int4` and `quantize_int4` return them."""

    format: str = "int4"


# For `torch.load(weights_only=True)`, which knows a class by the name that it was saved under.
torch.serialization.add_safe_globals([Int4Weight, (Int4Weight, "gemmtune.kernels.int4.packing.Int4Weight")])


def pack_int4(q: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None = None) -> Int4Weight:
    """Packs weights whose values are (q - zero) * scale.

    `q` is [N, K] with integers from 0 to 15. `scales` is [N, K / group size], in the activations' dtype. `zeros` has
    the same shape, with integers from 0 to 15; without it, every zero is 8. Stacked experts add an axis in front.
    """
    return Int4Weight.of(*packing.pack("int4", q, scales, zeros))


def quantize_int4(weight: torch.Tensor, group_size: int = 128, *, zero_points: bool = False) -> Int4Weight:
    """Rounds an fp16 or bf16 `weight`, [N, K] or [E, N, K], to the nearest of 16 levels in each group, and packs it."""
    return Int4Weight.of(*packing.quantize("int4", weight, group_size, zero_points))
