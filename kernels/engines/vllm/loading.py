"""Puts our kernels into a model that vLLM has loaded, and makes them ready to serve."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from gemmtune.kernels.core.flags import is_set
from gemmtune.kernels.cuda import compiler, devices
from gemmtune.kernels.dispatch.dispatcher import set_batch_invariant
from gemmtune.kernels.dispatch.warmup import warmup
from gemmtune.kernels.engines.vllm import experts, linear, mlp, report
from gemmtune.kernels.engines.vllm.policy import Deployment
from gemmtune.kernels.engines.vllm.replacement import Replacement, form


@dataclass(frozen=True)
class Plan:
    config: VllmConfig
    deployment: Deployment
    choices: Mapping[str, Replacement[Any] | str]  # for each quantised layer, ours or the reason for vLLM's
    fusions: Sequence[mlp.Fusion]


def plan_for(model: nn.Module, device: torch.device) -> Plan:
    config = get_current_vllm_config()
    deployment = _deployment(config, device)
    layers = {name: layer for name, layer in model.named_modules() if _is_quantised(layer)}
    choices = {name: _choose(layer, deployment, device) for name, layer in layers.items()}
    fusions = () if config.lora_config else mlp.fusions(model, choices, deployment)  # LoRA adds to the gate and up.
    return Plan(config, deployment, choices, list(fusions))


def take_over(plan: Plan, model_name: str, repack: Callable[[], None]) -> None:
    """`repack` is vLLM's pass over the loaded layers, which then reaches our replacements."""
    if plan.deployment.is_batch_invariant:
        set_batch_invariant(True)
    offered = {name: each for name, each in plan.choices.items() if not isinstance(each, str)}
    for each in offered.values():
        each.install(each)
    with mlp.fused(plan.fusions):
        repack()
    ours = {name: each for name, each in offered.items() if not each.refusal}
    reasons = (each if isinstance(each, str) else each.refusal for each in plan.choices.values())

    _key_compile_cache(plan.config, model_name, ours)
    start = time.monotonic()
    warmup(
        [layer for each in ours.values() for layer in each.packed], plan.config.scheduler_config.max_num_batched_tokens
    )
    report.log(list(ours.values()), Counter(filter(None, reasons)), plan.deployment, time.monotonic() - start)


def _deployment(config: VllmConfig, device: torch.device) -> Deployment:
    return Deployment(
        devices.describe(devices.find_device(device) if device.type == "cuda" else device),
        has_nvrtc=compiler.version() is not None,
        has_cuda_graphs=bool(config.compilation_config.cudagraph_mode),
        is_compiled=bool(config.compilation_config.mode),
        is_batch_invariant=envs.VLLM_BATCH_INVARIANT,
        linear_backend=config.kernel_config.linear_backend,
        moe_backend=config.kernel_config.moe_backend,
        is_forced=is_set("GEMMTUNE_FORCE"),
    )


def _is_quantised(layer: nn.Module) -> bool:
    if not isinstance(layer, LinearBase | ParallelLMHead | RoutedExperts):
        return False
    return layer.quant_method is not None and not type(layer.quant_method).__name__.startswith("Unquantized")


def _choose(layer: nn.Module, deployment: Deployment, device: torch.device) -> Replacement[Any] | str:
    """Our replacement, or the reason for leaving the layer alone."""
    if is_set("GEMMTUNE_DISABLE"):
        return "GEMMTUNE_DISABLE is set"
    if any(each.device.type != device.type or hasattr(each, "_vllm_is_uva_offloaded") for each in layer.parameters()):
        return "their weights are offloaded"
    choice = (experts if isinstance(layer, RoutedExperts) else linear).replacement_for(layer)
    return choice if isinstance(choice, str) else deployment.why_not(choice.matchup) or choice


def _key_compile_cache(config: VllmConfig, model: str, ours: Mapping[str, Replacement[Any]]) -> None:
    """vLLM reloads a compiled graph without asking which kernels the layers hold.

    Its key does cover each variable in its table of them, so the form of our layers is entered as one.
    """
    variable = f"GEMMTUNE_LAYERS {model}"  # A draft model must not hide the main one's.
    if not ours:
        envs.environment_variables.pop(variable, None)
        return
    forms = [(name, *map(form, each.packed)) for name, each in ours.items()]
    digest = hashlib.sha256(repr(forms).encode()).hexdigest()[:12]
    envs.environment_variables[variable] = lambda: digest
    if folder := config.compilation_config.cache_dir:  # The user's own folder takes the place of the key.
        config.compilation_config.cache_dir = str(Path(folder, f"gemmtune-{digest}"))
