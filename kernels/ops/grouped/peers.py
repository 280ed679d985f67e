"""What `gemmtune bench` compares `grouped_gemm` with."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F

from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.formats.int4.packing import Int4Weight
from gemmtune.kernels.ops.grouped.gemm import Weights, grouped_gemm
from gemmtune.kernels.ops.grouped.workload import GroupedWorkload
from gemmtune.kernels.ops.int4.gemm import int4_gemm
from gemmtune.kernels.ops.operation import Peer, Variants, floor
from gemmtune.kernels.ops.packed import humming


def peers(key: GroupedKey, device: torch.device) -> Mapping[str, Peer]:
    workload = GroupedWorkload(key, device, exact=False)
    counts = functools.lru_cache(maxsize=2)(workload.counts)

    @functools.lru_cache(maxsize=2)
    def activations(m: int) -> torch.Tensor:
        return torch.randn(m, key.k, device=device).to(workload.dtype)

    def split(m: int, turn: int) -> list[torch.Tensor]:
        parts = activations(m).split(counts(m)[0 if key.groups else turn].tolist())
        return [x[:, :k].contiguous() for x, (_, k) in zip(parts, key.shapes, strict=True)]

    def ours() -> Variants:
        weights = workload.weights.clone()
        if key.groups:
            return [lambda m, turn: functools.partial(grouped_gemm, split(m, turn), workload.listed(weights))]
        w = workload.stacked(weights)
        return [lambda m, turn: functools.partial(grouped_gemm, activations(m), w, counts(m)[turn])]

    def loop() -> Variants:
        """It is told the counts, which in a real model would cost it a wait for the device."""
        ws = workload.listed(workload.weights.clone())
        return [lambda m, turn: _single_calls(split(m, turn), ws)]

    def moe_kernel() -> Variants:
        def inputs(m: int, turn: int) -> dict[str, torch.Tensor]:
            return {"inputs": activations(m), "expert_layout": F.pad(counts(m)[turn].cumsum(0), (1, 0))}

        dense = activations(1).new_empty(key.experts, key.n, key.k).normal_(std=0.02)
        return humming.variants(key.int4(), dense, inputs)

    size = workload.weights.nbytes
    found = {"gemmtune": Peer(ours, size), "floor": floor(key, workload.weights), "loop": Peer(loop, size)}
    if key.bits == 4 and not key.groups and humming.supports(key.int4(), device):
        found["humming"] = Peer(moe_kernel, size)
    return found


def _single_calls(xs: Sequence[torch.Tensor], ws: Sequence[Weights]) -> Callable[[], object]:
    busy = [(x, w) for x, w in zip(xs, ws, strict=True) if len(x)]
    return lambda: [int4_gemm(x, w) if isinstance(w, Int4Weight) else F.linear(x, w) for x, w in busy]
