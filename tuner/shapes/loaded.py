"""A model in memory, whose packed layers know their own keys. Only a caller that has one imports this, and torch."""

from dataclasses import replace

from torch import nn

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.moe import MoeKey
from gemmtune.kernels.models.layer import PackedLayer
from gemmtune.tuner.shapes.counted import CountedShape, merged


def read(model: nn.Module, routing: str = "") -> list[CountedShape]:
    keys = {name: each.key for name, each in _layers(model).items()}
    routed = {name: replace(key, routing=routing) for name, key in keys.items() if isinstance(key, MoeKey)}
    if routing and not routed:
        raise InputError(f"this {type(model).__name__} has no packed experts; leave out routing")
    return merged(CountedShape(key, layers=(name,)) for name, key in (keys | routed).items())


def devices(model: nn.Module) -> list[str]:
    return list(dict.fromkeys(str(each.packed.device) for each in _layers(model).values() if not each.packed.is_meta))


def _layers(model: nn.Module) -> dict[str, PackedLayer]:
    layers = {name: each for name, each in model.named_modules() if isinstance(each, PackedLayer)}
    if not layers:
        raise InputError(f"this {type(model).__name__} has no packed layer; use from_pretrained or swap_linears first")
    return layers
