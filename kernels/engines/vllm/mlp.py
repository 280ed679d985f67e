"""Moves a dense MLP's activation into its first GEMM, which saves a launch and a round trip through memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch import nn
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.linear import LinearBase

from gemmtune.kernels.engines.vllm.dataflow import sole_consumer
from gemmtune.kernels.engines.vllm.linear import GemmtuneLinearKernel
from gemmtune.kernels.engines.vllm.policy import Deployment, Matchup

GATE_UP = "gate_up_proj"


class Fusion(NamedTuple):
    gate_up: GemmtuneLinearKernel
    mlp: nn.Module
    activation: str  # its name in the MLP


def fusions(model: nn.Module, choices: Mapping[str, object], deployment: Deployment) -> Iterator[Fusion]:
    """`choices` has each layer's kernel, by the layer's name."""
    for name, mlp in model.named_modules():
        kernel = choices.get(f"{name}.{GATE_UP}")
        if not isinstance(kernel, GemmtuneLinearKernel) or kernel.matchup.kind != "linear layers":
            continue
        layer, matchup = mlp.get_submodule(GATE_UP), Matchup("gated linear layers", kernel.matchup.bits, "SiluAndMul")
        if layer.bias is not None or getattr(layer, "gather_output", False) or deployment.why_not(matchup):
            continue
        consumer = sole_consumer(mlp, GATE_UP, (LinearBase, SiluAndMul))
        if consumer and type(mlp.get_submodule(consumer)) is SiluAndMul:
            yield Fusion(kernel, mlp, consumer)


@contextmanager
def fused(chosen: Sequence[Fusion]) -> Iterator[None]:
    """Surrounds the packing of the layers, which may still hand one back to vLLM."""
    for each in chosen:
        each.gate_up.is_gated = True
    yield
    for gate_up, mlp, activation in chosen:
        if gate_up.packed:
            mlp.set_submodule(activation, nn.Identity())
