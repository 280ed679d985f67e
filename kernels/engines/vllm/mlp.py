"""Moves a dense MLP's activation into its first GEMM, which saves a launch and a round trip through memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn
from vllm.model_executor.layers.activation import SiluAndMul

from gemmtune.kernels.engines.vllm.linear import GemmtuneLinearKernel
from gemmtune.kernels.engines.vllm.policy import Matchup

# These hand gate_up_proj's result straight to act_fn. Some others scale it in between.
PLAIN_MLPS = ("llama.LlamaMLP", "mistral.MistralMLP", "qwen2.Qwen2MLP")


class Fusion(NamedTuple):
    mlp: nn.Module
    gate_up: GemmtuneLinearKernel

    @property
    def matchup(self) -> Matchup:
        return Matchup("gated linear layers", self.gate_up.matchup.bits, SiluAndMul.__name__)


def fusions(model: nn.Module, choices: Mapping[str, object]) -> list[Fusion]:
    """`choices` has each layer's kernel, by the layer's name."""
    return [
        Fusion(mlp, kernel)
        for name, mlp in model.named_modules()
        if _is_plain(mlp)
        and isinstance(kernel := choices.get(f"{name}.gate_up_proj"), GemmtuneLinearKernel)
        and kernel.matchup.kind == "linear layers"
    ]


@contextmanager
def fused(chosen: Sequence[Fusion]) -> Iterator[None]:
    """Surrounds the packing of the layers, which may still hand one back to vLLM."""
    for _, gate_up in chosen:
        gate_up.is_gated = True
    yield
    for mlp, gate_up in chosen:
        if gate_up.packed:
            mlp.act_fn = nn.Identity()


def _is_plain(mlp: Any) -> bool:
    name = f"{type(mlp).__module__}.{type(mlp).__name__}".removeprefix("vllm.model_executor.models.")
    return name in PLAIN_MLPS and type(mlp.act_fn) is SiluAndMul and mlp.gate_up_proj.bias is None
