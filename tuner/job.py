"""`tune`: everything that `gemmtune tune` does."""

import math
import os
import sys
import time
from collections.abc import Iterable, Sequence

import torch
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from gemmtune.db import store
from gemmtune.db.connection import DEFAULT_LOCATION, Database, Location
from gemmtune.db.run import Run
from gemmtune.kernels import catalog, devices
from gemmtune.kernels.dispatch import Dispatcher
from gemmtune.kernels.errors import InputError
from gemmtune.kernels.ladder import LADDER
from gemmtune.kernels.problem import Device, FieldValue, Key
from gemmtune.kernels.table import Entry, Table
from gemmtune.reports.exporters import checked_output, export
from gemmtune.tuner.measure.local import LocalWorker
from gemmtune.tuner.measure.worker import RecordingWorker, Worker
from gemmtune.tuner.search import history
from gemmtune.tuner.search.ranker import Ranker
from gemmtune.tuner.search.screening import Strategy
from gemmtune.tuner.shapes import DEMO_MS, Shape, keys_for, parse_ms
from gemmtune.tuner.tuning import Tuner

RECENT_MEASUREMENTS = 20_000
SAVE_INTERVAL_S = 2


def tune(
    shapes: Iterable[Shape | str] = (),
    *,
    preset: str | None = None,
    m: str | Iterable[int] | None = None,
    op: str = "int4",
    sampler: str = "ranker",
    trials: int = 16,
    exhaustive: bool = False,
    time_budget: float | None = None,
    family: str | None = None,
    device: str | torch.device | None = None,
    db: Location = DEFAULT_LOCATION,
    output: str | os.PathLike[str] | None = None,
    progress: bool = False,
    **fields: FieldValue | None,
) -> list[Entry]:
    """Tunes (N, K) shapes, stores the results in `db`, and exports all that it then holds to `output`.

    The arguments are the options of `gemmtune tune`. `fields` are the key's: for int4, `dtype`, `group_size` and
    `zero_points`. Returns an entry for each shape.
    """
    start = time.monotonic()
    keys = keys_for([shapes] if isinstance(shapes, str) else shapes, preset, op, fields)
    ms = parse_ms(m if m is not None else DEMO_MS if preset == "demo" else LADDER)
    strategy = Strategy(sampler, None if exhaustive else trials, family)
    if time_budget is not None and not time_budget > 0:
        raise InputError(f"the time budget must be more than 0 seconds, not {time_budget}")
    where = devices.find_device(device)
    catalog.competitors(keys[0], devices.describe(where), family)  # Refuses an unknown family.
    if output is not None:
        checked_output(output, db)

    database = Database(db, create=True)
    with LocalWorker(where) as worker:
        entries = tune_keys(keys, ms, worker, database, strategy, start + (time_budget or math.inf), progress)
    if output is not None:
        export(output, db)
    return entries


def tune_keys(
    keys: Sequence[Key],
    ms: Sequence[int],
    worker: Worker,
    database: Database,
    strategy: Strategy,
    deadline: float = math.inf,
    progress: bool = False,
    defaults: Table | None = None,
) -> list[Entry]:
    """Each key gets an equal share of the time that is left, and is accepted as soon as it is done."""
    device, run = worker.environment.device, Run(database)
    recorder = RecordingWorker(worker)
    start = last_save = time.monotonic()
    ranker = trained_ranker(keys[0], device, strategy, database)
    tuner = Tuner(recorder, strategy, ranker, Dispatcher(Table(), defaults))
    entries: list[Entry] = []

    def report(share_done: float) -> None:
        nonlocal last_save
        bar.update(task, completed=len(entries) + share_done)
        if time.monotonic() - last_save > SAVE_INTERVAL_S:
            run.record(worker.environment, recorder.take())
            last_save = time.monotonic()

    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), disable=not progress, refresh_per_second=2) as bar:
        task = bar.add_task("", total=len(keys))
        for key in keys:
            bar.update(task, description=f"{key.n}x{key.k}")
            known = store.accepted_table(database, (key.n, key.k)).entries_for(key, device)
            seconds = (deadline - time.monotonic()) / (len(keys) - len(entries))
            try:
                entry = tuner.tune(key, ms, known[0] if known else None, seconds, report)
            finally:
                run.record(worker.environment, recorder.take())
            run.accept(run.propose(entry))
            entries.append(entry)
        bar.update(task, completed=len(keys))
    if progress:
        planning = time.monotonic() - start - sum(recorder.seconds.values())
        stages = ", ".join(f"{stage} {seconds:.0f} s" for stage, seconds in recorder.seconds.items())
        print(f"Time spent: {stages}, planning and storing {planning:.0f} s", file=sys.stderr)
    return entries


def trained_ranker(key: Key, device: Device, strategy: Strategy, database: Database | None = None) -> Ranker | None:
    """A ranker trained on all history of the competing families; None if there is none, or it is not wanted."""
    if strategy.sampler != "ranker" or strategy.trials is None:
        return None
    instances = catalog.instances(key.op)
    families = {instance.family for instance in catalog.competitors(key, device, strategy.family)}
    recent = store.recent_observations(database, key.op, RECENT_MEASUREMENTS) if database else []
    useful = [
        each
        for each in (*history.read(), *recent)
        if each.problem.key.op == key.op
        and each.config.instance in instances
        and instances[each.config.instance].family in families
    ]
    return Ranker(useful) if useful else None
