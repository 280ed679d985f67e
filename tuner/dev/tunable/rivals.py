"""What users would run without our table."""

import time
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from gemmtune.kernels.core.keys.vllm_moe import VLLM_DTYPES, VllmMoeKey
from gemmtune.kernels.core.params import config_of
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.cuda.devices import describe
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.fallback import fallbacks
from gemmtune.tuner.measure.samples import Sample


def untuned(problem: Problem[Key], device: torch.device) -> dict[str, Config]:
    """The default, and for vLLM its shipped file's config. One that lies outside the space is left out."""
    if not isinstance(key := problem.key, VllmMoeKey):
        return {"default": fallbacks(problem, describe(device))[0]}
    from gemmtune.kernels.engines.vllm_moe.engine import fused_moe
    from gemmtune.kernels.engines.vllm_moe.kernel import SPACE

    dtype, m = VLLM_DTYPES[key.weights], problem.m
    found = {"default": fused_moe.get_default_config(m, key.experts, key.n, key.k, key.top_k, dtype, key.block_shape)}
    if shipped := fused_moe.get_moe_configs(key.experts, key.n, dtype, *key.block_shape or ()):
        found["shipped"] = shipped[min(shipped, key=lambda each: abs(each - m))]
    configs = {name: config_of({each: params.get(each) for each in SPACE}) for name, params in found.items()}
    return {name: config for name, config in configs.items() if not catalog.why_not(config, key, describe(device))}


def autotuned(problem: Problem[Key], configs: Sequence[Config], device: torch.device) -> tuple[Config, float]:
    """What `triton.autotune` picks among these compiled configs, and the seconds that it takes for each.

    It wraps the whole call, since a tile may also size the buffers around a kernel.
    """
    import triton

    arguments, instances = Sample(problem, device).arguments, catalog.instances(problem.key)
    launches = [instances[config.instance].bind(problem, config.kbatch, arguments) for config in configs]

    def run(*, choice: int, **options: Any) -> None:
        launches[choice](*arguments)

    choices = [triton.Config({"choice": number}) for number in range(len(configs))]
    tuner, start = triton.autotune(choices, key=[])(SimpleNamespace(fn=run, run=run, arg_names=[])), time.monotonic()
    tuner.run()
    return configs[tuner.best_config.kwargs["choice"]], (time.monotonic() - start) / len(configs)
