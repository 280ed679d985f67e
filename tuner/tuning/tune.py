"""`tune`: everything that `gemmtune tune` does."""

import collections
import math
import os
import sys
import time
from collections.abc import Iterable, Sequence

import torch

from gemmtune.db.connection import DEFAULT_LOCATION, Database, Location
from gemmtune.db.run import Run
from gemmtune.kernels.core.errors import InputError, TuningError
from gemmtune.kernels.core.problem import FieldValue
from gemmtune.kernels.core.table import Entry
from gemmtune.kernels.dispatch import catalog
from gemmtune.reports.exporters import checked_output, export
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.shapes import plan
from gemmtune.tuner.shapes.presets import Shape
from gemmtune.tuner.shapes.request import Request
from gemmtune.tuner.tuning.tuning_run import TuningRun
from gemmtune.tuner.workers import pool
from gemmtune.tuner.workers.recording import RecordingWorker

Source = str | os.PathLike[str]


def tune(
    shapes: Iterable[Shape | str] = (),
    *,
    preset: str | None = None,
    sources: Source | Iterable[Source] = (),
    tp: str | Iterable[int] | None = None,
    fused: bool = True,
    m: str | Iterable[int] | None = None,
    op: str = "int4",
    sampler: str = "ranker",
    trials: int = 16,
    exhaustive: bool = False,
    time_budget: float | None = None,
    family: str | None = None,
    retry_failed: bool = False,
    device: str | torch.device | Iterable[str | torch.device] = (),
    db: Location = DEFAULT_LOCATION,
    output: str | os.PathLike[str] | None = None,
    progress: bool = False,
    **fields: FieldValue | None,
) -> list[Entry]:
    """Tunes (N, K) shapes, stores the results in `db`, and exports all that it then holds to `output`.

    The arguments are the options of `gemmtune tune`, with `sources` for `--shapes`. `fields` are the key's: for int4,
    `dtype`, `group_size` and `zero_points`. Returns an entry for each key and kind of device.
    """
    if time_budget is not None and not time_budget > 0:
        raise InputError(f"the time budget must be more than 0 seconds, not {time_budget}")
    deadline = time.monotonic() + (time_budget or math.inf)
    files = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    named = [shapes] if isinstance(shapes, str) else list(shapes)
    cells = Request(preset, named, files, tp, fused, m, op, fields).cells()
    strategy = Strategy(sampler, None if exhaustive else trials, family)
    if output is not None:
        checked_output(output, db)
    links = pool.local_links([device] if isinstance(device, str | torch.device) else list(device))
    for link in links:
        catalog.competitors(cells[0].problem.key, link.environment.device, family)  # Refuses an unknown family.

    tuning = TuningRun(Run(Database(db, create=True)), strategy, accepts=True, deadline=deadline)
    with pool.supervised(links) as worker_pools:
        tiers = plan.tiers(cells, has_budget=time_budget is not None)
        workers = tuning.execute(worker_pools, dict.fromkeys(worker_pools, tiers), retry_failed, progress)
    if progress:
        print(
            _account(workers, len({cell.problem.key for cell in cells}) * len(worker_pools) - len(tuning.entries)),
            file=sys.stderr,
        )
    if output is not None and tuning.entries:
        export(output, db)
    if tuning.errors:
        raise TuningError("; ".join(dict.fromkeys(tuning.errors)))
    return list(tuning.entries.values())


def _account(workers: Sequence[RecordingWorker], left_out: int) -> str:
    seconds: dict[str, float] = collections.defaultdict(float)
    for stage, spent in (item for worker in workers for item in worker.seconds.items()):
        seconds[stage] += spent
    lines = ["Time in the workers: " + ", ".join(f"{stage} {spent:.0f} s" for stage, spent in seconds.items())]
    lines += (f"Failed: {each.config} at {each.problem}: {each.failure}" for w in workers for each in w.failures)
    return "\n".join(lines + [f"{left_out} shapes were not tuned"] * (left_out > 0))
