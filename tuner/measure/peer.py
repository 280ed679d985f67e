"""What `gemmtune bench` compares an operation with."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.problem import Key
from gemmtune.tuner.measure.floor import read_only
from gemmtune.tuner.measure.workload import part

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
