"""`tune`: `gemmtune tune` for Python."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsIndex

import torch

from gemmtune.db.connection import DEFAULT_LOCATION, Location
from gemmtune.db.query import whole
from gemmtune.kernels.core.errors import InputError, TuningError
from gemmtune.kernels.core.table import Entry
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.shapes.operation import Kernel, operation
from gemmtune.tuner.shapes.presets import Shape
from gemmtune.tuner.shapes.request import Request
from gemmtune.tuner.tuning.tune_command import TuneCommand

if TYPE_CHECKING:
    from optuna.samplers import BaseSampler
    from optuna.storages import BaseStorage

Numbers = str | SupportsIndex | Iterable[SupportsIndex]
Source = str | os.PathLike[str]


def tune(
    shapes: str | Shape | Iterable[Shape | str] | torch.nn.Module = (),
    *,
    preset: str | None = None,
    sources: Source | Iterable[Source] = (),
    tp: Numbers | None = None,
    fused: bool = True,
    m: Numbers | None = None,
    op: str = "int4",
    kernel: Kernel | None = None,
    sampler: "str | BaseSampler" = "ranker",
    trials: int | None = None,
    exhaustive: bool = False,
    time_budget: float | None = None,
    family: str | None = None,
    retry_failed: bool = False,
    device: str | int | torch.device | Iterable[str | int | torch.device] | None = (),
    db: Location = DEFAULT_LOCATION,
    output: str | os.PathLike[str] | None = None,
    progress: bool = False,
    force: bool = False,
    storage: "str | BaseStorage | None" = None,
    batch_invariant: bool | None = None,
    new_order: bool = False,
    **fields: Any,
) -> list[Entry]:
    """Tunes (N, K) shapes or a model's packed layers into `db`, and exports all that it then holds to `output`.

    The arguments are the options of `gemmtune tune`, with `sources` for `--shapes`. `fields` are the key's: for int4,
    `dtype`, `group_size` and `zero_points`. `kernel` may also be the @tunable function itself. Returns the entry
    in force for each key and kind of device.
    """
    op = operation(op, kernel)
    fields |= {} if batch_invariant is None else {"batch_invariant": batch_invariant}
    named = shapes if isinstance(shapes, torch.nn.Module) else _shapes(shapes)
    request = Request(preset, named, _listed(sources), _numbers("tp", tp), fused, _numbers("M", m), op, fields)
    budget = Strategy.budget(None if trials is None else whole("trials", trials), exhaustive)
    strategy = Strategy(sampler, budget, family, storage=storage)
    places = _listed(device) or request.devices()
    devices = [each if isinstance(each, str | torch.device) else f"cuda:{each}" for each in places]
    path = None if output is None else Path(output)
    cells, inputs = request.cells(), request.files()
    command = TuneCommand(cells, strategy, time_budget, retry_failed, devices, db, path, force, new_order, inputs)
    outcome = command.execute(progress)
    if outcome.errors:
        raise TuningError("; ".join(outcome.errors))
    return outcome.entries


def _listed(value: Any) -> list[Any]:
    """One value, or any collection of them: a range, a generator, an array, a tensor."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return (
        [] if value is None else list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    )


def _numbers(name: str, value: Numbers | None) -> str | list[int] | None:
    if value is None or isinstance(value, str):
        return value
    listed = _listed(value)
    return (
        ",".join(map(str, listed))
        if any(isinstance(each, str) for each in listed)
        else [whole(name, each) for each in listed]
    )


def _shapes(given: Any) -> list[Shape | str]:
    """Also one shape alone, such as a weight's."""
    listed = _listed(given)
    if listed and not any(isinstance(each, Iterable) for each in listed):
        listed = [listed]
    return [each if isinstance(each, str) else _shape(_listed(each)) for each in listed]


def _shape(sizes: list[Any]) -> Shape:
    if len(sizes) != 2:
        raise InputError(f"a shape is (N, K), not {tuple(sizes)}")
    return whole("N", sizes[0]), whole("K", sizes[1])
