"""Humming's indexed MoE kernel, between the steps of vLLM's with which vLLM runs it."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch

from gemmtune.tuner.measure.peers import humming, vllm_library
from gemmtune.tuner.measure.peers.experts import Experts, Forward, Tokens


def supports(experts: Experts, device: torch.device) -> bool:
    fits = humming.supports(experts.key, device) and humming.supports(experts.w2[0].key, device)
    return fits and experts.has_vllm_activation and vllm_library.capability(device) >= 80


def forwards(experts: Experts) -> Sequence[Forward]:
    from vllm.model_executor.layers.fused_moe.activation import apply_moe_activation
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    layers, activation = (
        [humming.Layer(each, "indexed") for each in (experts.w13, experts.w2)],
        experts.vllm_activation(),
    )

    def forward(changes: Mapping[str, bool], tokens: Tokens) -> Callable[[], torch.Tensor]:
        slots, top_k = tokens.ids.numel(), tokens.ids.shape[1]
        configs = [each.config(slots, changes) for each in layers]
        up, down = (layer.bound(config) for layer, config in zip(layers, configs, strict=True))
        up_rows, down_rows = (config["block_shape"][0] for config in configs)  # They seldom differ.

        def sort(block_rows: int) -> dict[str, torch.Tensor]:
            found = moe_align_block_size(tokens.ids, block_rows, len(experts.w13), ignore_invalid_experts=True)
            return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), found, strict=True))

        def call() -> torch.Tensor:
            order = sort(up_rows)
            gate_up = up(tokens.x, top_k=top_k, valid_shape_m=slots, **order)
            hidden = apply_moe_activation(activation, gate_up.new_empty(slots, experts.key.n // 2), gate_up)
            parts = down(hidden, valid_shape_m=slots, **order if down_rows == up_rows else sort(down_rows))
            result: torch.Tensor = moe_fused_mul_sum(parts.view(*tokens.ids.shape, -1), tokens.weights)
            return result

        return call

    return [functools.partial(forward, changes) for changes in humming.VARIANTS]
