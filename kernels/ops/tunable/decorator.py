"""`tunable`."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.registry import plain_value
from gemmtune.kernels.core.keys.tunable import check_field
from gemmtune.kernels.core.validation import inside
from gemmtune.kernels.ops.tunable.call import dispatching
from gemmtune.kernels.ops.tunable.declaration import Declaration, Hook, check_takes, register, signature_of
from gemmtune.kernels.ops.tunable.space import Grid, checked_params, space_of

R = TypeVar("R")
File = str | os.PathLike[str]


def tunable(
    *,
    space: Mapping[str, Iterable[Any]] | Iterable[Any],
    inputs: Callable[..., Any],
    reference: Callable[..., Any],
    sizes: Callable[..., Sequence[Any]],
    valid: Callable[..., object] | None = None,
    default: Any = None,
    fields: Mapping[str, Any] | None = None,
    repack: Callable[..., Any] | None = None,
    compile: Callable[..., object] | None = None,
    tolerance: float | Callable[..., float] | None = None,
    deterministic: bool = True,
    sources: File | Iterable[File] = (),
    name: str | None = None,
) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Makes a function an operation, whose keyword parameters `gemmtune tune --kernel` searches and a table supplies.

    space: each parameter's values, or a list of dicts or of triton.Configs. `kbatch` is the table's KBatch.
    inputs: `(m, n, k, device)` makes random arguments.
    reference: gives the right result from those arguments.
    sizes: gives M, N and K from a call's arguments, and then any of `fields`, in their order.
    valid: `(config, n, k)` says whether a config can run a shape.
    default: the config for what no table holds, or a function `(m, n, k)` of it. By default the first valid one.
    fields: further parts of the key, with their defaults, such as `{"dtype": torch.float16}`. `inputs`, `valid`,
        `default`, `compile` and `tolerance` get those that they name.
    repack: turns the arguments from `inputs` into the function's. It is not timed.
    compile: `(config, n, k)` builds ahead, in one of many threads. Triton's kernels need none.
    tolerance: each element's allowed error, as a share of its size plus the result's root mean square; or a function.
    deterministic: whether equal calls must give equal bits.
    sources: further files, relative to the function's, whose changes make its rows stale.
    name: the operation's; by default the function's.
    """

    def declare(function: Callable[..., R]) -> Callable[..., R]:
        op, further = name or getattr(function, "__name__", None), dict(fields or {})
        if op is None or op == "<lambda>":
            raise InputError(f"@tunable: {function!r} has no name; give it one with name=")
        with inside(f"@tunable {op}: "):
            if type(function).__module__.startswith("triton."):
                raise InputError("put it on the Python function that launches the Triton kernel")
            for field, value in further.items():
                check_field(field, plain_value(field, value))
            declared = Declaration(
                name=op,
                function=function,
                space=space_of(space),
                fields=further,
                inputs=Hook("inputs", inputs, ("m", "n", "k", "device"), further),
                reference=reference,
                sizes=sizes,
                valid=None if valid is None else Hook("valid", valid, ("config", "n", "k"), further),
                default=_default(default, further),
                repack=repack,
                compile=None if compile is None else Hook("compile", compile, ("config", "n", "k"), further),
                tolerance=Hook("tolerance", tolerance, (), further) if callable(tolerance) else tolerance,
                deterministic=deterministic,
                sources=_files(sources, function),
            )
            _check(declared)
            register(declared)
        call = functools.wraps(function)(dispatching(declared))
        call.declaration = declared  # type: ignore[attr-defined]
        return call

    return declare


def _default(given: Any, fields: Mapping[str, Any]) -> Any:
    if callable(given):
        return Hook("default", given, ("m", "n", "k"), fields)
    return None if given is None else checked_params(given)


def _files(given: File | Iterable[File], function: object) -> list[Path]:
    folder = Path(getattr(getattr(function, "__code__", None), "co_filename", "")).parent
    paths = [(folder / each).absolute() for each in ([given] if isinstance(given, str | os.PathLike) else given)]
    if missing := [path for path in paths if not path.is_file()]:
        raise InputError(f"sources names {missing[0]}, which is not a file")
    return paths


def _check(declared: Declaration) -> None:
    space, default, tolerance = declared.space, declared.default, declared.tolerance
    for names in [space.choices] if isinstance(space, Grid) else {frozenset(params) for params in space}:
        check_takes(declared.function, names)
    signature_of("reference", declared.reference)
    signature_of("sizes", declared.sizes)
    if declared.repack is not None:
        signature_of("repack", declared.repack)
    if isinstance(default, dict) and space.member(default) is None:
        odd = [
            name for name in {**space.choices, **default} if default.get(name, ...) not in space.choices.get(name, ())
        ]
        raise InputError(f"default is not in space{f'; see {odd[0]}' if odd else ''}: {default}")
    if not (isinstance(tolerance, Hook | None) or (isinstance(tolerance, int | float) and 0 <= tolerance < 1)):
        raise InputError(f"tolerance is a share from 0 to under 1, such as 0.01, not {tolerance!r}")
