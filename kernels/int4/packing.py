"""The packed weight layout, which every family reads.

Weights are a uint8 tensor [N / 64, K / 128, tile bytes], padded with zero codes and zero scales. A tile is

    | codes: 4096 bytes | scales: [groups][64] of 16 bits | zero points, if any: [groups][64] bytes |

with 4, 2 or 1 groups; a per-channel scale is repeated in each tile of its row. So a tile is one contiguous copy that
brings all that is needed to dequantise it. The codes are nibbles, low one first, in MMA-fragment order:

    nibble [half 2][strip 4][pair 8][quad 4][word 4][next k 2][far k 2][next n 2]
             |       '----- the thread ----'  |      '---- one 32-bit word ----'
             '------- which of 8 MMAs --------'

    n = 16 strip + 2 pair + next n          k = 64 half + 16 word + 8 far k + 2 quad + next k

A thread gets its operands for four MMAs from each 16-byte load, and one mask turns a word into a pair of values.
"""

import functools
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F

from gemmtune.kernels.errors import InputError
from gemmtune.kernels.int4.key import CODE_BYTES, GROUP_SIZES, PER_CHANNEL, TILE_K, TILE_N, Int4Key

LAYOUT_VERSION = 1  # Saved layers record it. Any change to the bytes drawn above needs a new one.
TORCH_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
SYMMETRIC_ZERO = 8
LARGEST_CODE = 15

# The codes as [N, K] have the axes (n tile, strip, pair, next n, k tile, half, word, far k, quad, next k).
_TO_PACKED = (0, 4, 5, 1, 2, 8, 6, 9, 7, 3)
_FROM_PACKED = tuple(_TO_PACKED.index(axis) for axis in range(len(_TO_PACKED)))


