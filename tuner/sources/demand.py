"""What a source asks to have tuned."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gemmtune.kernels.problem import FieldValue, Key
from gemmtune.kernels.registry import KEY_TYPES, make_key

Stated = tuple[tuple[str, FieldValue], ...]  # The key fields that a source gives, beyond N and K.


@dataclass(frozen=True)
class Demand:
    key: Key
    m: int | None = None  # None is every M.
    count: int | float = 1  # Calls; for a model, the layers of this shape, a block's routed experts counting once.
    captured: bool = False
    misses: int = 0
    layers: tuple[str, ...] = ()
    tp: tuple[int, ...] = ()  # The tensor-parallel sizes at which a model has this shape.
    experts: int = 0  # Both are 0 unless routed experts have this shape.
    top_k: int = 0


class KeyMaker:
    """Makes keys from what a source states, and from the caller's fields, which win."""

    def __init__(self, op: str, fields: Mapping[str, FieldValue | None]) -> None:
        self._op = op
        self._given = {name: value for name, value in fields.items() if value is not None}
        self.make = functools.cache(self._make)
        self.make(1024, 1024, ())  # A bad option must not be blamed on a line of the file.

    def _make(self, n: int, k: int, stated: Stated, op: str | None = None) -> Key:
        op = op or self._op
        # A source states what it knows, whatever the operation; only the caller can name a field by mistake.
        names = {field.name for field in dataclasses.fields(KEY_TYPES[op])} if op in KEY_TYPES else set()
        known = {name: value for name, value in stated if name in names}
        return make_key(op, {"n": n, "k": k, **known, **self._given})


def merged(demands: Iterable[Demand]) -> list[Demand]:
    """One demand for each key and M, in the order of first appearance."""
    groups: dict[tuple[Key, int | None], list[Demand]] = {}
    for each in demands:
        groups.setdefault((each.key, each.m), []).append(each)
    return [group[0] if len(group) == 1 else _total(group) for group in groups.values()]


def _total(group: list[Demand]) -> Demand:
    return dataclasses.replace(
        max(group, key=lambda each: each.experts),
        count=sum(each.count for each in group),
        captured=any(each.captured for each in group),
        misses=sum(each.misses for each in group),
        layers=tuple(dict.fromkeys(name for each in group for name in each.layers)),
        tp=tuple(sorted({size for each in group for size in each.tp})),
    )
