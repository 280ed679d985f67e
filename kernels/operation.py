"""The seam between an operation and the tuner, which knows none by name."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol

import torch

from gemmtune.kernels.family import Family, K, Launch
from gemmtune.kernels.ladder import LARGEST_M

# Runs once on the given copy of the weights.
Call = Callable[[torch.Tensor], object]


class Case(Protocol):
    """Fresh inputs for one M, with an output that is filled with NaN and lies between guard bands."""

    @property
    def out(self) -> torch.Tensor: ...

    def direct(self, launch: Launch) -> Call:
        """Computes `out` with one config."""

    def served(self) -> Call:
        """Computes `out` through the public function and its dispatcher."""

    def error(self) -> float:
        """The worst element's error as a share of its tolerance. Infinite for NaN or a damaged guard band."""


class Workload(Protocol):
    """Random weights for one key, and the results that they should give."""

    @property
    def weights(self) -> torch.Tensor: ...

    def case(self, m: int) -> Case: ...

    def anchor(self, m: int) -> Call:
        """Work of the problem's kind that none of our kernels does. Ratios to it compare across nights."""


@dataclass(frozen=True)
class Peer:
    """Something to compare with. If it has several variants, the fastest counts."""

    # Builds one copy of the peer's own weights, and returns for each variant a function from M to a call.
    copy: Callable[[], Sequence[Callable[[int], Callable[[], object]]]]
    weight_bytes: int
    largest_m: int = LARGEST_M


@dataclass(frozen=True)
class Operation(Generic[K]):
    families: Sequence[Family[K]]
    # With `exact`, inputs are small integers, so that a right result has no error at all.
    workload: Callable[[K, torch.device, bool], Workload]
    peers: Callable[[K, torch.device], Mapping[str, Peer]]