@dataclass(frozen=True, eq=False)
class Int4Weight:
    """Packed weights [N, K], as `pack_int4` and `quantize_int4` return them."""

    data: torch.Tensor
    n: int
    k: int
    dtype: torch.dtype  # of the scales, and of the activations that these weights take
    group_size: int  # -1 for one scale a row
    zero_points: bool
    label: str = field(init=False, repr=False)  # the key as text, which is quick to hash

    def __post_init__(self) -> None:
        key, data = self.key, self.data
        if (data.shape, data.dtype) != ((key.n_tiles, key.k_tiles, key.tile_bytes), torch.uint8):
            raise InputError(f"{data.dtype} data of shape {list(data.shape)} is not the packed form of {key}")
        if not data.is_contiguous() or data.storage_offset() % 16:
            raise InputError("packed data must be contiguous and start on 16 bytes; clone it")
        object.__setattr__(self, "label", _label(key))

    @property
    def key(self) -> Int4Key:
        return Int4Key(self.n, self.k, dtype_name(self.dtype, "dtype"), self.group_size, self.zero_points)

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: torch.device | str) -> "Int4Weight":
        return replace(self, data=self.data.to(device))

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The values (q - zero) * scale as [N, K]. They are exact in float32."""
        return dequantize_tiles(self.data, self.key)[: self.n, : self.k].to(dtype or self.dtype)


def pack_int4(q: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None = None) -> Int4Weight:
    """Packs weights whose values are (q - zero) * scale.

    `q` is [N, K] with integers from 0 to 15. `scales` is [N, K / group size], in the activations' dtype. `zeros` has
    the same shape, with integers from 0 to 15; without it, every zero is 8.
    """
    key = _checked_key(q, scales, zeros)
    codes = F.pad(q.to(torch.uint8), (0, -key.k % TILE_K, 0, -key.n % TILE_N))
    codes = codes.reshape(key.n_tiles, 4, 8, 2, key.k_tiles, 2, 4, 2, 4, 2).permute(_TO_PACKED)
    parts = [(codes[..., 0] | codes[..., 1] << 4).flatten(2), _tile_groups(scales.detach(), key)]
    if zeros is not None:
        parts.append(_tile_groups(zeros.to(torch.uint8), key))
    return Int4Weight(torch.cat(parts, 2), key.n, key.k, scales.dtype, key.group_size, key.zero_points)


def quantize_int4(weight: torch.Tensor, group_size: int = 128, *, zero_points: bool = False) -> Int4Weight:
    """Rounds an fp16 or bf16 `weight` [N, K] to the nearest of 16 levels in each group, and packs it."""
    _require_matrix(weight, "weight")
    n, k = weight.shape
    Int4Key(n, k, dtype_name(weight.dtype, "weight"), group_size, zero_points)
    groups = weight.detach().float().reshape(n, -1, k if group_size == PER_CHANNEL else group_size)
    if not groups.isfinite().all():
        raise InputError("weight holds NaN or infinity")
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    if zero_points:
        step = (high - low) / LARGEST_CODE
    else:
        step = torch.maximum(-low / SYMMETRIC_ZERO, high / (LARGEST_CODE - SYMMETRIC_ZERO))
    scales = step.to(weight.dtype)
    divisor = torch.where(scales == 0, 1, scales.float())
    zeros = (-low / divisor).round().clamp(0, LARGEST_CODE) if zero_points else torch.full_like(low, SYMMETRIC_ZERO)
    q = (groups / divisor).round_().add_(zeros).clamp_(0, LARGEST_CODE).to(torch.uint8)
    return pack_int4(q.reshape(n, k), scales.squeeze(2), zeros.squeeze(2) if zero_points else None)


def convert_scales(w: Int4Weight, dtype: torch.dtype) -> Int4Weight:
    """The same codes for activations of `dtype`, to which the scales are rounded."""
    if dtype == w.dtype:
        return w
    key = replace(w.key, dtype=dtype_name(dtype, "dtype"))
    span = slice(CODE_BYTES, CODE_BYTES + key.tile_groups * TILE_N * 2)
    scales = w.data[..., span].view(w.dtype).to(dtype)
    if not scales.is_meta:
        _require_finite_weights(scales, key)
    data = w.data.clone()
    data[..., span] = scales.view(torch.uint8)
    return replace(w, data=data, dtype=dtype)


def dequantize_tiles(tiles: torch.Tensor, key: Int4Key) -> torch.Tensor:
    """Any rectangle of packed tiles, as an exact float32 matrix with its padding."""
    rows, columns, _ = tiles.shape
    scales_end = CODE_BYTES + key.tile_groups * TILE_N * 2

    def by_group(values: torch.Tensor) -> torch.Tensor:
        return values.reshape(rows, columns * key.tile_groups, TILE_N).transpose(1, 2).reshape(rows * TILE_N, -1, 1)

    pairs = tiles[..., :CODE_BYTES]
    codes = torch.stack([pairs & 0xF, pairs >> 4], 3).reshape(rows, columns, 2, 4, 8, 4, 4, 2, 2, 2)
    values = codes.permute(_FROM_PACKED).reshape(rows * TILE_N, columns * key.tile_groups, -1).float()
    values -= by_group(tiles[..., scales_end:]) if key.zero_points else SYMMETRIC_ZERO
    values *= by_group(tiles[..., CODE_BYTES:scales_end].view(TORCH_DTYPES[key.dtype]))
    return values.flatten(1)


def _tile_groups(values: torch.Tensor, key: Int4Key) -> torch.Tensor:
    """[N, groups] as the bytes that end each tile."""
    if key.group_size == PER_CHANNEL:
        values = values.expand(-1, key.k_tiles)
    values = F.pad(values, (0, -values.shape[1] % key.tile_groups, 0, -key.n % TILE_N))
    tiled = values.reshape(key.n_tiles, TILE_N, key.k_tiles, key.tile_groups).permute(0, 2, 3, 1)
    return tiled.contiguous().flatten(2).view(torch.uint8)


def _checked_key(q: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None) -> Int4Key:
    _require_matrix(q, "q")
    _require_matrix(scales, "scales")
    (n, k), groups = q.shape, scales.shape[1]
    if len(scales) != n or k % groups:
        raise InputError(f"scales must be [N, K / group size] for q of {list(q.shape)}, not {list(scales.shape)}")
    if zeros is not None and zeros.shape != scales.shape:
        raise InputError(f"zeros must have the shape of scales, {list(scales.shape)}, not {list(zeros.shape)}")
    for name, tensor in (("scales", scales), ("zeros", zeros)):
        if tensor is not None and tensor.device != q.device:
            raise InputError(f"q is on {q.device} but {name} is on {tensor.device}")
    group_size = PER_CHANNEL if groups == 1 and k not in GROUP_SIZES else k // groups
    key = Int4Key(n, k, dtype_name(scales.dtype, "scales"), group_size, zeros is not None)
    for name, codes in (("q", q), ("zeros", zeros)):
        if codes is not None and not _holds_codes(codes):
            raise InputError(f"{name} must hold integers from 0 to {LARGEST_CODE}")
    _require_finite_weights(scales, key)
    return key


def _require_finite_weights(scales: torch.Tensor, key: Int4Key) -> None:
    # A kernel may form any code's value, padding included, and infinity times a zero activation is NaN.
    if not (scales * (LARGEST_CODE if key.zero_points else SYMMETRIC_ZERO)).isfinite().all():
        raise InputError(f"scales holds NaN, infinity, or a value so large that a weight would overflow {key.dtype}")


@functools.lru_cache(maxsize=4096)
def _label(key: Int4Key) -> str:
    return str(key)


def _holds_codes(values: torch.Tensor) -> bool:
    whole = not values.is_floating_point() or torch.equal(values, values.round())
    return whole and bool(values.min() >= 0) and bool(values.max() <= LARGEST_CODE)


def _require_matrix(tensor: torch.Tensor, name: str) -> None:
    if tensor.dim() != 2 or tensor.numel() == 0:
        raise InputError(f"{name} must be a matrix that is not empty, not of shape {list(tensor.shape)}")


def dtype_name(dtype: torch.dtype, of: str) -> str:
    for name, known in TORCH_DTYPES.items():
        if dtype == known:
            return name
    raise InputError(f"{of} must be float16 or bfloat16, the activations' dtype, not {dtype}")
