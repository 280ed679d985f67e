"""`load_checkpoint`."""

import os
from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor, nn

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import ceil_div
from gemmtune.kernels.formats.tensors import dtype_name
from gemmtune.kernels.models.buffers import recompute
from gemmtune.kernels.models.checkpoint import Checkpoint
from gemmtune.kernels.models.linear import Int4Linear
from gemmtune.kernels.models.naming import naming

# A layer's tensors in each format: those that it must have, the codes first, and those that it may have.
_GPTQ = ("qweight", "scales", "qzeros"), ("g_idx", "bias")
_TENSORS = {
    "gptq": _GPTQ,
    "gptq_v2": _GPTQ,
    "awq": (("qweight", "scales", "qzeros"), ("bias",)),
    "compressed-tensors": (
        ("weight_packed", "weight_scale"),
        ("weight_zero_point", "weight_g_idx", "weight_shape", "bias"),
    ),
}
_COMPUTED = ".rotary_emb.inv_freq"  # Older checkpoints saved it in every layer.


def load_checkpoint(
    model: nn.Module, source: str | os.PathLike[str], *, device: torch.device | str | None = None
) -> list[str]:
    """Loads a GPTQ, AWQ or compressed-tensors checkpoint, whole or not at all, and returns the int4 layers' names.

    `source` is a folder, a safetensors file beside its config, or a hub id. Each tensor takes the dtype of the one
    that it replaces. It goes to `device`, or else where that one was, or else from the meta device to the CPU.
    """
    with naming(os.fspath(source)):
        checkpoint = Checkpoint(source)
        required, optional = _TENSORS[checkpoint.scheme.format]
        codes = f".{required[0]}"
        linears = {name: _linear(model, name) for name in sorted(_owners(checkpoint.names, codes))}
        if not linears:
            raise InputError(f"the config says {checkpoint.scheme.format}, but no tensor is named *{codes}; correct it")
        places = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        dense = {name: tensor for name, tensor in places if name.rpartition(".")[0] not in linears}
        known = {f"{name}.{leaf}" for name in linears for leaf in (*required, *optional)}.union(dense)
        if extra := sorted(name for name in checkpoint.names - known if not name.endswith(_COMPUTED)):
            raise InputError(f"the model has no place for {extra[0]}; build it from this checkpoint's config")
        tensors = _dense_tensors(model, dense, checkpoint, device)
        layers = {}
        for name, linear in linears.items():
            with naming(name):
                layers[name] = _layer(checkpoint, name, linear, _destination(linear.weight, device))

    # Nothing from here on can fail.
    for name, tensor in tensors.items():
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, tensor)
    for name, layer in layers.items():
        model.set_submodule(name, layer.train(linears[name].training))
    return list(layers)


def _owners(names: Collection[str], suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in names if name.endswith(suffix)]


def _linear(model: nn.Module, name: str) -> nn.Linear:
    try:
        found = model.get_submodule(name)
    except AttributeError:
        found = None
    if not isinstance(found, nn.Linear):
        what = "no such layer" if found is None else f"a {type(found).__name__} there"
        raise InputError(f"{name} is quantised, but the model has {what}; build a model where it is an nn.Linear")
    dtype_name(found.weight.dtype, "the model")
    return found


def _layer(checkpoint: Checkpoint, name: str, linear: nn.Linear, device: torch.device) -> Int4Linear:
    scheme, dtype, (n, k) = checkpoint.scheme, linear.weight.dtype, linear.weight.shape
    required, optional = _TENSORS[scheme.format]
    present = [leaf for leaf in (*required, *optional) if f"{name}.{leaf}" in checkpoint.names]
    for leaf in (*required, *scheme.needs, *(() if linear.bias is None else ("bias",))):
        if leaf not in present:
            raise InputError(f"the checkpoint lacks its {leaf}; check that the files and the config belong together")
    tensors = {leaf: checkpoint.read(f"{name}.{leaf}", device) for leaf in present}
    if linear.bias is None and "bias" in tensors and not tensors["bias"].any():
        del tensors["bias"]  # AutoGPTQ gave every layer one.
    # A short last group can leave as many scales as even groups of another size would.
    for size in scheme.group_sizes:
        if k > size and k % size and tensors[required[1]].numel() == n * ceil_div(k, size):
            raise InputError(f"group size {size} makes uneven groups of K={k}; quantise with one that divides K")

    if scheme.format == "awq":
        layer = Int4Linear.from_awq(**tensors, dtype=dtype)
    elif scheme.format == "compressed-tensors":
        layer = Int4Linear.from_compressed_tensors(**tensors, dtype=dtype)
    else:
        layer = Int4Linear.from_gptq(**tensors, version=2 if scheme.format == "gptq_v2" else 1, dtype=dtype)
    if (layer.out_features, layer.in_features) != (n, k):
        found = f"{layer.out_features}x{layer.in_features}"
        raise InputError(f"it is {found} here but {n}x{k} in the model; build that from this checkpoint's config")
    return layer


def _dense_tensors(
    model: nn.Module, places: dict[str, Tensor], checkpoint: Checkpoint, target: torch.device | str | None
) -> dict[str, Tensor]:
    """A new value for each name. Tied names stay tied, unless the checkpoint gives them different values."""
    ties: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in places.items():
        ties[tensor].append(name)
    persistent, loaded = set(model.state_dict()), {}
    for old, names in ties.items():
        device = _destination(old, target)
        values = {name: _like(old, checkpoint.read(name, device), name) for name in names if name in checkpoint.names}
        if values:
            first = next(iter(values.values()))
        elif persistent.intersection(names):
            raise InputError(f"it lacks {names[0]}; check for a missing shard, and build the model from its config")
        else:
            first = (recompute(model, names[0]) if old.is_meta else old).to(device)
        for name in names:
            value = values.get(name, first)
            loaded[name] = first if value is first or torch.equal(value, first) else value
    return loaded


def _like(old: Tensor, value: Tensor, name: str) -> Tensor:
    if value.shape != old.shape or value.is_floating_point() != old.is_floating_point():
        raise InputError(
            f"{name} is {value.dtype} {list(value.shape)} here but {old.dtype} {list(old.shape)} in the model; "
            "build that from this checkpoint's config"
        )
    value = value.to(old.dtype)
    return nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value


def _destination(old: Tensor, device: torch.device | str | None) -> torch.device:
    return torch.device(device if device is not None else "cpu" if old.is_meta else old.device)
