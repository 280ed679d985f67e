"""`fused_moe`."""

from collections.abc import Callable

from torch import Tensor

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.moe import ACTIVATIONS, UNFUSED, can_fuse
from gemmtune.kernels.core.problem import Config
from gemmtune.kernels.dispatch.operands import check
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.formats.tensors import require_tensor
from gemmtune.kernels.ops.gated.activations import gated
from gemmtune.kernels.ops.grouped.gemm import Weights
from gemmtune.kernels.ops.moe.projection import Role, project
from gemmtune.kernels.ops.moe.routes import route, sum_slots

Activation = str | Callable[[Tensor], Tensor]


def fused_moe(
    x: Tensor,
    w13: Weights,
    w2: Weights,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    activation: Activation = "silu",
    interleaved: bool = False,
    expert_map: Tensor | None = None,
    activations: str | None = None,
    out: Tensor | None = None,
    config: Config | tuple[Config | None, Config | None] | None = None,
) -> Tensor:
    """Each token's weighted sum over its experts of down(activation(gate, up)): [T, K] -> [T, K].

    w13 is [E, 2I, K], with the gate first, or with gate and up in turn if `interleaved`. w2 is [E, K, I].
    `topk_weights` and `topk_ids` are [T, top-k]. `expert_map` gives each id's expert among these, or -1. An id that
    is no expert's adds nothing.

    `activation` is "silu", gpt-oss's "swigluoai", or a function from rows of w13's product to rows of I.
    `activations="fp8"` rounds both GEMMs' inputs as `int4_gemm` does.
    `config` overrides the tables, for both GEMMs or for each.
    """
    _check(x, w13, w2, topk_ids, activation)
    routes = route(topk_ids, topk_weights, expert_map, w13.shape[0])
    up, down = roles(w13, topk_ids.shape[1], activation, interleaved, expert_map, activations)
    up_config, down_config = config if isinstance(config, tuple) and len(config) == 2 else (config, config)
    hidden = project(x, w13, w13_bias, routes, up, up_config)
    if up.activation == UNFUSED:
        hidden = activate(hidden, activation, interleaved)
    return sum_slots(project(hidden, w2, w2_bias, routes, down, down_config), down.top_k, out)


def roles(
    w13: Weights,
    top_k: int,
    activation: Activation,
    interleaved: bool,
    expert_map: Tensor | None,
    activations: str | None = None,
) -> tuple[Role, Role]:
    all_experts, quantized = 0 if expert_map is None else expert_map.shape[0], activations or ""
    gate = UNFUSED, False
    if isinstance(activation, str) and can_fuse(w13.shape[1], isinstance(w13, PackedWeight), interleaved):
        gate = activation, bool(interleaved)
    return Role("up", top_k, all_experts, *gate, quantized), Role("down", top_k, all_experts, activations=quantized)


def activate(product: Tensor, activation: Activation, interleaved: bool) -> Tensor:
    """Where no epilogue can."""
    if isinstance(activation, str):
        return gated(product, activation, interleaved)
    hidden = activation(product)
    require_tensor(hidden, "the activation's result")
    return hidden.to(product.dtype)


def _check(x: Tensor, w13: Weights, w2: Weights, topk_ids: Tensor, activation: Activation) -> None:
    """What no single step can see. Each checks its own operands."""
    require_tensor(x, "x")
    require_tensor(topk_ids, "topk_ids")
    for name, w, shape in (("w13", w13, "[E, 2I, K]"), ("w2", w2, "[E, K, I]")):
        if not isinstance(w, (PackedWeight, Tensor)) or len(w.shape) != 3:
            found = list(w.shape) if isinstance(w, (PackedWeight, Tensor)) else f"a {type(w).__name__}"
            raise InputError(f"{name} must be packed weights or a tensor of {shape}, not {found}")
    if not callable(activation) and activation not in ACTIVATIONS:
        raise InputError(f"activation must be {', '.join(map(repr, ACTIVATIONS))} or a function, not {activation!r}")
    (experts, n, k), width = w13.shape, w2.shape[2]
    if w2.shape[:2] != (experts, k) or (n != 2 * width and not callable(activation)):
        raise InputError(f"w13 must be [E, 2I, K] and w2 [E, K, I], not {list(w13.shape)} and {list(w2.shape)}")
    if x.dim() != 2:
        raise InputError(f"x must have the shape [tokens, {k}], not {list(x.shape)}; flatten it")
    check(topk_ids, "topk_ids", (x.shape[0], *topk_ids.shape[1:]), x, topk_ids.dtype)
