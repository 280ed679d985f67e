"""A whole layer of experts under skewed routing: `fused_moe` and its peers. The key of its first GEMM names it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import cast

import torch

from gemmtune.kernels.core.keys.moe import MoeKey
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.formats.tensors import TORCH_DTYPES
from gemmtune.kernels.ops.gated.activations import gated
from gemmtune.kernels.ops.moe.layer import fused_moe
from gemmtune.tuner.measure.peer import Peer, Variants, activations, close_to
from gemmtune.tuner.measure.peers import humming_moe, marlin_moe, triton_moe
from gemmtune.tuner.measure.peers.experts import Experts, Forward, Tokens
from gemmtune.tuner.measure.quantized import Quantized
from gemmtune.tuner.measure.workloads import gemms
from gemmtune.tuner.measure.workloads.moe import topk_ids

LIBRARIES = {"humming": humming_moe, "triton": triton_moe, "marlin": marlin_moe}


def peers(key: MoeKey, device: torch.device) -> Mapping[str, Peer]:
    """Each sorts the tokens, runs both GEMMs and the activation, and sums. There are no biases."""
    keys = cast(Sequence[MoeKey], gemms(key))
    w13, w2 = ([Quantized.random(each.dense(), device) for _ in range(key.experts)] for each in keys)
    experts = Experts(w13, w2, key.activation, key.interleaved)

    def tokens(m: int, turn: int) -> Tokens:
        weights = activations(m, key.top_k, torch.float32, device).softmax(1)
        return Tokens(activations(m, key.k, TORCH_DTYPES[key.dtype], device), weights, topk_ids(key, m, device, turn))

    def peer(build: Callable[[Experts], Sequence[Forward]]) -> Peer:
        def copy() -> Variants:
            return [functools.partial(lambda own, m, turn: own(tokens(m, turn)), each) for each in build(experts)]

        return Peer(copy, sum(each.weight_bytes() for each in keys), check)

    check = close_to(lambda m: _reference(experts, tokens(m, 0)))
    found = {name: peer(library.forwards) for name, library in LIBRARIES.items() if library.supports(experts, device)}
    return {"gemmtune": peer(_ours), **found}


def _ours(experts: Experts) -> Sequence[Forward]:
    w13, w2 = (_stacked(each) for each in (experts.w13, experts.w2))
    layer = functools.partial(fused_moe, activation=experts.activation, interleaved=experts.interleaved)
    return [lambda tokens: functools.partial(layer, tokens.x, w13, w2, tokens.weights, tokens.ids)]


def _stacked(weights: Sequence[Quantized]) -> PackedWeight:
    packed = [each.packed() for each in weights]
    return replace(packed[0], data=torch.stack([each.data for each in packed]))


def _reference(experts: Experts, tokens: Tokens) -> torch.Tensor:
    result = torch.zeros_like(tokens.x, dtype=torch.float32)
    for expert in tokens.ids.unique().tolist():
        rows, slots = torch.where(tokens.ids == expert)
        hidden = gated(tokens.x[rows].float() @ experts.w13[expert].values().T, experts.activation, experts.interleaved)
        result.index_add_(0, rows, hidden @ experts.w2[expert].values().T * tokens.weights[rows, slots, None])
    return result
