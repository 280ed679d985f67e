"""The values that every layer shares."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Generic, Self, TypeVar

from gemmtune.kernels.core.buckets import M_BUCKETS
from gemmtune.kernels.core.errors import InputError

FieldValue = int | str | bool
MAX_SIDE = 1 << 21
MEMORY_BOUND_ROWS = 64
DTYPES = ("fp16", "bf16")


@dataclass(frozen=True)
class Key(ABC):
    """Everything about a problem but M. Each operation's subclass declares its further fields.

    A field's default never changes, since what is stored may leave it out. One that is added to a released key is
    keyword-only, which keeps it out of files and messages until it is set.
    """

    op: ClassVar[str]  # the name that users type, and that is stored
    operation: ClassVar[str]  # its folder in ops/, and its module among the tuner's workloads
    n: int
    k: int
    # Whether a row of the output must have the same bits in any batch. Such a key has table rows of its own.
    batch_invariant: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not (0 < self.n <= MAX_SIDE and 0 < self.k <= MAX_SIDE):
            raise InputError(f"N and K must be from 1 to {MAX_SIDE}, not N={self.n} and K={self.k}")

    @property
    def as_called(self) -> "Key":
        """Less any field that only says how it is tuned."""
        return self

    def as_batch_invariant(self) -> Self:
        return dataclasses.replace(self, batch_invariant=True)

    @property
    def fields(self) -> dict[str, FieldValue]:
        """As they are shown and exported."""
        return {name: getattr(self, name) for name in self.__match_args__} | self.identity

    @property
    def identity(self) -> dict[str, FieldValue]:
        """The fields that differ from their defaults, so that a new field changes no key's identity."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}

    @property
    def buckets(self) -> tuple[int, ...]:
        """The M that are tuned by default. Beyond the last, the fallback's choice stays the same."""
        return M_BUCKETS

    def rows(self, m: int) -> int:
        """Of all the products that one call computes."""
        return m

    def m_blocks(self, m: int, block_m: int) -> int:
        """The blocks that those rows fill, no two products sharing one."""
        return ceil_div(m, block_m)

    def products(self, m: int) -> int:
        """Those that have rows."""
        return self.m_blocks(m, m)

    def is_memory_bound(self, m: int) -> bool:
        """Whether no product has enough rows for its arithmetic to matter."""
        return self.m_blocks(m, MEMORY_BOUND_ROWS) == self.products(m)

    def flops(self, m: int) -> int:
        return 2 * self.rows(m) * self.n * self.k

    @abstractmethod
    def weight_bytes(self) -> int: ...

    def read_bytes(self, m: int) -> int:
        """Of the weights that one call needs."""
        return self.weight_bytes()

    def traffic_bytes(self, m: int) -> int:
        """The bytes moved if each operand is read once and the output written once."""
        return self.read_bytes(m) + 2 * self.rows(m) * (self.n + self.k)

    @property
    def settings(self) -> str:
        """The fields beyond N and K, as NAME=VALUE with spaces between."""
        return " ".join(
            f"{name}={value}" for name, value in self.fields.items() if name not in ("n", "k") and value != ""
        )

    def __str__(self) -> str:
        return f"{self.op} {self.n}x{self.k} {self.settings}".rstrip()


KeyT = TypeVar("KeyT", bound=Key, covariant=True)


@dataclass(frozen=True)
class Problem(Generic[KeyT]):
    key: KeyT
    m: int

    @property
    def roofline_us(self) -> float:
        """About the least that an H100 takes. It only sizes samples and weighs problems against each other."""
        return 3 + max(self.key.traffic_bytes(self.m) / 3e6, self.key.flops(self.m) / 7e8)

    @property
    def is_long(self) -> bool:
        """Whether the time to measure it goes to the calls themselves, rather than to setting them up."""
        return self.roofline_us > 400

    def __str__(self) -> str:
        return f"{self.key} M={self.m}"


@dataclass(frozen=True, order=True)
class Config:
    """A kernel instance, by name, and the number of parts that it splits K into."""

    instance: str
    kbatch: int = 1

    def __str__(self) -> str:
        return f"{self.instance} with KBatch {self.kbatch}"


@dataclass(frozen=True, order=True)
class Device:
    name: str
    arch: str  # sm_90, gfx942 or cpu
    sm_count: int

    @property
    def capability(self) -> int:
        """90 for sm_90, and 0 for anything but an NVIDIA GPU."""
        return int(self.arch.removeprefix("sm_")) if self.arch.startswith("sm_") else 0

    def resembles(self, other: "Device") -> bool:
        return (self.arch, self.sm_count) == (other.arch, other.sm_count)


@dataclass(frozen=True)
class Environment:
    """Winners are chosen within one environment."""

    device: Device
    driver: str
    compiler: str
    torch: str


def check_dtype(dtype: str) -> None:
    if dtype not in DTYPES:
        raise InputError(f"dtype must be fp16 or bf16, not {dtype!r}")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
