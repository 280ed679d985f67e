"""The declaration. Importing it imports vLLM."""

import importlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.registry import make_key
from gemmtune.kernels.core.keys.vllm_moe import BITS, VLLM_DTYPES, VllmMoeKey
from gemmtune.kernels.engines.vllm_moe import layer
from gemmtune.kernels.ops.tunable.decorator import tunable

try:
    from vllm.model_executor.layers.fused_moe import override_config

    fused_moe = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")
except ImportError as error:
    raise InputError(f"it tunes the installed vLLM's kernel, so run it where vLLM imports ({error})") from None

# That of vLLM's own benchmark_moe.py, which has 1,920 combinations.
SPACE: Mapping[str, Sequence[int]] = {
    "BLOCK_SIZE_M": (16, 32, 64, 128, 256),
    "BLOCK_SIZE_N": (32, 64, 128, 256),
    "BLOCK_SIZE_K": (64, 128, 256),
    "GROUP_SIZE_M": (1, 16, 32, 64),
    "num_warps": (4, 8),
    "num_stages": (2, 3, 4, 5),
}
FIELDS = {"dtype": torch.bfloat16, "experts": 8, "top_k": 2, "weights": "", "group_size": -1}
MAX_SHARED_BYTES, MAX_ACCUMULATORS = 227 << 10, 128  # of a block on any GPU, and of a thread that does not spill
# fp8 rounds the activations between the two products, and int4's CUDA kernel adds up in 16 bits.
TOLERANCES = {"": 0.06, "fp8": 0.3, "int4": 0.15}
_UNSTATED = {"BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1, "num_warps": 4, "num_stages": 3}


def _key(n: int, k: int, fields: Mapping[str, Any]) -> VllmMoeKey:
    key = make_key(VllmMoeKey.op, {"n": n, "k": k, **fields})
    assert isinstance(key, VllmMoeKey)
    return key


def _is_valid(config: Mapping[str, int], n: int, k: int, weights: str, group_size: int) -> bool:
    height, width, depth = (config[f"BLOCK_SIZE_{side}"] for side in "MNK")
    stage_bytes = (height * (8 if weights == "fp8" else 16) + width * BITS[weights]) * depth // 8
    return (
        (config["num_stages"] - 1) * stage_bytes <= MAX_SHARED_BYTES
        and height * width <= MAX_ACCUMULATORS * 32 * config["num_warps"]
        and not (weights == "fp8" and 0 < group_size < depth)  # vLLM would cut the depth to the block's.
    )


def own_choice(m: int, n: int, k: int, **fields: Any) -> dict[str, int]:
    """What vLLM runs today, from its file or else its rule, moved to the nearest point of the space."""
    key = _key(n, k, fields)
    packing = 2 if key.weights == "int4" else 1
    shapes = (key.experts, 2 * n, k // packing), (key.experts, k, n // packing)
    config = _UNSTATED | fused_moe.try_get_optimal_moe_config(
        *shapes, key.top_k, VLLM_DTYPES[key.weights], m, key.block_shape
    )
    return {name: min(SPACE[name], key=lambda each: abs(math.log(each / max(config[name], 1)))) for name in SPACE}


def run(arguments: layer.Layer, key: VllmMoeKey, config: Mapping[str, Any] | None) -> torch.Tensor:
    """With no config, vLLM finds its own."""
    scope = override_config(config)
    scope.__enter__()  # As a `with`, it would leave the config in force after an error.
    try:
        result: torch.Tensor = fused_moe.fused_experts_impl(
            *arguments[:5],
            use_fp8_w8a8=key.weights == "fp8",
            use_int4_w4a16=key.weights == "int4",
            w1_scale=arguments.w1_scale,
            w2_scale=arguments.w2_scale,
            block_shape=key.block_shape,
        )
    finally:
        scope.__exit__(None, None, None)
    return result


@tunable(
    name=VllmMoeKey.op,
    space=SPACE,
    fields=FIELDS,
    inputs=lambda m, n, k, device, **fields: layer.random_layer(_key(n, k, fields), m, device),
    reference=layer.reference,
    sizes=layer.sizes,
    valid=_is_valid,
    default=own_choice,
    tolerance=lambda weights: TOLERANCES[weights],
    deterministic=False,
    sources=fused_moe.__file__ or (),
)
def vllm_moe(*arguments: Any, **config: Any) -> torch.Tensor:
    m, n, k, *fields = layer.sizes(*arguments)
    key = _key(n, k, dict(zip(FIELDS, fields, strict=True)))
    return run(layer.Layer(*arguments), key, key.runnable(config, m))
