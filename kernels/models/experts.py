"""Routed experts on stacked packed weights."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.models.layer import PackedLayer
from gemmtune.kernels.ops.grouped.gemm import grouped_gemm

Activation = Callable[[Tensor], Tensor]


class StackedLinear(PackedLayer):
    """One projection of every expert, [E, N, K]."""

    top_k = 0  # The rows that one token gives it, where that is known.

    @property
    def key(self) -> GroupedKey:
        return GroupedKey.of(self._weight.key, experts=len(self.packed))

    def forward(self, x: Tensor, experts: Tensor, counts: Tensor) -> Tensor:
        """The rows of `x` are sorted by `experts`, and `counts` has each expert's number of them."""
        if self.order is not None:
            x = x.gather(1, self.order[experts.clamp(max=len(counts) - 1)])
        return grouped_gemm(x, self._weight if is_compiling() else self.weight, counts, bias=self.bias)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def routed_experts(
    x: Tensor,
    up: StackedLinear,
    down: StackedLinear,
    topk_ids: Tensor,
    topk_weights: Tensor,
    activation: Activation = swiglu,
) -> Tensor:
    """Each token's weighted sum of down(activation(up(x))) over its experts: [T, K] -> [T, K].

    `topk_ids` and `topk_weights` are [T, top-k]. An id that is no expert's, such as -1, adds nothing.
    Nothing here waits for the device, and equal calls give equal bits.
    """
    (tokens, top_k), count = topk_ids.shape, len(up.packed)
    ids = topk_ids.flatten().long()
    # Rows without an expert sort last, where grouped_gemm gives zeros.
    experts, slots = ids.where((ids >= 0) & (ids < count), count).sort(stable=True)
    counts = ids.new_zeros(count + 1).scatter_add_(0, experts, torch.ones_like(ids))[:count]  # bincount would wait.
    hidden = activation(up(x[slots // top_k], experts, counts)).to(x.dtype)
    rows: Tensor = down(hidden, experts, counts)
    # Summing each token's own slots keeps a fixed order, which index_add would not.
    by_token = torch.empty_like(rows).index_copy_(0, slots, rows).view(tokens, top_k, down.out_features)
    return (by_token * topk_weights.float().unsqueeze(2)).sum(1).to(x.dtype)
