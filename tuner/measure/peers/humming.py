"""Humming, the fastest public kernel for these formats."""

import functools
import importlib.util
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.formats.tensors import TORCH_DTYPES
from gemmtune.tuner.measure.peer import Variants
from gemmtune.tuner.measure.quantized import Quantized, stack, words

FORMATS: Mapping[str, Mapping[str, str]] = {
    "int4": {"dtype": "int4"},
    "int8": {"dtype": "int8"},
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}
VARIANTS: Sequence[Mapping[str, bool]] = ({}, {"evict_weights_first": True})  # changes to its own choice of config


def supports(key: DenseKey, device: torch.device) -> bool:
    fits = key.op in FORMATS and key.n % 64 == key.k % 64 == 0
    return fits and device.type == "cuda" and importlib.util.find_spec("humming") is not None


class Layer:
    """One matrix of weights, or with any other `gemm_type` a stack of experts."""

    def __init__(self, weights: Sequence[Quantized], gemm_type: str = "dense", batch_invariant: bool = False) -> None:
        from humming.layer import HummingLayer

        key, device, is_stack = weights[0].key, weights[0].codes.device, gemm_type != "dense"
        self._compute = {"gemm_type": gemm_type, "use_batch_invariant": batch_invariant}
        self._layer = HummingLayer(
            key.n,
            key.k,
            {**FORMATS[key.op], "group_size": max(key.group_size, 0), "has_zero_point": key.zero_points},
            {"dtype": "float8e4m3"} if key.activations else None,  # A call then first quantises each token.
            pad_n_to_multiple=256,  # as vLLM pads, which allows its widest tiles
            pad_k_to_multiple=128,
            num_experts=len(weights) if is_stack else None,
            torch_dtype=TORCH_DTYPES[key.dtype],
        ).to(device)
        own = list(map(_tensors, weights))
        shapes = {name: getattr(self._layer, name).shape for name in own[0]}
        self._layer.load_from_tensors({name: stack([each[name] for each in own]).view(shapes[name]) for name in shapes})
        self._layer.transform()

    def config(self, m: int, changes: Mapping[str, bool]) -> dict[str, Any]:
        """Left to itself, a call would first work out and compile the configs of every other M too."""
        from humming.tune import get_heuristics_config

        return {**get_heuristics_config(self._layer.humming_config, m, **self._compute), **changes}

    def bound(self, config: Mapping[str, Any]) -> Callable[..., torch.Tensor]:
        """The configs go as text, which a call would otherwise make of them each time."""
        return functools.partial(
            self._layer, compute_config=json.dumps(self._compute), tuning_config=json.dumps(config)
        )

    def variants(self, inputs: Callable[[int, int], Mapping[str, Any]]) -> Variants:
        def for_m(changes: Mapping[str, bool], m: int, turn: int) -> Callable[[], object]:
            return functools.partial(self.bound(self.config(m, changes)), **inputs(m, turn))

        return [functools.partial(for_m, changes) for changes in VARIANTS]


def _tensors(weight: Quantized) -> dict[str, torch.Tensor]:
    tensors = {"weight": words(weight.codes, weight.key.bits), "weight_scale": weight.scales}
    if weight.zeros is not None:
        tensors["zero_point"] = words(weight.zeros.T, weight.key.bits).T
    if weight.key.op == "nvfp4":
        tensors["weight_scale_2"] = torch.full((1,), float(weight.tensor_scale), device=weight.codes.device)
    return tensors
