"""All that needs vLLM itself. Importing it takes seconds, so a worker does as it starts, and its parent meanwhile."""

import contextlib
import importlib
import sys
from collections.abc import Mapping
from typing import Any

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.vllm_moe import VLLM_DTYPES, VllmMoeKey
from gemmtune.kernels.engines.vllm_moe.layer import Layer

try:
    with contextlib.redirect_stdout(sys.stderr):  # vLLM logs to the standard output that it finds now.
        from vllm.model_executor.layers.fused_moe import override_config

        fused_moe = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
except ImportError as error:
    raise InputError(f"vLLM's MoE kernel cannot be imported: {error}") from None


def own_config(key: VllmMoeKey, m: int) -> dict[str, int]:
    """What vLLM runs today, from its file or else its rule."""
    packing = 2 if key.weights == "int4" else 1
    shapes = (key.experts, 2 * key.n, key.k // packing), (key.experts, key.k, key.n // packing)
    return dict(fused_moe.try_get_optimal_moe_config(*shapes, key.top_k, VLLM_DTYPES[key.weights], m, key.block_shape))


def run(layer: Layer, key: VllmMoeKey, config: Mapping[str, Any]) -> torch.Tensor:
    scope = override_config(config)
    scope.__enter__()  # As a `with`, it would leave the config in force after an error.
    try:
        result: torch.Tensor = fused_moe.fused_experts_impl(
            *layer[:5],
            use_fp8_w8a8=key.weights == "fp8",
            use_int4_w4a16=key.weights == "int4",
            w1_scale=layer.w1_scale,
            w2_scale=layer.w2_scale,
            block_shape=key.block_shape,
        )
    finally:
        scope.__exit__(None, None, None)
    return result
