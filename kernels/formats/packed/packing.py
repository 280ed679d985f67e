"""Turns codes, or real values, into packed weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import PER_CHANNEL, DenseKey
from gemmtune.kernels.formats.packed.layout import pack_tiles
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.formats.tensors import dtype_name, holds_integers, require_values

W = TypeVar("W", bound=PackedWeight)


def pack(kind: type[W], q: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None) -> W:
    _require_matrix(q, "q")
    _require_matrix(scales, "scales")
    if zeros is not None:
        require_values(zeros, "zeros")
    (n, k), groups = q.shape[-2:], scales.shape[-1]
    if scales.shape[:-1] != q.shape[:-1] or k % groups:
        raise InputError(f"scales must be [N, K / group size] for q of {list(q.shape)}, not {list(scales.shape)}")
    if zeros is not None and zeros.shape != scales.shape:
        raise InputError(f"zeros must have the shape of scales, {list(scales.shape)}, not {list(zeros.shape)}")
    if q.dim() == 3:
        parts = zip(q, scales, [None] * len(q) if zeros is None else zeros, strict=True)
        return _stacked([pack(kind, *part) for part in parts])
    group_size = PER_CHANNEL if groups == 1 else k // groups
    key = kind.key_type(n, k, dtype_name(scales.dtype, "scales"), group_size, zeros is not None)
    for name, tensor in (("q", q), ("scales", scales), ("zeros", zeros)):
        if tensor is not None and tensor.device != q.device:
            raise InputError(f"q is on {q.device} but {name} is on {tensor.device}")
        if tensor is not None and name != "scales" and not holds_integers(tensor, 0, key.largest_code):
            raise InputError(f"{name} must hold integers from 0 to {key.largest_code}")
    _require_finite_weights(scales, key)
    return kind(pack_tiles(q, scales, zeros, key), n, k, scales.dtype, key.group_size, key.zero_points)


def quantize(kind: type[W], weight: torch.Tensor, group_size: int, zero_points: bool) -> W:
    _require_matrix(weight, "weight")
    if weight.dim() == 3:  # One at a time, since the arithmetic takes several times the memory.
        return _stacked([quantize(kind, each, group_size, zero_points) for each in weight])
    n, k = weight.shape
    key = kind.key_type(n, k, dtype_name(weight.dtype, "weight"), group_size, zero_points)
    groups, middle, top = weight.detach().float().reshape(n, key.row_groups, -1), key.symmetric_zero, key.largest_code
    if not groups.isfinite().all():
        raise InputError("weight holds NaN or infinity")
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    step = (high - low) / top if zero_points else torch.maximum(-low / middle, high / (top - middle))
    scales = step.to(weight.dtype)
    divisor = torch.where(scales == 0, 1, scales.float())
    zeros = (-low / divisor).round().clamp(0, top) if zero_points else torch.full_like(low, middle)
    q = (groups / divisor).round_().add_(zeros).clamp_(0, top).to(torch.uint8)
    return pack(kind, q.reshape(n, k), scales.squeeze(2), zeros.squeeze(2) if zero_points else None)


def _stacked(experts: Sequence[W]) -> W:
    return replace(experts[0], data=torch.stack([each.data for each in experts]))


def convert_scales(w: W, dtype: torch.dtype) -> W:
    """The same codes for activations of `dtype`, to which the scales are rounded."""
    if dtype == w.dtype:
        return w
    key = replace(w.key, dtype=dtype_name(dtype, "dtype"))
    scales = w.data[..., key.scale_span].view(w.dtype).to(dtype)
    if not scales.is_meta:
        _require_finite_weights(scales, key)
    data = w.data.clone()
    data[..., key.scale_span] = scales.view(torch.uint8)
    return replace(w, data=data, dtype=dtype)


def _require_finite_weights(scales: torch.Tensor, key: DenseKey) -> None:
    # A kernel may form any code's value, padding included, and infinity times a zero activation is NaN.
    if not (scales * (key.largest_code if key.zero_points else key.symmetric_zero)).isfinite().all():
        raise InputError(f"scales holds NaN, infinity, or a value so large that a weight would overflow {key.dtype}")


def _require_matrix(tensor: torch.Tensor, name: str) -> None:
    require_values(tensor, name)
    if tensor.dim() not in (2, 3) or tensor.numel() == 0:
        raise InputError(f"{name} must be a matrix that is not empty, or a stack of them, not {list(tensor.shape)}")
