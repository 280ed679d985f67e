"""torch's own int4 kernels. They take only bf16, and always add an offset to each group."""

import torch

from gemmtune.kernels.core.keys.dense import PER_CHANNEL, DenseKey
from gemmtune.tuner.measure.peer import Linear
from gemmtune.tuner.measure.quantized import Quantized

MS = range(1, 129)  # Their time grows with M from 8 on.


def supports(key: DenseKey) -> bool:
    return key.op == "int4" and key.n % 64 == key.k % 128 == 0 and key.group_size != PER_CHANNEL


def linear(weight: Quantized) -> Linear:
    codes, scales = weight.codes, weight.scales.float()
    if codes.is_cuda:
        w = torch._convert_weight_to_int4pack(codes[:, 0::2] << 4 | codes[:, 1::2], 8)
    else:
        w = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
    offsets = torch.zeros_like(scales) if weight.zeros is None else (8 - weight.zeros.float()) * scales
    groups = torch.stack([scales.T, offsets.T], 2).bfloat16().contiguous()
    multiply = torch._weight_int4pack_mm if codes.is_cuda else torch._weight_int4pack_mm_for_cpu
    return lambda x: multiply(x, w, weight.key.group_size, groups)
