"""Turns codes, or real values, into packed weights."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import PER_CHANNEL, TILE_N, DenseKey
from gemmtune.kernels.formats.packed.layout import pack_tiles, scale_dtype
from gemmtune.kernels.formats.packed.weight import PackedWeight, packed_key
from gemmtune.kernels.formats.tensors import TORCH_DTYPES, dtype_name, holds_integers, require_values

# Rounding takes about 25 times the memory of what it packs, so it goes in this many slices, unless they would be tiny.
SLICES, MIN_SLICE_VALUES = 32, 1 << 18

W = TypeVar("W", bound=PackedWeight)
Index = tuple[int | slice, ...]


def pack(
    format: str, q: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, dtype: torch.dtype | None = None
) -> tuple[torch.Tensor, DenseKey]:
    """What `PackedWeight.of` takes. `dtype` is the activations', and by default that of the scales."""
    require_matrix(q, "q")
    require_matrix(scales, "scales")
    if zeros is not None:
        require_values(zeros, "zeros")
    (n, k), groups = q.shape[-2:], scales.shape[-1]
    if scales.shape[:-1] != q.shape[:-1] or k % groups:
        raise InputError(f"scales must be [N, K / group size] for q of {list(q.shape)}, not {list(scales.shape)}")
    if zeros is not None and zeros.shape != scales.shape:
        raise InputError(f"zeros must have the shape of scales, {list(scales.shape)}, not {list(zeros.shape)}")
    dtype_name(dtype := dtype or scales.dtype, "scales")
    key = packed_key(format, n, k, dtype, PER_CHANNEL if groups == 1 else k // groups, zeros is not None)
    if scales.dtype != scale_dtype(key):
        raise InputError(f"scales must be {scale_dtype(key)} for {key}, not {scales.dtype}")
    for name, tensor in (("q", q), ("scales", scales), ("zeros", zeros)):
        if tensor is not None and tensor.device != q.device:
            raise InputError(f"q is on {q.device} but {name} is on {tensor.device}")
        if tensor is not None and name != "scales" and not holds_integers(tensor, 0, key.largest_code):
            raise InputError(f"{name} must hold integers from 0 to {key.largest_code}")
    _require_finite_weights(scales, key)
    return in_slices(q, key, lambda at: pack_tiles(q[at], scales[at], None if zeros is None else zeros[at], key)), key


def quantize(format: str, weight: torch.Tensor, group_size: int, zero_points: bool) -> tuple[torch.Tensor, DenseKey]:
    """Rounds to nearest, for a format whose codes are consecutive integers."""
    require_matrix(weight, "weight")
    dtype_name(weight.dtype, "weight")
    n, k = weight.shape[-2:]
    key = packed_key(format, n, k, weight.dtype, group_size, zero_points)
    return in_slices(weight, key, lambda at: _round_to_nearest(weight[at], key)), key


def convert_scales(w: W, dtype: torch.dtype) -> W:
    """The same codes for activations of `dtype`. Scales of the activations' dtype are rounded to it."""
    if dtype == w.dtype:
        return w
    key = replace(w.key, dtype=dtype_name(dtype, "dtype"))
    if key.format.has_row_scales:  # No kernel forms such a weight in 16 bits, so none can overflow.
        return replace(w, dtype=dtype)
    scales = w.data[..., key.scale_span].view(scale_dtype(w.key)).to(scale_dtype(key))
    if not scales.is_meta:
        _require_finite_weights(scales, key)
    data = w.data.clone()
    data[..., key.scale_span] = scales.view(torch.uint8)
    return replace(w, data=data, dtype=dtype)


def in_slices(source: torch.Tensor, key: DenseKey, tiles_of: Callable[[Index], torch.Tensor]) -> torch.Tensor:
    """Packs a few rows of tiles at a time, of one expert at a time."""
    experts = source.shape[:-2]
    data = source.new_empty(*experts, *key.packed_shape, dtype=torch.uint8)
    step = max(1, max(source.shape[:-1].numel() * key.k // SLICES, MIN_SLICE_VALUES) // (TILE_N * key.k))
    for *expert, first in itertools.product(*map(range, experts), range(0, key.n_tiles, step)):
        rows = slice(first * TILE_N, (first + step) * TILE_N)
        data[tuple(expert)][first : first + step] = tiles_of((*expert, rows))
    return data


def _round_to_nearest(weight: torch.Tensor, key: DenseKey) -> torch.Tensor:
    groups, top = weight.detach().float().reshape(len(weight), key.row_groups, -1), key.largest_code
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    if not (low + high).isfinite().all():
        raise InputError("weight holds NaN or infinity")
    middle = (top + 1) // 2
    step = (high - low) / top if key.zero_points else torch.maximum(-low / middle, high / (top - middle))
    _require_finite_weights(scales := step.to(weight.dtype), key)
    divisor = torch.where(scales == 0, 1, scales.float())
    zeros = (-low / divisor).round().clamp(0, top) if key.zero_points else torch.full_like(low, middle)
    q = groups.div_(divisor).round_().add_(zeros).clamp_(0, top).flatten(1)
    return pack_tiles(q, scales.squeeze(2), zeros.squeeze(2) if key.zero_points else None, key)


def give_finite_weights(scales: torch.Tensor, key: DenseKey) -> torch.Tensor:
    """A kernel may form any code's value, padding included, and infinity times a zero activation is NaN."""
    values = key.format.decode(torch.arange(key.largest_code + 1, dtype=torch.uint8, device="cpu"))
    largest = values.max() - values.min() if key.zero_points else values.abs().max()
    return (scales.to(TORCH_DTYPES[key.dtype]) * largest.item()).isfinite()


def _require_finite_weights(scales: torch.Tensor, key: DenseKey) -> None:
    if not give_finite_weights(scales, key).all():
        raise InputError(f"scales holds NaN, infinity, or a value so large that a weight would overflow {key.dtype}")


def require_matrix(tensor: torch.Tensor, name: str) -> None:
    require_values(tensor, name)
    if tensor.dim() not in (2, 3) or tensor.numel() == 0:
        raise InputError(f"{name} must be a matrix that is not empty, or a stack of them, not {list(tensor.shape)}")
