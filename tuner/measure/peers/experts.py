"""What a peer of `fused_moe` is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.tuner.measure.quantized import Quantized

_VLLM_ACTIVATIONS = {("silu", False), ("swigluoai", True)}


class Tokens(NamedTuple):
    x: torch.Tensor
    weights: torch.Tensor  # [tokens, top-k], in float32
    ids: torch.Tensor  # likewise, in int32


Forward = Callable[[Tokens], Callable[[], torch.Tensor]]  # Only the call that it returns is timed.


@dataclass(frozen=True)
class Experts:
    w13: Sequence[Quantized]
    w2: Sequence[Quantized]
    activation: str
    interleaved: bool

    @property
    def key(self) -> DenseKey:
        return self.w13[0].key

    @property
    def has_vllm_activation(self) -> bool:
        """vLLM's names are ours, but each also says how gate and up are laid out."""
        return (self.activation, self.interleaved) in _VLLM_ACTIVATIONS

    def vllm_activation(self) -> Any:
        from vllm.model_executor.layers.fused_moe.activation import MoEActivation

        return MoEActivation(self.activation)
