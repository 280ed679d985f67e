"""Routed experts on stacked packed weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gemmtune.kernels.core.keys.moe import ACTIVATIONS, UNFUSED, MoeKey
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.models.layer import PackedLayer
from gemmtune.kernels.ops.gated.activations import gated
from gemmtune.kernels.ops.moe.layer import Activation, activate, fused_moe, roles
from gemmtune.kernels.ops.moe.projection import Role, project
from gemmtune.kernels.ops.moe.routes import route, sum_slots


class StackedLinear(PackedLayer):
    """One projection of every expert, [E, N, K]."""

    role = Role("up", 1)  # Whoever puts it in a layer says what it is there.

    @property
    def key(self) -> MoeKey:
        return self.role._replace(activations=self.activations or "").key(self._weight)

    @property
    def stack(self) -> PackedWeight:
        """`weight`, in a form that torch.compile can trace."""
        return self._weight if is_compiling() else self.weight


class Gate(NamedTuple):
    """What joins the two projections."""

    activation: str = UNFUSED
    interleaved: bool = False

    @classmethod
    def of(cls, experts: Any) -> "Gate":
        """That of a transformers module. Models write their own, so only its values tell whether an epilogue has it."""
        act_fn = getattr(experts, "act_fn", None)
        if not getattr(experts, "has_gate", False) or (isinstance(act_fn, torch.nn.Module) and act_fn.state_dict()):
            return cls()
        sizes = torch.logspace(-2, 4, 25, dtype=torch.float32, device="cpu")  # A clamp shows only in large ones.
        probe = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2).view(-1, 4)
        try:
            own = experts._apply_gate(probe.clone())
        except (RuntimeError, IndexError):  # It needs the layer's own width, or its weights.
            return cls()
        known = (cls(name, interleaved) for name in ACTIVATIONS for interleaved in (False, True))
        alike = (each for each in known if own.shape == (len(probe), 2) and own.allclose(gated(probe, *each), 1e-4))
        return next(alike, cls())


def routed_experts(
    x: Tensor,
    up: StackedLinear,
    down: StackedLinear,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Activation = "silu",
    interleaved: bool = False,
    expert_map: Tensor | None = None,
) -> Tensor:
    """`fused_moe` on these layers."""
    if up.order is None and down.order is None and up.activations == down.activations:
        return fused_moe(
            *(x, up.stack, down.stack, topk_weights, topk_ids),
            w13_bias=up.bias,
            w2_bias=down.bias,
            activation=activation,
            interleaved=interleaved,
            expert_map=expert_map,
            activations=up.activations,
        )
    # With act-order each expert has its own order of columns, which no kernel's gather can follow.
    routes = route(topk_ids, topk_weights, expert_map, len(up.packed))
    up_role, down_role = roles(up.stack, topk_ids.shape[1], activation, interleaved, expert_map, up.activations)
    down_role = down_role._replace(activations=down.activations or "")
    rows = torch.arange(routes.tokens.shape[0], dtype=torch.int32, device=x.device)
    experts = torch.searchsorted(routes.counts.cumsum(0), rows, right=True).clamp(max=len(up.packed) - 1)

    def in_order(values: Tensor, layer: StackedLinear) -> Tensor:
        return values if layer.order is None else values.gather(1, layer.order[experts])

    hidden = project(in_order(x[routes.tokens], up), up.stack, up.bias, routes._replace(tokens=rows), up_role)
    if up_role.activation == UNFUSED:
        hidden = activate(hidden, activation, interleaved)
    return sum_slots(project(in_order(hidden, down), down.stack, down.bias, routes, down_role), down_role.top_k)
