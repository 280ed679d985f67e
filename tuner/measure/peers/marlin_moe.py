"""vLLM's Marlin MoE."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from gemmtune.tuner.measure.peers import marlin, vllm_library
from gemmtune.tuner.measure.peers.experts import Experts, Forward, Tokens
from gemmtune.tuner.measure.quantized import Quantized, stack


def supports(experts: Experts, device: torch.device) -> bool:
    key = experts.key
    if key.op == "mxfp4":  # Padding at the end would move the up half, unless gate and up alternate.
        fits = key.dtype == "bf16" and (experts.interleaved or key.n % 256 == 0)
    else:
        fits = marlin.supports(key, device) and marlin.supports(experts.w2[0].key, device)
    return fits and experts.has_vllm_activation and vllm_library.capability(device) >= 80


def forwards(experts: Experts) -> Sequence[Forward]:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new

    key, w13, w2 = experts.key, experts.w13, experts.w2
    if key.op == "mxfp4":  # vLLM pads these models' sizes when it loads them.
        n, k = key.n + -key.n % 256, key.k + -key.k % 256
        w13, w2 = [_padded(each, n, k) for each in w13], [_padded(each, k, n // 2) for each in w2]
    up, down = _repacked(w13), _repacked(w2)

    def add_up(parts: torch.Tensor, out: torch.Tensor, *routing: Any) -> torch.Tensor:
        ops.moe_sum(parts, out)
        return out

    weights = up.codes, down.codes, None, None, up.scales, down.scales
    options = {
        "quant_type_id": vllm_library.scalar_type(key).id,
        "activation": experts.vllm_activation(),
        "moe_sum": add_up,
        "w1_zeros": up.zeros,
        "w2_zeros": down.zeros,
        "workspace": marlin_make_workspace_new(up.codes.device, 4),
    }
    padding = w13[0].key.k - key.k

    def forward(tokens: Tokens) -> Callable[[], torch.Tensor]:
        x = F.pad(tokens.x, (0, padding)) if padding else tokens.x
        return lambda: fused_marlin_moe(x, *weights, tokens.weights, tokens.ids, **options)[:, : key.k]

    return [forward]


def _padded(weight: Quantized, n: int, k: int) -> Quantized:
    """With MXFP4 codes of zero."""
    key, rows = replace(weight.key, n=n, k=k), (0, n - weight.key.n)
    scales = F.pad(weight.scales.view(torch.uint8), (0, key.row_groups - weight.key.row_groups, *rows))
    return Quantized(key, F.pad(weight.codes, (0, k - weight.key.k, *rows)), scales.view(weight.scales.dtype), None)


def _repacked(weights: Sequence[Quantized]) -> marlin.Repacked:
    codes, scales, zeros = zip(*map(marlin.repack, weights), strict=True)
    return marlin.Repacked(stack(codes), stack(scales), None if zeros[0] is None else stack(zeros))
