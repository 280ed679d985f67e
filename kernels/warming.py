"""`warmup`."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch

from gemmtune.kernels import catalog, dispatch, tensors
from gemmtune.kernels.devices import describe
from gemmtune.kernels.errors import CompileError, InputError
from gemmtune.kernels.family import Instance
from gemmtune.kernels.grouped.key import GroupedKey
from gemmtune.kernels.packed.weight import PackedWeight
from gemmtune.kernels.problem import Device, Key, Problem


def warmup(weights: Iterable[PackedWeight], max_m: int = 8192) -> None:
    """Compiles and loads now, in parallel, every kernel that these packed weights need for M up to `max_m`."""
    if not isinstance(weights, Iterable):
        raise InputError(f"warmup takes a list of packed weights, not a {type(weights).__name__}")
    if max_m < 1:
        raise InputError(f"max_m must be at least 1, not {max_m}")
    dispatcher = dispatch.current
    needed: dict[tuple[Instance[Any], Key, Device], tuple[PackedWeight, int]] = {}
    for (key, where), w in {(_key_of(w), w.device): w for w in weights}.items():
        device = describe(where)
        for m in sorted({max_m, *(top + 1 for top in (0, *dispatcher.breakpoints(key, device)) if top < max_m)}):
            instance = catalog.instances(key.op)[dispatcher.resolve(Problem(key, m), device).instance]
            needed.setdefault((instance, key, device), (w, m))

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
