"""What `gemmtune bench` compares an operation with."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.problem import Key
from gemmtune.tuner.measure.floor import read_only
from gemmtune.tuner.measure.results import error_share
from gemmtune.tuner.measure.workload import part

# Peers round and sum in their own ways, some in 16 bits. Wrong weights or a wrong layout are off by far more.
TOLERANCE, FP8_TOLERANCE = 0.15, 0.4

# For each variant of a peer, a function from M and a turn to a call. workload.py says what a turn is.
Variants = Sequence[Callable[[int, int], Callable[[], object]]]
# From M and what the call of turn 0 returned, the worst element's error as a share of its tolerance.
Check = Callable[[int, Any], float]
Linear = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Peer:
    """Something to compare with. If it has several variants, the fastest counts."""

    copy: Callable[[], Variants]  # builds one copy of the peer's own weights
    weight_bytes: int
    check: Check | None  # None if it computes nothing
    ms: range = range(1, MAX_M + 1)


def floor(key: Key, weights: torch.Tensor) -> Peer:
    """Reads the weights that a call needs, and does nothing with them."""

    def copy() -> Variants:
        own = weights.clone()
        return [lambda m, turn: functools.partial(read_only, part(own, key.read_bytes(m), turn))]

    return Peer(copy, weights.nbytes, None)


def tolerance_of(key: Key) -> float:
    return FP8_TOLERANCE if key.fields.get("activations") == "fp8" else TOLERANCE


def close_to(expected: Callable[[int], torch.Tensor], tolerance: float = TOLERANCE) -> Check:
    at = functools.lru_cache(maxsize=1)(expected)
    return lambda m, result: error_share(result, at(m), tolerance)


@functools.lru_cache(maxsize=4)
def activations(m: int, k: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The same values each time and in every dtype, so that one reference serves all peers."""
    return torch.randn(m, k, device=device, generator=torch.Generator(device).manual_seed(m)).to(dtype)
