"""`warmup`."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple, Protocol, runtime_checkable

import torch

from gemmtune.kernels.core.errors import CompileError, InputError
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import catalog, dispatcher
from gemmtune.kernels.families.instance import Instances
from gemmtune.kernels.formats.packed.weight import PackedWeight


@runtime_checkable
class Layer(Protocol):
    """It knows how its weights are called, which those of routed experts do not show."""

    @property
    def key(self) -> Key: ...
    @property
    def weight(self) -> PackedWeight: ...
    @property
    def instances(self) -> Instances: ...


class Place(NamedTuple):
    key: Key
    device: torch.device
    instances: Instances


def warmup(weights: Iterable[PackedWeight | Layer], max_m: int = 8192) -> None:
    """Compiles and loads now, in parallel, every kernel that these packed weights or layers need up to `max_m`."""
    if not isinstance(weights, Iterable):
        raise InputError(f"warmup takes a list of packed weights, not a {type(weights).__name__}")
    if max_m < 1:
        raise InputError(f"max_m must be at least 1, not {max_m}")
    serving = dispatcher.current
    places = dict.fromkeys(each._replace(key=serving.served_key(each.key)) for each in map(_place, weights))
    if places:
        serving.warnings.if_unmatched(serving.tables[0], [(each.key, devices.describe(each.device)) for each in places])
    needed: dict[tuple[Config, Place], Problem[Key]] = {}
    with catalog.compile_pool() as pool:
        for place in places:
            key, target = place.key, devices.describe(place.device)
            for m in sorted(top + 1 for top in (0, *serving.breakpoints(key, target)) if top < max_m):
                config = serving.resolve(problem := Problem(key, m), target)
                if needed.setdefault((config, place), problem) is problem:
                    pool.submit(place.instances(key)[config.instance].compile, key, target)  # Loading reports failure.
    for (_, (key, device, instances)), problem in needed.items():
        for config, *_ in serving.choices(problem, devices.describe(device)):
            with contextlib.suppress(CompileError):  # The call warns, and falls back likewise.
                instances(key)[config.instance].load(problem, config.kbatch, device)
                break


def _place(w: PackedWeight | Layer) -> Place:
    if isinstance(w, Layer):
        return Place(w.key, w.weight.device, w.instances)
    if not isinstance(w, PackedWeight):
        raise InputError(f"warmup takes a list of packed weights, not of {type(w).__name__}")
    return Place(w.key if len(w.shape) == 2 else GroupedKey.of(w.key, experts=w.shape[0]), w.device, catalog.instances)
