"""What to tune, from presets and from what users type."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from gemmtune.kernels.core.buckets import ALL_BUCKETS, MAX_M
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.grouped import largest_sizes, parse_groups
from gemmtune.kernels.core.keys.registry import make_key, plain_value
from gemmtune.kernels.core.problem import FieldValue, Key
from gemmtune.tuner.shapes.histogram import with_profile

Shape = tuple[int, int]  # N, K
DECODE_GRID = (1, 16, 32, 48, 64, 80, 96, 112, 128)
REFERENCE_GRID = (*DECODE_GRID, 256, 1024, 4096)


def _llama(hidden: int, intermediate: int, kv_width: int, tp: int = 1) -> tuple[Shape, ...]:
    """Fused qkv, o, fused gate and up, and down, on one of `tp` ranks."""
    attention = ((hidden + 2 * kv_width) // tp, hidden), (hidden, hidden // tp)
    return *attention, (2 * intermediate // tp, hidden), (hidden, intermediate // tp)


PRESETS: Mapping[str, tuple[Shape, ...]] = {
    "qwen2-72b": ((29696, 8192), (8192, 29696), (10240, 8192), (8192, 8192)),
    "llama-3.1-8b": _llama(4096, 14336, 1024),
    "llama-3.1-70b": _llama(8192, 28672, 1024),
    **{f"llama-3.1-70b-tp{tp}": _llama(8192, 28672, 1024, tp) for tp in (2, 4, 8)},
    "demo": ((1024, 1024), (512, 2048)),
}
DEMO_MS = "1-64"


def keys_for(
    shapes: Iterable[Shape | str], preset: str | None, op: str, fields: Mapping[str, FieldValue | None]
) -> list[Key]:
    """Fields that are None take the operation's defaults."""
    if preset is not None and preset not in PRESETS:
        raise InputError(f"there is no preset {preset!r}; choose from {', '.join(PRESETS)}")
    named = [_sizes(each) for each in (*PRESETS.get(preset or "", ()), *shapes)]
    if not named:
        raise InputError("name a preset or a shape, such as --preset qwen2-72b or --shape 8192x8192")
    given = with_profile(op, fields)
    return list(dict.fromkeys(make_key(op, sizes | given) for sizes in named))


def _sizes(shape: Shape | str) -> dict[str, FieldValue]:
    if isinstance(shape, str) and "+" in shape:
        n, k = largest_sizes(parse_groups(shape))
        return {"n": n, "k": k, "groups": shape}
    sizes = parse_shape(shape) if isinstance(shape, str) else tuple(shape) if isinstance(shape, Iterable) else ()
    if len(sizes) != 2:
        raise InputError(f"a shape is (N, K) or text such as 8192x29696, not {shape!r}")
    n, k = sizes
    return {"n": n, "k": k}


def as_shapes(shapes: Shape | str | Iterable[Shape | str]) -> list[Shape | str]:
    """A list, also from one shape alone."""
    listed: list[Any] = list(shapes) if isinstance(shapes, Iterable) and not isinstance(shapes, str) else [shapes]
    sizes = tuple(plain_value("n", each) for each in listed)
    return [sizes] if sizes and all(type(each) is int for each in sizes) else listed


def parse_shape(text: str) -> Shape:
    if not (sizes := re.fullmatch(r"\s*(\d{1,12})\s*[xX\u00d7]\s*(\d{1,12})\s*", text)):
        raise InputError(f"a shape is NxK, such as 8192x29696, not {text!r}")
    return int(sizes[1]), int(sizes[2])


def parse_ms(ms: str | int | Iterable[int]) -> list[int]:
    """Ascending. In text, a range such as 32-128 stands for its ends and the buckets between them."""
    if isinstance(ms, str):
        values = [m for item in ms.split(",") for m in _parse_range(item)]
    else:
        given = plain_value("m", ms)
        values = [plain_value("m", each) for each in (given if isinstance(given, Iterable) else [given])]
    if not values or not all(type(m) is int and 1 <= m <= MAX_M for m in values):
        raise InputError(f"M must be one or more whole numbers from 1 to {MAX_M}, not {ms!r}")
    return sorted(set(values))


def _parse_range(item: str) -> set[int]:
    if not (ends := re.fullmatch(r"\s*(\d{1,12})\s*(?:-\s*(\d{1,12})\s*)?", item)):
        raise InputError(f"M is a list of numbers and ranges, such as 1,16,32-128; {item!r} is neither")
    low, high = int(ends[1]), int(ends[2] or ends[1])
    if low > high:
        raise InputError(f"the M range {item.strip()} runs backwards")
    return {low, high, *(bucket for bucket in ALL_BUCKETS if low < bucket < high)}
