"""MXFP4 and NVFP4 weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.formats.fp4 import rounding
from gemmtune.kernels.formats.fp4.format import MXFP4, NVFP4
from gemmtune.kernels.formats.fp4.recoding import fp4_tiles
from gemmtune.kernels.formats.packed.packing import Index, in_slices, require_matrix
from gemmtune.kernels.formats.packed.weight import PackedWeight, packed_key
from gemmtune.kernels.formats.tensors import dtype_name, require_values

FORMATS = {"mxfp4": MXFP4, "nvfp4": NVFP4}
_SCALE_FORMATS = {torch.uint8: "mxfp4", torch.float8_e8m0fnu: "mxfp4", torch.float8_e4m3fn: "nvfp4"}


@dataclass(frozen=True, eq=False)
class Fp4Weight(PackedWeight):
    """Packed weights [N, K], or stacked experts [E, N, K], as `pack_fp4` and `quantize_fp4` return them."""


torch.serialization.add_safe_globals([Fp4Weight])  # for `torch.load(weights_only=True)`


def pack_fp4(
    codes: Tensor,
    scales: Tensor,
    tensor_scale: Tensor | float | None = None,
    *,
    format: str | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Fp4Weight:
    """Packs a checkpoint's tensors, for activations of `dtype`. Stacked experts add an axis in front.

    `codes` is uint8 [N, K / 2] with even K in the low nibbles, or the same with an axis for the groups. The type of
    `scales` gives the format, unless that is named: E8M0 or uint8 [N, K / 32] for MXFP4, and E4M3 [N, K / 16] for
    NVFP4. NVFP4's weights are also multiplied by `tensor_scale`: one number, one for each expert, or one for each row.
    """
    require_matrix(scales, "scales")
    require_values(codes, "codes")
    if codes.dtype not in (torch.uint8, torch.float4_e2m1fn_x2):
        raise InputError(f"codes must be uint8, with two codes in a byte, not {codes.dtype}")
    implied = _SCALE_FORMATS.get(scales.dtype)
    if implied is None or (format not in (None, implied) and scales.dtype != torch.uint8):
        raise InputError(f"scales must be uint8, E8M0 for mxfp4 or E4M3 for nvfp4, not {scales.dtype}")
    format = format or implied
    size, (*rows, groups) = _group_size(format), scales.shape
    if list(codes.shape) not in ([*rows, groups * size // 2], [*rows, groups, size // 2]):
        raise InputError(
            f"{format} has a scale for {size} weights, so codes must be {[*rows, groups * size // 2]} for scales of "
            f"{list(scales.shape)}, not {list(codes.shape)}"
        )
    if scales.device != codes.device:
        raise InputError(f"codes is on {codes.device} but scales is on {scales.device}")
    key = packed_key(format, rows[-1], groups * size, dtype, size, False)
    pairs, row_scales = codes.view(torch.uint8).flatten(len(rows)), _by_row(tensor_scale, scales, key)

    def tiles_of(at: Index) -> Tensor:
        unpacked = torch.stack([pairs[at] & 0xF, pairs[at] >> 4], 2).flatten(1)
        return fp4_tiles(unpacked, scales[at].view(torch.uint8), row_scales[at], key)

    return Fp4Weight.of(in_slices(pairs, key, tiles_of), key)


def quantize_fp4(weight: Tensor, format: str = "mxfp4") -> Fp4Weight:
    """Rounds an fp16 or bf16 `weight`, [N, K] or [E, N, K], to "mxfp4" or "nvfp4", and packs it."""
    require_matrix(weight, "weight")
    dtype_name(weight.dtype, "weight")
    n, k = weight.shape[-2:]
    key, weight = packed_key(format, n, k, weight.dtype, _group_size(format), False), weight.detach()
    largest = torch.maximum(weight.amax((-2, -1)), -weight.amin((-2, -1))).float()
    if not largest.isfinite().all():
        raise InputError("weight holds NaN or infinity")
    row_scales = rounding.tensor_scale(largest)[..., None].expand(weight.shape[:-1])

    def tiles_of(at: Index) -> Tensor:
        groups = weight[at].float().unflatten(1, (key.row_groups, -1))
        rounded = rounding.to_mxfp4(groups) if key.format is MXFP4 else rounding.to_nvfp4(groups, row_scales[at])
        return fp4_tiles(*rounded, row_scales[at], key)

    return Fp4Weight.of(in_slices(weight, key, tiles_of), key)


def _group_size(format: str) -> int:
    if format not in FORMATS:
        raise InputError(f"format must be 'mxfp4' or 'nvfp4', not {format!r}")
    return FORMATS[format].group_sizes[0]


def _by_row(tensor_scale: Tensor | float | None, scales: Tensor, key: DenseKey) -> Tensor:
    if key.format is MXFP4 and tensor_scale is not None:
        raise InputError("mxfp4 has no tensor scale; leave it out")
    if not isinstance(tensor_scale, Tensor | float | int | None):
        raise InputError(f"tensor_scale must be a number or a tensor, not a {type(tensor_scale).__name__}")
    given = torch.as_tensor(1 if tensor_scale is None else tensor_scale, dtype=torch.float32, device=scales.device)
    rows = scales.shape[:-1]
    for shape in ((), rows[:-1], rows):
        if given.squeeze().shape == tuple(side for side in shape if side != 1):
            return given.detach().reshape(*shape, *[1] * (len(rows) - len(shape))).expand(rows)
    raise InputError(f"tensor_scale must be one number, or one for each expert or row, not {list(given.shape)}")
