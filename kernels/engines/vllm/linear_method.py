"""Takes the place of a linear layer's whole method, where vLLM has no kernel object that ours could replace."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearMethodBase

from gemmtune.kernels.engines.vllm.policy import Matchup
from gemmtune.kernels.engines.vllm.replacement import Replacement
from gemmtune.kernels.models.linear import PackedLinear


class MethodReplacement(Replacement[PackedLinear], LinearMethodBase):  # type: ignore[misc]
    def __init__(self, layer: Any, matchup: Matchup) -> None:
        self._layer, self.own, self.matchup = layer, layer.quant_method, matchup

    def install(self, chosen: object) -> None:
        self._layer.quant_method = chosen

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        self.own.create_weights(*args, **kwargs)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y: Tensor = self.packed[0](x)
        return y if bias is None else y + bias
