"""`load_checkpoint`."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.formats.tensors import dtype_name
from gemmtune.kernels.models.buffers import recompute
from gemmtune.kernels.models.checkpoint import Checkpoint
from gemmtune.kernels.models.naming import naming
from gemmtune.kernels.models.renaming import Place
from gemmtune.kernels.models.slots import fill, mark_packed
from gemmtune.kernels.models.stored import StoredLayers


def load_checkpoint(
    model: nn.Module, source: str | os.PathLike[str], *, device: torch.device | str | None = None
) -> list[str]:
    """Loads a quantised checkpoint, whole or not at all, and returns the packed layers' names.

    `source` is a folder, a safetensors file beside its config, or a hub id. Each tensor takes the dtype of the one
    that it replaces. It goes to `device`, or else where that one was, or else from the meta device to the CPU.
    """
    with naming(os.fspath(source)):
        checkpoint = Checkpoint.open(source)
        stored = StoredLayers(model, checkpoint)
        places = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
        replaced = {name for slot in stored.slots for name in slot.tensors}
        dense = {name: tensor for name, tensor in places.items() if name not in replaced}
        for slot in stored.slots:
            dtype_name(places[slot.weight].dtype, "the model")
        tensors = _dense_tensors(model, dense, checkpoint, _stored_names(stored, dense), device)
        layers = {
            slot: stored.layer(slot, places[slot.weight].dtype, _destination(places[slot.weight], device))
            for slot in stored.slots
        }

    # Nothing from here on can fail.
    for name, tensor in tensors.items():
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, tensor)
    for slot, layer in layers.items():
        fill(model, slot, layer)
    mark_packed(model)
    return [slot.name for slot in layers]


def _stored_names(stored: StoredLayers, dense: Collection[str]) -> dict[str, str]:
    """From a dense tensor's name in the model to its name in the checkpoint."""
    found = {}
    for name in stored.other_names:
        place = stored.renaming.place(name)
        if name in dense and (place is None or stored.reader.is_packed):
            place = Place(name)
        if place is None or place.name not in dense:
            raise InputError(f"the model has no place for {name}; build it from this checkpoint's config")
        if place != Place(place.name):
            raise InputError(f"transformers stacks or converts {name} as it loads; use from_pretrained")
        found[place.name] = name
    return found


def _dense_tensors(
    model: nn.Module,
    places: dict[str, Tensor],
    checkpoint: Checkpoint,
    stored: Mapping[str, str],
    target: torch.device | str | None,
) -> dict[str, Tensor]:
    """A new value for each name. Tied names stay tied, unless the checkpoint gives them different values."""
    ties: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in places.items():
        ties[tensor].append(name)
    persistent, loaded = set(model.state_dict()), {}
    for old, names in ties.items():
        device = _destination(old, target)
        values = {name: _like(old, checkpoint.read(stored[name], device), name) for name in names if name in stored}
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
