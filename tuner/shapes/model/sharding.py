"""A layer's share on one tensor-parallel rank."""

import re
from collections.abc import Iterable

from gemmtune.kernels.core.errors import InputError
from gemmtune.tuner.shapes.model.linear import Linear

MAX_TP = 1024


def parse_tp(tp: str | int | Iterable[int] | None) -> list[int]:
    """Ascending."""
    if tp is None:
        return [1]
    items = re.findall(r"[^,\s]+", tp) if isinstance(tp, str) else map(str, tp if isinstance(tp, Iterable) else [tp])
    sizes = {int(item) if item.isdecimal() and len(item) < 9 else 0 for item in items}
    if not sizes or not all(1 <= size <= MAX_TP for size in sizes):
        raise InputError(f"tp must be one or more whole numbers from 1 to {MAX_TP}, such as 1,2,4, not {tp!r}")
    return sorted(sizes)


def shard(linear: Linear, tp: int) -> tuple[int, int]:
    """N and K."""
    if linear.split not in ("n", "k"):
        return linear.n, linear.k
    units = linear.heads or (linear.n if linear.split == "n" else linear.k)
    parts = units if linear.shared_heads and tp % units == 0 else tp
    if units % parts or (linear.n if linear.split == "n" else linear.k) % parts:
        what = f"{units} heads" if linear.heads else f"{linear.split.upper()}={units}"
        raise InputError(f"{what} cannot be split among {tp} ranks; use a tp that divides that")
    return (linear.n // parts, linear.k) if linear.split == "n" else (linear.n, linear.k // parts)
