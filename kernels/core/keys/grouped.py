"""What identifies a grouped problem. Its M is the rows of all the groups together."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

from gemmtune.kernels.core.buckets import MAX_TOKENS, buckets_to
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys import registry, routing
from gemmtune.kernels.core.keys.dense import PER_CHANNEL, DenseKey
from gemmtune.kernels.core.problem import Key, ceil_div, check_dtype

MAX_EXPERTS, MAX_GROUPS = 1024, 64


@dataclass(frozen=True)
class GroupedKey(Key):
    """Stacked experts of N x K, or a list of groups, whose largest sizes N and K then are."""

    op = operation = "grouped"
    dtype: str = "fp16"
    group_size: int = 128
    zero_points: bool = False
    bits: int = 4
    experts: int = 1
    groups: str = ""  # of a list, such as 512x4096+4096x1024
    weights: str = field(default="", kw_only=True)  # a weight format other than the integers of `bits`

    def __post_init__(self) -> None:
        super().__post_init__()
        check_dtype(self.dtype)
        if self.weights:
            format = registry.format_key_type(self.weights).format
            self._settle(bits=format.bits, weights="" if self.weights == f"int{format.bits}" else self.weights)
            if len(format.group_sizes) == 1 and self.group_size == GroupedKey.group_size:
                self._settle(group_size=format.group_sizes[0])
        elif self.bits not in (4, 8, 16):
            raise InputError(f"grouped weights must have 4, 8 or 16 bits, not {self.bits}")
        if self.groups:
            self._settle_list()
        if not 1 <= self.experts <= MAX_EXPERTS:
            raise InputError(f"there must be from 1 to {MAX_EXPERTS} experts, not {self.experts}")
        if self.bits == 16:
            self._settle(group_size=PER_CHANNEL, zero_points=False)
        elif len(sizes := {self.dense(shape).group_size for shape in set(self.shapes)}) == 1:
            self._settle(group_size=sizes.pop())
        else:
            raise InputError(
                "one scale for a K of 32, 64 or 128 counts as that group size, which the others must share"
            )

    @classmethod
    def of(cls, key: DenseKey, experts: int) -> Self:
        """A stack of such weights."""
        return cls(key.n, key.k, key.dtype, key.group_size, key.zero_points, experts=experts, weights=key.op)

    @property
    def shapes(self) -> tuple[tuple[int, int], ...]:
        """Each product's N and K."""
        return parse_groups(self.groups) if self.groups else ((self.n, self.k),) * self.experts

    @property
    def buckets(self) -> tuple[int, ...]:
        return buckets_to(MAX_TOKENS * (self.experts if self.groups else routing.top_k(self.experts)))

    @property
    def format(self) -> str | None:
        """The name of the weights' format; None if they are plain."""
        return None if self.bits == 16 else self.weights or f"int{self.bits}"

    def dense(self, shape: tuple[int, int] | None = None) -> DenseKey:
        """The key of one problem's packed weights; by default the deepest."""
        key_type = registry.format_key_type(self.format or "")
        return _dense_key(key_type, *(shape or (self.n, self.k)), self.dtype, self.group_size, self.zero_points)

    def row_counts(self, m: int) -> tuple[int, ...]:
        """The rows of each product, as they are tuned."""
        return routing.even(m, self.experts) if self.groups else routing.routed(m, self.experts)

    def m_blocks(self, m: int, block_m: int) -> int:
        return _blocks(self.row_counts(m), block_m)

    def flops(self, m: int) -> int:
        return sum(2 * rows * n * k for rows, (n, k) in zip(self.row_counts(m), self.shapes, strict=True))

    def weight_bytes(self) -> int:
        return sum(map(self._bytes_of, self.shapes))

    def read_bytes(self, m: int) -> int:
        if not self.groups:
            return self.products(m) * self._bytes_of((self.n, self.k))
        return sum(self._bytes_of(shape) for shape in self.shapes[:m])

    def traffic_bytes(self, m: int) -> int:
        if not self.groups:
            return super().traffic_bytes(m)
        return self.read_bytes(m) + sum(
            2 * r * (n + k) for r, (n, k) in zip(self.row_counts(m), self.shapes, strict=True)
        )

    def _bytes_of(self, shape: tuple[int, int]) -> int:
        return self.dense(shape).weight_bytes() if self.format else 2 * shape[0] * shape[1]

    def _settle_list(self) -> None:
        shapes = parse_groups(self.groups)
        if (largest := largest_sizes(shapes)) != (self.n, self.k):
            raise InputError(f"N and K must be the largest of the groups', {largest[0]} and {largest[1]}")
        if self.experts not in (1, len(shapes)):
            raise InputError(f"there are {len(shapes)} groups, so leave out experts={self.experts}")
        self._settle(groups=format_groups(shapes), experts=len(shapes))

    def _settle(self, **fields: object) -> None:
        """The same problem must have the same key, however it was spelt."""
        for name, value in fields.items():
            object.__setattr__(self, name, value)


@functools.lru_cache(maxsize=1024)
def parse_groups(text: str) -> tuple[tuple[int, int], ...]:
    items = text.split("+")
    if len(items) > MAX_GROUPS:
        raise InputError(f"a list may have {MAX_GROUPS} groups, not {len(items)}; split it, or stack equal shapes")
    sizes = [re.fullmatch(r"\s*([1-9]\d{0,11})\s*[xX\u00d7]\s*([1-9]\d{0,11})\s*", item) for item in items]
    if not all(sizes):
        raise InputError(f"groups are NxK joined by +, such as 4096x1024+512x4096, not {text!r}")
    return tuple((int(each[1]), int(each[2])) for each in sizes if each)


def format_groups(shapes: Iterable[tuple[int, int]]) -> str:
    return "+".join(f"{n}x{k}" for n, k in sorted(shapes))


def largest_sizes(shapes: Iterable[tuple[int, int]]) -> tuple[int, int]:
    ns, ks = zip(*shapes, strict=True)
    return max(ns), max(ks)


@functools.lru_cache(maxsize=4096)
def _dense_key(key_type: type[DenseKey], n: int, k: int, dtype: str, group_size: int, zero_points: bool) -> DenseKey:
    return key_type(n, k, dtype, group_size, zero_points)


@functools.lru_cache(maxsize=4096)
def _blocks(counts: tuple[int, ...], block_m: int) -> int:
    return sum(ceil_div(rows, block_m) for rows in counts)
