"""The problems that a user asks to have profiled."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.ck import GROUP_SIZE, CkKey
from gemmtune.kernels.core.problem import Key, Problem
from gemmtune.kernels.families.ck import instances
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.tuner.shapes import plan, sources
from gemmtune.tuner.shapes.presets import DECODE_GRID, keys_for, parse_ms

# Fewer than there are M buckets, since each M costs a process for every KBatch.
DEFAULT_MS = (*DECODE_GRID, 256, 512, 1024, 2048, 4096, 8192)
_RULE = f"K must be a multiple of {GROUP_SIZE} from {2 * GROUP_SIZE}, and N even (below K=384, a multiple of 8)"


def wanted(
    preset: str | None, shapes: Sequence[str], files: Sequence[str], tp: str | None, fused: bool, m: str | None
) -> list[Problem[CkKey]]:
    """In order of N, K and M."""
    if not files and (tp is not None or not fused):
        raise InputError("tensor parallelism and unfused layers apply only to a model's config")
    named = keys_for(shapes, preset, CkKey.op, {}) if preset is not None or shapes or not files else []
    if unfit := [key for key in named if not _fits(key)]:
        raise InputError(_no_instance(unfit))
    counted_shapes = [*map(sources.CountedShape, named), *(each for file in files for each in _read(file, tp, fused))]
    if m is not None:
        cells = plan.cells(counted_shapes, parse_ms(m))
    else:
        cells = plan.cells(each for each in counted_shapes if each.m)
        cells += plan.cells((each for each in counted_shapes if not each.m), DEFAULT_MS)
    sizes = sorted({(cell.problem.key.n, cell.problem.key.k, cell.problem.m) for cell in cells})
    return [Problem(CkKey(n, k), rows) for n, k, rows in sizes]


def _read(file: str, tp: str | None, fused: bool) -> Iterator[sources.CountedShape]:
    counted_shapes = _stated(file, tp, fused)
    keys = dict.fromkeys(each.key for each in counted_shapes)
    fit = {key: CkKey(key.n, key.k) for key in keys if _fits(key)}
    unfit = [key for key in keys if key not in fit]
    if not fit:
        raise InputError(f"{file}: {_no_instance(unfit)}")
    if unfit:
        warnings.warn(f"{file}: skipped, because {_no_instance(unfit)}", stacklevel=1)
    if other := next((key for key in fit if key not in (fit[key], Int4Key(key.n, key.k))), None):
        warnings.warn(
            f"{file} has {other}, but gemm_b_scale is right only for fp16 and symmetric int4 in groups of "
            f"{GROUP_SIZE}; only the sizes are used",
            stacklevel=1,
        )
    return (replace(each, key=fit[each.key]) for each in counted_shapes if each.key in fit)


def _stated(file: str, tp: str | None, fused: bool) -> list[sources.CountedShape]:
    """As int4 if possible, since that key has room for the types that a file states."""
    try:
        return sources.read(file, tp=tp, fused=fused)
    except InputError:
        if Path(file).is_fifo():  # It cannot be read again.
            raise
    # int4 refuses a whole file for one K, and advises another group size, which gemm_b_scale lacks.
    return sources.read(file, tp=tp, fused=fused, op=CkKey.op)


def _fits(key: Key) -> bool:
    return any(not each.why_not(CkKey(key.n, key.k), 1) for each in instances.BY_ID.values())


def _no_instance(keys: Sequence[Key]) -> str:
    more = f" or {len(keys) - 1} more" if keys[1:] else ""
    return f"no instance can run {keys[0].n}x{keys[0].k}{more}: {_RULE}"
