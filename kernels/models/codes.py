"""Quantised weights in no format's layout, and their way into ours."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import PER_CHANNEL, largest_group_in
from gemmtune.kernels.core.problem import ceil_div
from gemmtune.kernels.formats.int4.packing import pack_int4
from gemmtune.kernels.formats.int8.packing import pack_int8
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.models.quantization.scheme import exact_group


@dataclass(frozen=True, eq=False)
class Codes:
    """Weights whose values are (q - zero) * scale."""

    q: torch.Tensor  # [N, K]
    scales: torch.Tensor  # [N, groups]
    zeros: torch.Tensor | None = None  # [N, groups]
    g_idx: torch.Tensor | None = None  # [K]: each input's group, where groups need not be consecutive
    bits: int = 4

    @property
    def is_symmetric(self) -> bool:
        """Zero points are part of a table's key, and cost time. Symmetric checkpoints store them all the same."""
        return self.zeros is None or bool((self.zeros == 1 << self.bits - 1).all())


def pack_codes(codes: Codes, dtype: torch.dtype | None) -> tuple[PackedWeight, torch.Tensor | None]:
    """The packed weights, and the input that each of their columns takes, if that is not simply its own."""
    return _pack(codes, dtype, not codes.is_symmetric)


def pack_experts(experts: Sequence[Codes], dtype: torch.dtype | None) -> tuple[PackedWeight, torch.Tensor | None]:
    """`pack_codes` for a stack: weights [E, N, K], and an order [E, K]."""
    _require_alike(experts, "the experts")
    zero_points = not all(each.is_symmetric for each in experts)
    weights, orders = zip(*(_pack(each, dtype, zero_points) for each in experts), strict=True)
    w = replace(weights[0], data=torch.stack([each.data for each in weights]))
    if all(each is None for each in orders):
        return w, None
    return w, torch.stack([torch.arange(w.k, device=w.device) if each is None else each for each in orders])


def fuse(parts: Sequence[Codes]) -> Codes:
    """Layers with the same input, such as an expert's gate and up, as one."""
    _require_alike(parts, "gate and up")
    first = parts[0]
    if first.g_idx is not None and not all(
        each.g_idx is not None and torch.equal(each.g_idx, first.g_idx) for each in parts
    ):
        raise InputError("gate and up differ in g_idx, so they cannot share a GEMM; quantise without act-order")
    zeros = None if first.zeros is None else torch.cat([each.zeros for each in parts if each.zeros is not None])
    q, scales = torch.cat([each.q for each in parts]), torch.cat([each.scales for each in parts])
    return replace(first, q=q, scales=scales, zeros=zeros)


def regrouped(codes: Codes, size: int) -> Codes:
    """The same values in even groups, where the last of the checkpoint's groups of `size` is short.

    The scales alone cannot tell: a short group can leave as many as even groups of another size would.
    """
    k = codes.q.shape[1]
    if size <= 0 or k <= size or k % size == 0 or codes.scales.shape[1] != ceil_div(k, size):
        return codes
    served, inputs = exact_group(size, k), torch.arange(k, device=codes.q.device)
    g_idx = inputs // size if codes.g_idx is None else codes.g_idx.to(inputs)
    if served is None or not torch.equal(g_idx.sort().values, inputs // size):
        raise InputError(f"group size {size} makes uneven groups of K={k}; quantise with one that divides K")
    sources = inputs[::served] // size
    zeros = None if codes.zeros is None else codes.zeros[:, sources]
    return Codes(codes.q, codes.scales[:, sources], zeros, g_idx.argsort(stable=True).argsort() // served, codes.bits)


def _require_alike(parts: Sequence[Codes], what: str) -> None:
    if (
        len({(each.bits, each.q.shape, each.scales.shape, each.zeros is None, each.g_idx is None) for each in parts})
        > 1
    ):
        raise InputError(f"{what} differ in size, bits, groups or zero points; quantise them alike")


def _pack(codes: Codes, dtype: torch.dtype | None, zero_points: bool) -> tuple[PackedWeight, torch.Tensor | None]:
    if zero_points and codes.bits == 8:
        raise InputError("there is no kernel for 8-bit weights with zero points; quantise them symmetrically")
    k, groups = codes.q.shape[1], codes.scales.shape[1]
    order = None if codes.g_idx is None else _sorting(codes.g_idx.to(codes.q.device), k, groups)
    repeats = _repeats(k, groups)
    zeros = codes.zeros.repeat_interleave(repeats, 1) if zero_points and codes.zeros is not None else None
    q = codes.q if order is None else codes.q[:, order]
    scales = codes.scales.to(dtype or codes.scales.dtype).repeat_interleave(repeats, 1)
    return pack_int8(q, scales) if codes.bits == 8 else pack_int4(q, scales, zeros), order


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
