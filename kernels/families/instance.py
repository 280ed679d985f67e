"""The seam between kernels and everything that chooses among them."""

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Generic, NamedTuple, TypeVar

from gemmtune.kernels.core.problem import Device, Key, Problem, ceil_div

if TYPE_CHECKING:
    import torch

K = TypeVar("K", bound=Key)

# Runs one config on one problem. The operation defines the arguments.
Launch = Callable[..., None]


class Footprint(NamedTuple):
    """How a config lays a problem over a device. The ranker and the fallback rule see configs only through this."""

    block_m: int
    block_n: int
    block_k: int
    stages: int
    warps: int
    teams: int  # groups of warps in a block that take turns along K
    resident: int  # blocks that fit on an SM at once
    slots: int  # blocks that the whole device runs at once
    blocks: int
    depth: int  # the values of K that the longest block walks, over all its tiles
    tiles: int  # the output tiles that the longest block visits
    parts: int  # the most blocks that share an output tile
    persistent: bool
    synchronous: bool = True  # whether a warp waits for its own multiplications


@dataclass(frozen=True)
class Instance(ABC, Generic[K]):
    """One kernel of a family, with its tile."""

    family: ClassVar[str]
    block_m: int
    block_n: int
    block_k: int

    @property
    def name(self) -> str:
        """Stable and readable; tables and databases refer to the instance by it."""
        return f"{self.family}-{self.block_m}x{self.block_n}x{self.block_k}"

    @property
    def params(self) -> dict[str, int | str | bool]:
        """What tells it from the operation's other instances, by name. A search sees these and KBatch."""
        own = {name: value for name in self.__match_args__ if isinstance(value := getattr(self, name), int)}
        return {"family": self.family, **own}

    @property
    @abstractmethod
    def kbatches(self) -> Sequence[int]:
        """The KBatch values worth searching, ascending. Every value from 1 to the last is legal."""

    @abstractmethod
    def source_hash(self) -> str:
        """Changes when the kernel's source does, which makes its measurements stale."""

    def why_not(self, key: K, device: Device) -> str | None:
        """Why this cannot run `key`, if so. An instance that can run a key does so at every M."""
        return None

    @abstractmethod
    def footprint(self, problem: Problem[K], kbatch: int, device: Device) -> Footprint: ...

    def plain_footprint(self, problem: Problem[K], kbatch: int, device: Device, stages: int, warps: int) -> Footprint:
        """The footprint of one block for each tile and part of K."""
        steps = ceil_div(problem.key.k, self.block_k)
        parts = min(kbatch, steps)
        return Footprint(
            *(self.block_m, self.block_n, self.block_k, stages, warps),
            teams=1,
            resident=1,
            slots=device.sm_count,
            blocks=problem.key.m_blocks(problem.m, self.block_m) * ceil_div(problem.key.n, self.block_n) * parts,
            depth=ceil_div(steps, parts) * self.block_k,
            tiles=1,
            parts=parts,
            persistent=False,
        )

    def compile(self, key: K, device: Device) -> None:
        """Fills the compile cache. Safe in any thread, and needs no GPU."""

    @abstractmethod
    def bind(self, problem: Problem[K], kbatch: int, device: "torch.device") -> Launch: ...


@dataclass(frozen=True)
class Family(Generic[K]):
    name: str
    # Of the families that run on a device, those of the lowest tier compete; the others are last resorts.
    tier: int
    runs_on: Callable[[Device], bool]
    instances: Callable[[], Iterable[Instance[K]]]


@functools.cache
def python_source_hash(path: Path) -> str:
    return hashlib.sha256(path.read_text().encode()).hexdigest()[:12]
