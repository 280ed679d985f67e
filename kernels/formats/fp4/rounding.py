"""Rounds float32 groups, [rows, groups, group size], to a byte for each code and a checkpoint's bytes of scale."""

import itertools

import torch
from torch import Tensor

from gemmtune.kernels.formats.fp4.format import MAGNITUDES, SIGN_BIT
from gemmtune.kernels.formats.fp4.recoding import MIN_TENSOR_SCALE

MAX_E2M1, MAX_E4M3 = MAGNITUDES[-1], 448


def to_mxfp4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """As the OCP specification has it, a group's largest value falls between 4 and 8 scales, and is cut to 6."""
    exponents = ((groups.abs().amax(2).view(torch.int32) >> 23) - 2).clamp(min=0)
    return _nearest_codes(groups * (127.0 - exponents).exp2()[..., None]), exponents.byte()


def tensor_scale(largest: Tensor) -> Tensor:
    """NVFP4's, which gives a tensor's `largest` magnitude the largest code and the largest scale."""
    return (largest / (MAX_E2M1 * MAX_E4M3)).clamp(min=MIN_TENSOR_SCALE)


def to_nvfp4(groups: Tensor, tensor_scales: Tensor) -> tuple[Tensor, Tensor]:
    scales = (groups.abs().amax(2) / MAX_E2M1 / tensor_scales[:, None]).to(torch.float8_e4m3fn)
    steps = scales.float() * tensor_scales[:, None]
    return _nearest_codes(groups / torch.where(steps == 0, 1, steps)[..., None]), scales.view(torch.uint8)


def _nearest_codes(values: Tensor) -> Tensor:
    """Ties go to the even code."""
    sizes, codes = values.abs().flatten(1), (values < 0).flatten(1).byte() * SIGN_BIT
    for code, (low, high) in enumerate(itertools.pairwise(MAGNITUDES)):
        codes += sizes >= (low + high) / 2 if code % 2 else sizes > (low + high) / 2
    return codes
