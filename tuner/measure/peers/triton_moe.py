"""vLLM's Triton MoE, with its own choice of config: its own kernel for int4, and OpenAI's for gpt-oss."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmtune.tuner.measure.peers import vllm_library
from gemmtune.tuner.measure.peers.experts import Experts, Forward, Tokens
from gemmtune.tuner.measure.quantized import Quantized, stack, words


def supports(experts: Experts, device: torch.device) -> bool:
    key, capability = experts.key, vllm_library.capability(device)
    if key.op == "mxfp4":
        fits = (key.dtype, experts.activation) == ("bf16", "swigluoai") and key.n % 128 == 0 and capability == 90
    else:
        fits = key.op == "int4" and key.group_size > 0 and not key.zero_points and capability >= 80
    return fits and experts.has_vllm_activation


def forwards(experts: Experts) -> Sequence[Forward]:
    layer = (_mxfp4 if experts.key.op == "mxfp4" else _int4)(experts)
    return [lambda tokens: functools.partial(layer, tokens)]


def _int4(experts: Experts) -> Callable[[Tokens], torch.Tensor]:
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts_impl

    (w13, w13_scales), (w2, w2_scales) = _as_stored(experts.w13), _as_stored(experts.w2)
    options = {"w1_scale": w13_scales, "w2_scale": w2_scales, "block_shape": [0, experts.key.group_size]}
    layer = functools.partial(fused_experts_impl, activation=experts.activation, use_int4_w4a16=True, **options)
    return lambda tokens: layer(tokens.x, w13, w2, tokens.weights, tokens.ids)


def _mxfp4(experts: Experts) -> Callable[[Tokens], torch.Tensor]:
    from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
    from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as kernels

    (w13, w13_scales), (w2, w2_scales) = _swizzled(experts.w13), _swizzled(experts.w2)
    scales = mxfp4_w4a16_moe_quant_config(w13_scales, w2_scales)

    def layer(tokens: Tokens) -> torch.Tensor:
        routing = kernels.make_routing_data(tokens.ids, tokens.weights, len(experts.w13))
        arguments = torch.empty_like(tokens.x), tokens.x, w13, w2, *routing, tokens.ids.shape[1]
        result: torch.Tensor = kernels.triton_kernel_fused_experts(*arguments, quant_config=scales)
        return result

    return layer


def _swizzled(weights: Sequence[Quantized]) -> tuple[Any, Any]:
    from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

    codes, scales = _as_stored(weights)
    codes, flex, scales = _swizzle_mxfp4(codes, scales.view(torch.uint8))
    from triton_kernels.matmul_ogs import FlexCtx, PrecisionConfig  # vLLM has only now put its copy on the path.

    return codes, PrecisionConfig(weight_scale=scales, flex_ctx=FlexCtx(rhs_data=flex))


def _as_stored(weights: Sequence[Quantized]) -> tuple[torch.Tensor, torch.Tensor]:
    return stack([words(each.codes, 4) for each in weights]).view(torch.uint8), stack([each.scales for each in weights])
