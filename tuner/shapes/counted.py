"""What a source asks to have tuned."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gemmtune.kernels.core.buckets import MAX_TOKENS, buckets_to
from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.kernels.core.keys.registry import field_types, make_key
from gemmtune.kernels.core.problem import FieldValue, Key
from gemmtune.tuner.shapes.histogram import with_profile

Stated = tuple[tuple[str, FieldValue], ...]  # The key fields that a source gives, beyond N and K.


@dataclass(frozen=True)
class CountedShape:
    key: Key
    m: int | None = None  # None is every M.
    count: int | float = 1  # Calls; for a model, the layers of this shape, a block's routed experts counting once.
    captured: bool = False
    misses: int = 0
    layers: tuple[str, ...] = ()
    tp: tuple[int, ...] = ()  # The tensor-parallel sizes at which a model has this shape.
    top_k: int = 0  # The rows that one token gives routed experts of this shape.

    @property
    def buckets(self) -> tuple[int, ...]:
        """The M that are tuned by default."""
        return buckets_to(MAX_TOKENS * self.top_k) if self.top_k else self.key.buckets


class KeyMaker:
    """Makes keys from what a source states, and from the caller's fields, which win.

    A source may mix operations, so each key takes only the fields that it has.
    """

    def __init__(self, op: str, fields: Mapping[str, FieldValue | None]) -> None:
        self.op = op
        self.given = with_profile(op, fields)
        self.unused = set(self.given)
        self.make = functools.cache(self._make)
        self.make(1024, 1024, ())  # A bad option must not be blamed on a line of the file.

    def op_for(self, batch: int, stated_op: str | None) -> str:
        return stated_op or (BatchedKey.op if batch > 1 else self.op)

    def batched(self, n: int, k: int, stated: Stated, batch: int, op: str | None = None) -> tuple[Key, int]:
        """The key of a batch of GEMMs, and the calls that it takes. Only `op` makes it so many single calls."""
        key = self.make(n, k, (*stated, ("batch", batch)), self.op_for(batch, op))
        return key, 1 if "batch" in field_types(key.op) else batch

    def _make(self, n: int, k: int, stated: Stated, op: str | None = None, settled: Stated = ()) -> Key:
        """`settled` outranks even the caller's fields."""
        names = field_types(op or self.op)
        self.unused -= names.keys()
        known = {name: value for name, value in (*stated, *self.given.items(), *settled) if name in names}
        return make_key(op or self.op, {"n": n, "k": k, **known})


def merged(shapes: Iterable[CountedShape]) -> list[CountedShape]:
    """One shape for each key and M, in the order of first appearance."""
    groups: dict[tuple[Key, int | None], list[CountedShape]] = {}
    for each in shapes:
        groups.setdefault((each.key, each.m), []).append(each)
    return [group[0] if len(group) == 1 else _total(group) for group in groups.values()]


def _total(group: list[CountedShape]) -> CountedShape:
    return dataclasses.replace(
        max(group, key=lambda each: each.top_k),
        count=sum(each.count for each in group),
        captured=any(each.captured for each in group),
        misses=sum(each.misses for each in group),
        layers=tuple(dict.fromkeys(name for each in group for name in each.layers)),
        tp=tuple(sorted({size for each in group for size in each.tp})),
    )
