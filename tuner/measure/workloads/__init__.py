"""For each operation, a module of its name: random problems with known results, and the peers for `gemmtune bench`."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.moe import UNFUSED, MoeKey
from gemmtune.kernels.core.problem import Key
from gemmtune.kernels.dispatch import dispatcher
from gemmtune.tuner.measure.peer import Peer, Variants
from gemmtune.tuner.measure.workload import Workload


def workload(key: Key, device: torch.device, exact: bool) -> Workload:
    """With `exact`, inputs are small integers, so that a right result has no error at all."""
    found: Workload = import_module(f"{__name__}.{key.operation}").workload(key, device, exact)
    return found


def peers(key: Key, device: torch.device) -> Mapping[str, Peer]:
    """gemmtune itself first, then each peer that is installed and supports the key."""
    module = import_module(f"{__name__}.{'moe_layer' if len(gemms(key)) > 1 else key.operation}")
    found: Mapping[str, Peer] = module.peers(key, device)
    if key == (ordinary := _ordinary(key)):
        return found
    # Of the libraries, only Humming has these modes.
    kept = {name: found[name] for name in ("floor", "humming") if name in found}
    return {"gemmtune": _served(key, device), "ordinary": module.peers(ordinary, device)["gemmtune"], **kept}


def gemms(key: Key) -> Sequence[Key]:
    """Those that `peers` runs. The first GEMM of a layer of experts stands for the layer, if peers could run that."""
    if isinstance(key, MoeKey) and key.activation != UNFUSED and not key.all_experts and key == _ordinary(key):
        with contextlib.suppress(InputError):  # Its groups may not divide the second GEMM's K.
            return key, replace(key, n=key.k, k=key.n // 2, projection="down")
    return (key,)


def _ordinary(key: Key) -> Key:
    """With 16-bit activations, and not batch-invariant."""
    defaults: dict[str, Any] = {"batch_invariant": False, "activations": ""}
    return replace(key, **{name: value for name, value in defaults.items() if name in key.identity})


def _served(key: Key, device: torch.device) -> Peer:
    own = workload(key, device, exact=False)
    case = functools.lru_cache(maxsize=1)(own.case)

    def copy() -> Variants:
        weights = own.weights.clone()
        return [lambda m, turn: functools.partial(case(m).served(dispatcher.current), weights, turn)]

    return Peer(copy, own.weights.nbytes, lambda m, result: case(m).error())
