"""vLLM's Machete, its default on Hopper, with its own choice of schedule."""

import functools

import torch

from gemmtune.kernels.core.keys.dense import PER_CHANNEL, DenseKey
from gemmtune.tuner.measure.peer import Linear
from gemmtune.tuner.measure.peers import vllm_library
from gemmtune.tuner.measure.quantized import Quantized, words


def supports(key: DenseKey, device: torch.device) -> bool:
    fits = key.n % 128 == key.k % 64 == 0 and key.group_size in (64, 128, PER_CHANNEL)
    return key.op in ("int4", "int8") and fits and vllm_library.capability(device) == 90


def linear(weight: Quantized) -> Linear:
    from vllm import _custom_ops as ops

    key, scales, code_type = weight.key, weight.scales.T.contiguous(), vllm_library.scalar_type(weight.key)
    return functools.partial(
        ops.machete_mm,
        b_q=ops.machete_prepack_B(words(weight.codes, key.bits).T, scales.dtype, code_type, scales.dtype),
        b_type=code_type,
        b_group_scales=scales,
        b_group_zeros=None if weight.zeros is None else (-scales * weight.zeros.T).contiguous(),  # It adds them.
        b_group_size=key.group_size,
    )
