"""The seam between kernels and everything that chooses among them."""

import functools
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from gemmtune.kernels.core.params import ParamValue as ParamValue
from gemmtune.kernels.core.problem import Config, Device, Key, Problem, ceil_div

if TYPE_CHECKING:
    import torch

K = TypeVar("K", bound=Key)
Operands = Sequence[Any]  # a call's tensors: its inputs, some of which may be None, and then its outputs
Launch = Callable[..., Any]  # takes operands of the shapes, strides and alignment that it was bound to


class Footprint(NamedTuple):
    """How a config lays a problem over a device, for the cost model."""

    block_m: int
    block_n: int
    block_k: int
    stages: int
    warps: int
    k_slices: int  # groups of warps in a block that take turns along K
    resident: int  # blocks that fit on an SM at once
    slots: int  # blocks that the whole device runs at once
    blocks: int
    depth: int  # the values of K that the longest block walks, over all its tiles
    tiles: int  # the output tiles that the longest block visits
    parts: int  # the most blocks that share an output tile
    persistent: bool
    synchronous: bool = True  # whether a warp waits for its own multiplications


class Runnable(Protocol):
    """What a call needs of an Instance, once it has been chosen."""

    def compile(self, key: Any, device: Device) -> None: ...
    def load(self, problem: Problem[Any], kbatch: int, device: "torch.device") -> None: ...
    def bind(self, problem: Problem[Any], kbatch: int, operands: Operands) -> Launch: ...


Instances = Callable[[Any], Mapping[str, Runnable]]  # for a key, what runs under each name that a table may give


class Instance(ABC, Generic[K]):
    """One kernel of a family. With a KBatch, it makes a config."""

    family: ClassVar[str]

    @property
    @abstractmethod
    def name(self) -> str:
        """Stable and readable; tables and databases refer to the instance by it."""

    @property
    def params(self) -> dict[str, ParamValue]:
        """What tells it from the operation's other instances, by name. A search sees these and KBatch."""
        return {"family": self.family}

    @property
    def kbatches(self) -> Sequence[int]:
        """Those worth searching, ascending."""
        return (1,)

    @property
    def configs(self) -> list[Config]:
        return [Config(self.name, kbatch) for kbatch in self.kbatches]

    @property
    def only_for_invariance(self) -> bool:
        """Whether it exists only to keep an order of summation, and so competes for no ordinary key."""
        return False

    def why_not_kbatch(self, kbatch: int) -> str | None:
        return None if 1 <= kbatch <= self.kbatches[-1] else f"its KBatch must be from 1 to {self.kbatches[-1]}"

    @abstractmethod
    def source_hash(self) -> str:
        """Changes when the kernel's source does, which makes its measurements stale."""

    def why_not(self, key: K, device: Device) -> str | None:
        """Why this cannot run `key`, if so. An instance that can run a key does so at every M."""
        return None

    def may_win(self, problem: Problem[K], device: Device) -> bool:
        """Whether it is worth a trial. If no instance of a search is, all are tried."""
        return True

    def summation_order(self, key: K, kbatch: int) -> str | None:
        """Names the order in which a row's products are added, if that depends neither on M nor on the other rows.

        On one device, configs that give the same name give the same bits.
        """
        return None

    def footprints(self, problem: Problem[K], kbatches: Sequence[int], device: Device) -> Iterable[Footprint | None]:
        """One for each KBatch, since they share most of the work. None where the cost model does not apply."""
        return [None] * len(kbatches)

    def footprint(self, problem: Problem[K], kbatch: int, device: Device) -> Footprint | None:
        (only,) = self.footprints(problem, [kbatch], device)
        return only

    def compile(self, key: K, device: Device) -> None:
        """Fills the compile cache. Safe in any thread, and needs no GPU."""

    def load(self, problem: Problem[K], kbatch: int, device: "torch.device") -> None:
        """Does ahead of time whatever would stall a first call."""

    @abstractmethod
    def bind(self, problem: Problem[K], kbatch: int, operands: Operands) -> Launch:
        """Raises CompileError if it cannot run after all."""


@dataclass(frozen=True, eq=False)
class TiledInstance(Instance[K]):
    """Its fields that hold numbers are its parameters."""

    block_m: int
    block_n: int
    block_k: int

    @property
    def name(self) -> str:
        return f"{self.family}-{self.block_m}x{self.block_n}x{self.block_k}"

    @property
    def params(self) -> dict[str, ParamValue]:
        values = ((name, getattr(self, name)) for name in self.__match_args__)
        return super().params | {name: value for name, value in values if isinstance(value, int)}

    def split_k_footprint(self, problem: Problem[K], kbatch: int, device: Device, stages: int, warps: int) -> Footprint:
        """Of one block for each tile and part of K."""
        steps = ceil_div(problem.key.k, self.block_k)
        parts = min(kbatch, steps)
        return Footprint(
            *(self.block_m, self.block_n, self.block_k, stages, warps),
            k_slices=1,
            resident=1,
            slots=device.sm_count,
            blocks=problem.key.m_blocks(problem.m, self.block_m) * ceil_div(problem.key.n, self.block_n) * parts,
            depth=ceil_div(steps, parts) * self.block_k,
            tiles=1,
            parts=parts,
            persistent=False,
        )


class ParameterSpace(Protocol):
    """The configs of one key, where they are too many to list."""

    @property
    def choices(self) -> Mapping[str, Sequence[ParamValue]]:
        """Each parameter's values, `kbatch` included if there is one."""

    def config(self, params: Mapping[str, ParamValue]) -> Config | None:
        """None for a combination that is not valid."""


@dataclass(frozen=True)
class Family:
    name: str
    # Of the families that can run a key, those of the lowest tier compete; the others are last resorts.
    tier: int
    runs_on: Callable[[Device], bool]
    instances: Callable[[], Iterable[Instance[Any]]]
    space: Callable[[Any], ParameterSpace | None] = lambda key: None  # a key's, to be sampled in place of `instances`


class Kernels:
    """An operation's families, for one weight format."""

    def __init__(
        self,
        *families: Family,
        default: Config | Callable[[Problem[Key]], Config] | None = None,
        is_exact: bool = False,
        needs: str = "",
    ) -> None:
        """`default` serves the ordinary keys that no table holds, in place of the cost model's choice.

        `is_exact` says that no sum is rounded, so that every order of summation gives the same bits. `needs` tells
        the user of a device on which none of the families runs.
        """
        self.needs = needs
        self.families, self.default, self.is_exact = families, default, is_exact

    def default_for(self, problem: Problem[Key]) -> Config | None:
        if problem.key.batch_invariant:
            return None
        return self.default(problem) if callable(self.default) else self.default

    @functools.cached_property
    def instances(self) -> Mapping[str, Instance[Any]]:
        return {instance.name: instance for family in self.families for instance in family.instances()}


@functools.cache
def python_source_hash(*paths: Path) -> str:
    return hashlib.sha256("".join(path.read_text() for path in paths).encode()).hexdigest()[:12]
