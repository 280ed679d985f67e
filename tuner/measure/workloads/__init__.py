"""For each operation, a module of its name: random problems with known results, and the peers for `gemmtune bench`."""

from collections.abc import Mapping
from importlib import import_module

import torch

from gemmtune.kernels.core.problem import Key
from gemmtune.tuner.measure.peer import Peer
from gemmtune.tuner.measure.workload import Workload


def workload(key: Key, device: torch.device, exact: bool) -> Workload:
    """With `exact`, inputs are small integers, so that a right result has no error at all."""
    found: Workload = import_module(f"{__name__}.{key.operation}").workload(key, device, exact)
    return found


def peers(key: Key, device: torch.device) -> Mapping[str, Peer]:
    """gemmtune itself first, then each peer that is installed and supports the key."""
    found: Mapping[str, Peer] = import_module(f"{__name__}.{key.operation}").peers(key, device)
    return found
