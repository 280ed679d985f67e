"""A model in memory, whose packed layers know their own keys. Only a caller that has one imports this, and torch."""

from torch import nn

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.models.layer import PackedLayer
from gemmtune.tuner.shapes.counted import CountedShape, merged


def read(model: nn.Module) -> list[CountedShape]:
    layers = _layers(model).items()
    return merged(CountedShape(each.key, layers=(name,), top_k=getattr(each, "top_k", 0)) for name, each in layers)


def devices(model: nn.Module) -> list[str]:
    return list(dict.fromkeys(str(each.packed.device) for each in _layers(model).values() if not each.packed.is_meta))


def _layers(model: nn.Module) -> dict[str, PackedLayer]:
    layers = {name: each for name, each in model.named_modules() if isinstance(each, PackedLayer)}
    if not layers:
        raise InputError(f"this {type(model).__name__} has no packed layer; use from_pretrained or swap_linears first")
    return layers
