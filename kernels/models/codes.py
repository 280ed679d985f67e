"""Quantised weights in no format's layout, and their way into ours."""

from dataclasses import dataclass

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import PER_CHANNEL, largest_group_in
from gemmtune.kernels.formats.int4.packing import SYMMETRIC_ZERO, Int4Weight, pack_int4


@dataclass(frozen=True, eq=False)
class Codes:
    """Weights whose values are (q - zero) * scale."""

    q: torch.Tensor  # [N, K]
    scales: torch.Tensor  # [N, groups]
    zeros: torch.Tensor | None = None  # [N, groups]
    g_idx: torch.Tensor | None = None  # [K]: each input's group, where groups need not be consecutive


def pack_codes(codes: Codes, dtype: torch.dtype | None) -> tuple[Int4Weight, torch.Tensor | None]:
    """The packed weights, and the input that each of their columns takes, if that is not simply its own."""
    k, groups = codes.q.shape[1], codes.scales.shape[1]
    order = None if codes.g_idx is None else _sorting(codes.g_idx.to(codes.q.device), k, groups)
    repeats = _repeats(k, groups)
    zeros = None
    # Zero points are part of a table's key, and cost time. Symmetric checkpoints store them all the same.
    if codes.zeros is not None and (codes.zeros != SYMMETRIC_ZERO).any():
        zeros = codes.zeros.repeat_interleave(repeats, 1)
    q = codes.q if order is None else codes.q[:, order]
    scales = codes.scales.to(dtype or codes.scales.dtype).repeat_interleave(repeats, 1)
    return pack_int4(q, scales, zeros), order


def _sorting(g_idx: torch.Tensor, k: int, groups: int) -> torch.Tensor | None:
    if g_idx.shape != (k,) or g_idx.is_floating_point() or g_idx.min() < 0 or g_idx.max() >= groups:
        raise InputError(f"g_idx must hold {k} integers from 0 to {groups - 1}, the group of each input")
    sizes = g_idx.bincount(minlength=groups)
    if sizes.min() != sizes.max():
        raise InputError(
            f"g_idx makes uneven groups, of {int(sizes.min())} to {int(sizes.max())} inputs; "
            "use a layer that is not split along K, with a group size that divides K"
        )
    return None if (g_idx.diff() >= 0).all() else g_idx.argsort(stable=True)


def _repeats(k: int, groups: int) -> int:
    """Into how many of the kernels' groups each of the checkpoint's is cut."""
    if k % groups:
        raise InputError(f"K={k} makes {groups} uneven groups; quantise with a group size that divides K")
    if groups == 1:
        return 1
    size = k // groups
    served = largest_group_in(size)
    if served == PER_CHANNEL:
        raise InputError(f"there is no kernel for group size {size}; quantise with a multiple of 32, or per channel")
    return size // served
