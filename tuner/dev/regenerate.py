"""Makes the shipped data: python -m gemmtune.tuner.dev.regenerate [parts|measure|gather]

Each part is measured on a GPU by itself, into a file of its own. Gathering them needs no GPU.
"""

import dataclasses
import json
import math
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import typer

from gemmtune.db.store import Observation
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.buckets import M_BUCKETS
from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.files import write_atomically
from gemmtune.kernels.core.problem import Key, Problem
from gemmtune.kernels.core.table import Entry, Table
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import catalog, correction, cost, dispatcher, fallback
from gemmtune.tuner.dev import fitting, shipped_keys
from gemmtune.tuner.measure.local import LocalWorker
from gemmtune.tuner.measure.worker import Worker
from gemmtune.tuner.search import history, ranker
from gemmtune.tuner.search.features import Candidates
from gemmtune.tuner.search.screening import observation
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.search.training import trained_ranker
from gemmtune.tuner.shapes.presets import keys_for
from gemmtune.tuner.tuning.key_tuner import KeyTuner

# From tiny to large in both sizes, and with every kind of fit between N and the SM count.
HISTORY_SHAPES = (
    *((512, 4096), (768, 2048), (1024, 8192), (1792, 7168), (2048, 1024), (2560, 5120), (3072, 12288)),
    *((3584, 3584), (4096, 1536), (4096, 11008), (4608, 2048), (5120, 6144), (6656, 4096), (7168, 16384)),
    *((8192, 768), (8192, 6144), (9216, 3072), (11008, 8192), (12288, 2048), (15360, 5120), (18944, 3584)),
    *((24576, 1536), (28672, 6144), (37888, 3584)),
)
SMALL_MS, LARGE_MS = 7, 3  # buckets for each shape, up to 256 and above
PROMISING, RANDOM = 48, 16  # configs for each M
TRIALS = 8
HISTORY, HISTORY_SECONDS = "history", 90

app = typer.Typer(add_completion=False)


def measure_history(worker: Worker) -> Iterator[Observation]:
    """The configs that the last history favours, and a random few so that its blind spots do not last."""
    chance, device = random.Random(0), worker.environment.device
    keys = keys_for(HISTORY_SHAPES, None, "int4", {})
    guide = trained_ranker(keys[0], device, Strategy()) or ranker.Ranker([])
    small, large = [m for m in M_BUCKETS if m <= 256], [m for m in M_BUCKETS if m > 256]
    for key in keys:
        for m in (
            *chance.sample(small, SMALL_MS),
            *chance.choices(large, [1 / math.sqrt(m) for m in large], k=LARGE_MS),
        ):
            problem = Problem(key, m)
            ranked = guide.rank(Candidates(device, problem, catalog.candidates(problem, device)))
            configs = ranked[:PROMISING] + chance.sample(ranked[PROMISING:], min(RANDOM, len(ranked[PROMISING:])))
            results = worker.screen(problem, configs)
            yield from (observation(device, result) for result in results if not result.failure)


def tune_part(part: shipped_keys.Part, worker: Worker, path: Path) -> list[Key]:
    """Writes the file after each key, and goes on from what it holds. Returns the keys that could not be tuned.

    The last shipped tables play no part.
    """
    entries, strategy = list(table_file.read(path)) if path.exists() else list[Entry](), Strategy(trials=TRIALS)
    guide = trained_ranker(part.keys[0], worker.environment.device, strategy)
    tuner = KeyTuner(worker, strategy, guide, dispatcher.Dispatcher(Table(), Table()))
    done, failed = {entry.key for entry in entries}, []
    for key in (key for key in part.keys if key not in done):
        start = time.monotonic()
        try:
            entries.append(tuner.tune(key, part.ms))
        except TuningError as error:
            print(f"Not tuned: {error}", flush=True)
            failed.append(key)
        else:
            write_atomically(path, table_file.dumps(Table(entries)).encode())
            print(f"{len(entries)} of {len(part.keys)}, in {time.monotonic() - start:.1f} s: {key}", flush=True)
    return failed


@app.command()
def parts() -> None:
    """Lists the parts, with an estimate of each one's time on an H100."""
    print(f"{HISTORY:14} {len(HISTORY_SHAPES):3} keys  {HISTORY_SECONDS:3} s")
    for name, part in shipped_keys.parts().items():
        print(f"{name:14} {len(part.keys):3} keys  {round(part.seconds, -1):3.0f} s")


@app.command()
def measure(folder: Path, names: list[str], device: str = "cuda") -> None:
    """Measures the named parts into FOLDER. A table that is there already is continued."""
    tables = shipped_keys.parts()
    if unknown := [name for name in names if name not in (HISTORY, *tables)]:
        raise typer.BadParameter(f"there is no part {unknown[0]!r}; choose from {', '.join((HISTORY, *tables))}")
    folder.mkdir(parents=True, exist_ok=True)
    failed: list[Key] = []
    with LocalWorker(devices.find_device(device)) as worker:
        for name in names:
            if name == HISTORY:
                history.write(folder / history.SHIPPED_HISTORY.name, measure_history(worker))
            else:
                failed += tune_part(tables[name], worker, folder / f"{name}.json")
    if failed:
        raise SystemExit(f"{len(failed)} keys were not tuned, first {failed[0]}")


@app.command()
def gather(folder: Path) -> None:
    """Puts FOLDER's parts into the shipped data, keeps what they do not replace, and fits the fallback to it all."""
    entries = {entry.key: entry for entry in dispatcher.shipped_table()}
    for name, part in shipped_keys.parts().items():
        if (path := folder / f"{name}.json").exists():
            entries |= (own := {entry.key: entry for entry in table_file.read(path)})
            print(f"{name}: {len(own)} of {len(part.keys)} keys")
    measured = folder / history.SHIPPED_HISTORY.name
    observations = history.read(measured if measured.exists() else history.SHIPPED_HISTORY)
    model = fitting.fit_cost_model(observations)
    fitted = fitting.fit_correction(model, observations, entries.values())

    if measured.exists():
        write_atomically(history.SHIPPED_HISTORY, measured.read_bytes())
    write_atomically(dispatcher.SHIPPED_TABLE, table_file.dumps(Table(entries.values())).encode())
    write_atomically(cost.COEFFICIENTS, json.dumps(dataclasses.asdict(model), indent=1).encode() + b"\n")
    write_atomically(correction.WEIGHTS, fitted.dumps().encode())
    dispatcher.shipped_table.cache_clear()
    fallback.forget()


@app.callback(invoke_without_command=True)
def everything(context: typer.Context) -> None:
    """Without a command, it measures and gathers the history, and then the tables, which are tuned with it."""
    if context.invoked_subcommand is None:
        for names in ([HISTORY], list(shipped_keys.parts())):
            with tempfile.TemporaryDirectory() as folder:
                measure(Path(folder), names)
                gather(Path(folder))


if __name__ == "__main__":
    app()
