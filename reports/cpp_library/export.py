"""A table as a C++ library that launches its kernels."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import PER_CHANNEL, TILE_K, TILE_N, DenseKey
from gemmtune.kernels.core.problem import MAX_SIDE, Device
from gemmtune.kernels.core.table import Row, Table, rejoined
from gemmtune.kernels.cuda import compiler, scheduler
from gemmtune.kernels.dispatch import catalog
from gemmtune.reports import cpp_text
from gemmtune.reports.cpp_library import fallback
from gemmtune.reports.cpp_library.kernel import Kernel
from gemmtune.reports.cpp_library.layout import Layout
from gemmtune.reports.cpp_library.translation import to_struct

SOURCES = Path(__file__).with_name("sources")
MAX_OUTPUTS = 1 << 39  # Kernels number their tiles in 32 bits.
_LINE_BYTES = 64  # of a cubin, in each line of its literal
_RULES = (
    *(scheduler.Tiles, scheduler.Grid),
    *(scheduler.ClusterSplit, scheduler.ClusterScheduler, scheduler.StreamKSplit, scheduler.StreamKScheduler),
    *(scheduler.SerialSplit, scheduler.SerialScheduler),
)


class Shape(NamedTuple):
    n: int
    k: int
    key: DenseKey  # that its kernels are compiled for
    rows: Sequence[Row]


class Variant(NamedTuple):
    key: DenseKey
    layout: Layout
    shapes: Sequence[Sequence[Shape]]  # those that are tuned, and the fallback's for even N and for odd N


def to_cpp_library(table: Table) -> Mapping[str, bytes]:
    """Of the table's dense entries."""
    dense = [(entry.key, entry) for entry in table if isinstance(entry.key, DenseKey) and _is_plain(entry.key)]
    device = _only_device({entry.device for _, entry in dense})
    tuned = [Shape(key.n, key.k, _sizeless(key, key.n), _without_timings(entry.rows)) for key, entry in dense]
    _kernels(tuned, device)  # A row that cannot be embedded is refused before the fallback is worked out.
    keys = dict.fromkeys(_sizeless(shape.key) for shape in tuned)
    variants = [_variant(key, [shape for shape in tuned if _sizeless(shape.key) == key], device) for key in keys]
    kernels = _kernels((shape for variant in variants for shapes in variant.shapes for shape in shapes), device)

    limits = {"MAX_M": MAX_M, "MAX_SIDE": MAX_SIDE, "MAX_OUTPUTS": MAX_OUTPUTS, "PER_CHANNEL": PER_CHANNEL}
    constants = {"TILE_N": TILE_N, "TILE_K": TILE_K, **limits} | {
        "MAX_ARGUMENT_BYTES": max(each.spec.argument.size for each in kernels.values()),
        "MAX_SLOTS": max(each.instance.occupancy(key, device) for (key, _), each in kernels.items()) * device.sm_count,
    }
    values = {
        "device": device,
        "variants": variants,
        "constants": constants,
        "kernels": kernels.values(),
        "numbers": dict(zip(kernels, itertools.count())),
        "rules": [cpp_text.Code(to_struct(each)) for each in _RULES],
        "literals": [_literal(each.spec.cubin) for each in kernels.values()],
    }
    generated = ("scheduler.h", "tables.cpp", "cubins.cpp")
    files = {f"src/{name}": cpp_text.render(f"library/{name}.jinja", values).encode() for name in generated}
    return files | {str(path.relative_to(SOURCES)): path.read_bytes() for path in sorted(SOURCES.rglob("*.*"))}


def _is_plain(key: DenseKey) -> bool:
    """Whether a call's format and sizes say all that there is to say of it."""
    return len(key.fields) == len(DenseKey.__match_args__)


def _only_device(devices: set[Device]) -> Device:
    if not devices:
        limit = "a C++ library serves the dense operation, such as --op int4, with no fp8 and no batch-invariant mode"
        raise InputError(f"{limit}, and none of these rows is for that")
    if len(devices) > 1:
        names = "; ".join(sorted(each.name for each in devices))
        raise InputError(f"a C++ library serves one device; select with --device one of: {names}")
    (device,) = devices
    if device.capability < 80:
        cause = f"a C++ library needs rows for an NVIDIA GPU of sm_80 or later, and these are for {device.name}"
        raise InputError(f"{cause}; tune on one, or use --table shipped")
    if compiler.target(device) is None:
        raise InputError(f"no installed NVRTC compiles for {device.arch}; pip install -U nvidia-cuda-nvrtc")
    return device


def _sizeless(key: DenseKey, n: int = 0) -> DenseKey:
    """Of a key's sizes, a cubin depends only on whether N is odd."""
    return replace(key, n=2 + n % 2, k=2 * TILE_K)


def _without_timings(rows: Iterable[Row]) -> Sequence[Row]:
    return rejoined(Row(row.m_min, row.m_max, row.config, source="") for row in rows)


def _variant(key: DenseKey, tuned: Iterable[Shape], device: Device) -> Variant:
    fallbacks = [
        [Shape(max_n, max_k, _sizeless(key, parity), rows) for max_n, max_k, rows in regions]
        for parity, regions in enumerate(fallback.regions(key, device))
    ]
    return Variant(key, Layout.of(key), [sorted(tuned, key=lambda shape: (shape.n, shape.k)), *fallbacks])


def _kernels(shapes: Iterable[Shape], device: Device) -> dict[tuple[DenseKey, str], Kernel]:
    """By their key and instance."""
    configs = dict.fromkeys((shape.key, row.config) for shape in shapes for row in shape.rows)
    with catalog.compile_pool() as pool:
        kernels = pool.map(lambda pair: Kernel.of(pair[0], pair[1], device), configs)
        return {(key, config.instance): kernel for (key, config), kernel in zip(configs, kernels, strict=True)}


def _literal(cubin: bytes) -> cpp_text.Code:
    """Compilers read a string many times faster than a list of numbers."""
    lines = (cubin[start : start + _LINE_BYTES] for start in range(0, len(cubin), _LINE_BYTES))
    return cpp_text.Code("\n".join(f'"{cpp_text.escaped(line)}"' for line in lines))
