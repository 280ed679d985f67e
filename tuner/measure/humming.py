"""Humming, the fastest public kernel for these formats, as a peer."""

import functools
import importlib.util
import json
from collections.abc import Callable
from typing import Any

import torch

from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.tuner.measure.peer import Variants


def supports(key: DenseKey, device: torch.device) -> bool:
    fits = key.op in ("int4", "int8") and key.n % 128 == key.k % 128 == 0
    return fits and device.type == "cuda" and importlib.util.find_spec("humming") is not None


def variants(key: DenseKey, dense: torch.Tensor, inputs: Callable[[int, int], dict[str, Any]]) -> Variants:
    """Its default, and that with `evict_weights_first`. `dense` is [N, K], or [E, N, K] for its MoE kernel."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    experts, kind = (len(dense), "grouped_contiguous") if dense.dim() == 3 else (None, "dense")
    weight_format = {"dtype": f"int{key.bits}", "group_size": max(key.group_size, 0), "has_zero_point": key.zero_points}
    layer = HummingLayer(key.n, key.k, weight_format, num_experts=experts, torch_dtype=dense.dtype).to(dense.device)
    layer.load_from_unquantized(dense)
    layer.transform()
    compute = json.dumps({"gemm_type": kind}) if experts else None

    def tuned(m: int, turn: int, **changes: bool) -> Callable[[], object]:
        # Left to itself, Humming would first work out and compile the configs of every other M too.
        tuning = json.dumps(get_heuristics_config(layer.humming_config, m, gemm_type=kind) | changes)
        return functools.partial(layer, **inputs(m, turn), compute_config=compute, tuning_config=tuning)

    return [tuned, functools.partial(tuned, evict_weights_first=True)]
