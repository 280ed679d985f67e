"""The declaration."""

import importlib.util
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.registry import make_key
from gemmtune.kernels.core.keys.vllm_moe import BITS, VllmMoeKey
from gemmtune.kernels.engines.vllm_moe import layer
from gemmtune.kernels.ops.tunable.decorator import tunable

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
WGMMA_ROWS = 64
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
    # Triton holds one stage more for Hopper's wgmma. A search that found that out by failing would shun the best tiles.
    stages = config["num_stages"] - (bool(weights) or height < WGMMA_ROWS)
    return (
        stages * stage_bytes <= MAX_SHARED_BYTES
        and height * width <= MAX_ACCUMULATORS * 32 * config["num_warps"]
        and not (weights == "fp8" and 0 < group_size < depth)  # vLLM would cut the depth to the block's.
    )


def _own_choice(m: int, n: int, k: int, **fields: Any) -> dict[str, int]:
    """vLLM's, moved to the nearest point of the space."""
    from gemmtune.kernels.engines.vllm_moe import engine

    config = _UNSTATED | engine.own_config(_key(n, k, fields), m)
    return {name: min(SPACE[name], key=lambda each: abs(math.log(each / max(config[name], 1)))) for name in SPACE}


def _vllm_files() -> list[Path]:
    """Its kernels, and its version."""
    if not (spec := importlib.util.find_spec("vllm")) or not spec.origin:
        raise InputError("it tunes the installed vLLM's kernel, so run it where vLLM is installed")
    folder = Path(spec.origin).parent
    return [folder / "model_executor/layers/fused_moe/fused_moe.py", *folder.glob("_version.py")]


@tunable(
    name=VllmMoeKey.op,
    space=SPACE,
    fields=FIELDS,
    inputs=lambda m, n, k, device, **fields: layer.random_layer(_key(n, k, fields), m, device),
    reference=layer.reference,
    sizes=layer.sizes,
    valid=_is_valid,
    default=_own_choice,
    tolerance=lambda weights: TOLERANCES[weights],
    deterministic=False,
    sources=_vllm_files(),
)
def vllm_moe(*arguments: Any, **config: Any) -> torch.Tensor:
    from gemmtune.kernels.engines.vllm_moe import engine

    m, n, k, *fields = layer.sizes(*arguments)
    key = _key(n, k, dict(zip(FIELDS, fields, strict=True)))
    return engine.run(layer.Layer(*arguments), key, key.runnable(config, m))
