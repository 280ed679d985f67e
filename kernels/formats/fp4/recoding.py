"""Turns a checkpoint's scales into the bytes and the row scales that the decoders read."""

import torch
from torch import Tensor

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.formats.fp4.format import MXFP4, SIGN_BIT
from gemmtune.kernels.formats.packed.layout import group_scales, pack_tiles

# A kernel divides the bias by a row's scale, so that must be neither zero nor tiny.
MIN_TOP_EXPONENT, MIN_TENSOR_SCALE = 96, 2.0**-64
E8M0_NAN, TOP_EXPONENT = 255, 254


def fp4_tiles(codes: Tensor, scales: Tensor, tensor_scales: Tensor, key: DenseKey) -> Tensor:
    """Packs any number of the key's rows, from a byte for each code, a checkpoint's bytes of scale, and for NVFP4 each
    row's tensor scale."""
    codes = codes.unflatten(1, (key.row_groups, -1))
    largest = (codes & SIGN_BIT - 1).amax(2)
    if key.format is MXFP4:
        stored, row_scales = _from_e8m0(scales, is_empty=largest == 0)
    else:
        codes, stored, row_scales = _from_e4m3(codes, scales, tensor_scales)
    if not (group_scales(stored, row_scales, key) * key.format.decode(largest)).isfinite().all():
        raise InputError("scales holds a value so large that a weight would overflow float32")
    return pack_tiles(codes.flatten(1), stored, None, key, row_scales)


def _from_e8m0(scales: Tensor, is_empty: Tensor) -> tuple[Tensor, Tensor]:
    """Raises each row's exponents until its largest is bf16's. Writers differ on the scale of a group of zeros."""
    if (scales == E8M0_NAN).any():
        raise InputError(f"scales holds NaN, which in E8M0 is the byte {E8M0_NAN}")
    exponents = scales.masked_fill(is_empty, 0)
    top = exponents.amax(1).clamp(min=MIN_TOP_EXPONENT)
    return exponents + (TOP_EXPONENT - top)[:, None], (top.double() - 128).exp2().float()


def _from_e4m3(codes: Tensor, scales: Tensor, tensor_scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The bytes are unsigned E5M3, which needs no subnormals. A sign, or a scale of zero, goes into the codes."""
    values = scales.view(torch.float8_e4m3fn).half() * tensor_scales.sign().half()[:, None]
    row_scales = torch.where(tensor_scales == 0, 1, tensor_scales.abs())
    if values.isnan().any():
        raise InputError("scales holds NaN")
    if not ((row_scales >= MIN_TENSOR_SCALE) & (row_scales <= 1 / MIN_TENSOR_SCALE)).all():
        raise InputError("the tensor scale must be zero, or from 2^-64 to 2^64 in size")
    codes = (codes ^ (values < 0).byte()[..., None] * SIGN_BIT) * (values != 0)[..., None]
    return codes, ((values.abs() * 2**7).view(torch.int16) >> 7).byte(), row_scales * 2**7
