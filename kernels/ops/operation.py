"""The seam between an operation and the tuner, which knows none by name."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic

import torch

from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.problem import Config, Key
from gemmtune.kernels.cuda.floor import read_only
from gemmtune.kernels.families.instance import Family, K
from gemmtune.kernels.ops.workload import Workload, part

# For each variant of a peer, a function from M and a turn to a call. workload.py says what a turn is.
Variants = Sequence[Callable[[int, int], Callable[[], object]]]


@dataclass(frozen=True)
class Peer:
    """Something to compare with. If it has several variants, the fastest counts."""

    copy: Callable[[], Variants]  # builds one copy of the peer's own weights
    weight_bytes: int
    ms: range = range(1, MAX_M + 1)


def floor(key: Key, weights: torch.Tensor) -> Peer:
    """Reads the weights that a call needs, and does nothing with them."""

    def copy() -> Variants:
        own = weights.clone()
        return [lambda m, turn: functools.partial(read_only, part(own, key.read_bytes(m), turn))]

    return Peer(copy, weights.nbytes)


@dataclass(frozen=True)
class Operation(Generic[K]):
    families: Sequence[Family[K]]
    # With `exact`, inputs are small integers, so that a right result has no error at all.
    workload: Callable[[K, torch.device, bool], Workload]
    # gemmtune itself first, then each peer that is installed and supports the key.
    peers: Callable[[K, torch.device], Mapping[str, Peer]]
    default: Config | None = None  # serves what no table holds, in place of the cost model's choice
