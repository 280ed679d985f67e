"""`warmup`."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch

from gemmtune.kernels.core.errors import CompileError, InputError
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.core.problem import Device, Key, Problem
from gemmtune.kernels.cuda.devices import describe
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch import dispatcher as dispatch
from gemmtune.kernels.families.instance import Instance
from gemmtune.kernels.formats import tensors
from gemmtune.kernels.formats.packed.weight import PackedWeight


def warmup(weights: Iterable[PackedWeight], max_m: int = 8192) -> None:
    """Compiles and loads now, in parallel, every kernel that these packed weights need for M up to `max_m`."""
    if not isinstance(weights, Iterable):
        raise InputError(f"warmup takes a list of packed weights, not a {type(weights).__name__}")
    if max_m < 1:
        raise InputError(f"max_m must be at least 1, not {max_m}")
    dispatcher = dispatch.current
    needed: dict[tuple[Instance[Any], Key, Device], tuple[PackedWeight, int]] = {}
    for (key, device), w in {(_key_of(w), w.device): w for w in weights}.items():
        target = describe(device)
        for m in sorted({max_m, *(top + 1 for top in (0, *dispatcher.breakpoints(key, target)) if top < max_m)}):
            instance = catalog.instances(key)[dispatcher.resolve(Problem(key, m), target).instance]
            needed.setdefault((instance, key, target), (w, m))

    with catalog.compile_pool() as pool:
        list(pool.map(lambda job: _compile_quietly(*job), needed))
    for (_, key, _), (w, m) in needed.items():
        launch = dispatcher.bind(Problem(key, m), w.device, recorded=False)
        if w.device.type == "cuda" and key == w.key:  # Only a call makes Triton compile.
            x = tensors.aligned(torch.zeros(m, w.k, dtype=w.dtype, device=w.device))
            launch(x, x.stride(0), w.data, None, x.new_empty(m, w.n))


def _key_of(w: PackedWeight) -> Key:
    if not isinstance(w, PackedWeight):
        raise InputError(f"warmup takes a list of packed weights, not of {type(w).__name__}")
    key = w.key
    if len(w.shape) == 2:
        return key
    return GroupedKey(key.n, key.k, key.dtype, key.group_size, key.zero_points, key.bits, experts=w.shape[0])


def _compile_quietly(instance: Instance[Any], key: Key, device: Device) -> None:
    with contextlib.suppress(CompileError):  # Binding warns, and falls back.
        instance.compile(key, device)
