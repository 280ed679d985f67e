"""The places in a model that packed weights can take: linear layers, and the expert stacks of transformers."""

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from gemmtune.kernels.core.keys.moe import UNFUSED
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.models.experts import Gate, StackedLinear, routed_experts
from gemmtune.kernels.models.layer import PackedLayer
from gemmtune.kernels.models.linear import linear_for
from gemmtune.kernels.models.quantization.config import PACKED, forget_quantization
from gemmtune.kernels.ops.moe.projection import Role

_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k", "top_k")
_ROUTERS = {"gate", "router", "shared_expert_gate"}
_PLAIN_LINEARS = {"Linear", "FalconLinear"}


@dataclass(frozen=True)
class Slot:
    name: str  # of the packed layer, once it is there
    weight: str  # the names of the dense tensors that it replaces
    bias: str | None
    shape: tuple[int, ...]  # [N, K] or [E, N, K]
    transposed: bool = False  # The dense weight has K before N.

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3

    @property
    def owner(self) -> str:
        return self.weight.rpartition(".")[0]

    @property
    def tensors(self) -> tuple[str, ...]:
        return (self.weight,) if self.bias is None else (self.weight, self.bias)

    def layer(self, w: PackedWeight, order: Tensor | None, bias: Tensor | None) -> PackedLayer:
        return StackedLinear(w, order, bias) if self.is_stack else linear_for(w, order, bias)


def slots(model: nn.Module) -> dict[str, Slot]:
    """By the name of the dense weight."""
    found = []
    for path, module in model.named_modules(remove_duplicate=False):
        if _is_experts(module):
            leaves = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
            found += [_slot(module, path, leaf, f"{leaf}_bias", bool(module.is_transposed)) for leaf in leaves]
        elif (isinstance(module, nn.Linear) or _is_conv1d(module)) and hasattr(module, "weight"):
            found.append(_slot(module, path, "weight", "bias", _is_conv1d(module)))
    return {each.weight: each for each in found}


def expert_stacks(model: nn.Module) -> dict[str, Slot]:
    """As `slots` gives them, also for experts whose forward is their own, so that no packed layer can replace them."""
    found = []
    for path, module in model.named_modules(remove_duplicate=False):
        shapes = {name: each.shape for name, each in module.named_parameters(recurse=False) if each.dim() == 3}
        if shapes.keys() == {"gate_up_proj", "down_proj"} or (hasattr(module, "has_gate") and len(shapes) == 2):
            # Llama 4 does not say that it has K before N, but only then is gate and up's last side twice down's first.
            guess = "gate_up_proj" in shapes and shapes["gate_up_proj"][2] == 2 * shapes["down_proj"][1]
            transposed = getattr(module, "is_transposed", guess)
            found += [_slot(module, path, leaf, f"{leaf}_bias", transposed) for leaf in shapes]
    return {each.weight: each for each in found}


def is_plain(module: nn.Module) -> bool:
    """False for a subclass of nn.Linear that may compute something else."""
    return not isinstance(module, nn.Linear) or type(module).__name__ in _PLAIN_LINEARS


def routers(model: nn.Module) -> set[str]:
    """The modules that pick experts. They are tiny, and an error in one picks another expert, so they stay dense."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    has_experts = any("expert" in name for name in names)
    return {name for name in names if has_experts and _ROUTERS.intersection(name.split("."))}


def top_k(model: nn.Module, slot: Slot) -> int:
    """The experts that one token takes, from the nearest module or config around the slot that says; else 0."""
    parts = slot.owner.split(".")
    modules = (model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1))
    owners = (owner for each in modules for owner in (each, getattr(each, "config", None)))
    return next((k for each in owners for name in _TOP_K if type(k := getattr(each, name, None)) is int), 0)


def role(model: nn.Module, slot: Slot) -> Role:
    """Of a stack of experts."""
    picks = top_k(model, slot) or 1
    if slot.weight.endswith(".down_proj"):
        return Role("down", picks)
    return Role("up", picks, 0, *Gate.of(model.get_submodule(slot.owner)))


def dense_experts(model: nn.Module) -> list[str]:
    """The modules that hold experts as a stack of dense weights, whether or not they have slots."""
    modules = ((name, each) for name, each in model.named_modules() if "Expert" in type(each).__name__)
    return [name for name, each in modules if any(weight.dim() == 3 for weight in each.parameters(recurse=False))]


def fill(model: nn.Module, slot: Slot, layer: nn.Module) -> None:
    """Puts the layer in its slot. Both slots of a set of experts must be filled before it is called."""
    owner: Any = model.get_submodule(slot.owner)
    layer.train(owner.training)
    if isinstance(layer, StackedLinear):
        for name in slot.tensors:
            delattr(owner, name.rpartition(".")[2])
        layer.role = role(model, slot)
        # Where accelerate has wrapped the module, its wrapper calls `_old_forward`.
        entry = "_old_forward" if hasattr(owner, "_old_forward") else "forward"
        setattr(owner, entry, functools.partial(_experts_forward, owner))
        owner.add_module(slot.name.rpartition(".")[2], layer)
        return
    if hook := getattr(owner, "_hf_hook", None):  # It brings the input to this layer's device.
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, hook)
    model.set_submodule(slot.name, layer)


def mark_packed(model: nn.Module) -> None:
    """Has a transformers model's `save_pretrained` write what `from_pretrained` reads, and nothing else misreads."""
    pretrained: list[Any] = [each for each in model.modules() if hasattr(each, "save_pretrained")]
    for each in pretrained:
        each._weight_conversions = []  # Undoing those of loading would cut packed bytes up as if they were weights.
    if pretrained and hasattr(pretrained[0], "config"):
        forget_quantization(pretrained[0].config)
        pretrained[0].config.quantization_config = dict(PACKED)


def _slot(module: nn.Module, path: str, weight: str, bias: str, transposed: bool) -> Slot:
    *experts, n, k = getattr(module, weight).shape
    name = f"{path}.{'down' if weight == 'down_proj' else 'up'}" if experts else path
    own_bias = None if getattr(module, bias, None) is None else f"{path}.{bias}"
    return Slot(name, f"{path}.{weight}", own_bias, (*experts, k, n) if transposed else (*experts, n, k), transposed)


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _is_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' interface for experts, and computes no more than `routed_experts` does."""
    follows = hasattr(module, "has_gate") and isinstance(getattr(module, "down_proj", None), nn.Parameter)
    return follows and not getattr(module, "has_post_expert_norm", False)


def _experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    activation, interleaved = experts.up.role.activation, experts.up.role.interleaved
    if activation == UNFUSED:
        activation = experts._apply_gate if experts.has_gate else experts.act_fn
    return routed_experts(hidden_states, experts.up, experts.down, top_k_weights, top_k_index, activation, interleaved)
