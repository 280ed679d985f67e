"""Measures all shipped data again: python -m gemmtune.tuner.dev.regenerate

The history comes first, the cost model is fitted to it, and the tables are tuned with both.
"""

import dataclasses
import json
import math
import random
import time
from collections.abc import Iterator, Sequence

import numpy as np
from rich.progress import track
from scipy.optimize import least_squares

from gemmtune.db.store import Observation
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.buckets import M_BUCKETS
from gemmtune.kernels.core.files import write_atomically
from gemmtune.kernels.core.problem import Key, Problem
from gemmtune.kernels.core.table import Table
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import catalog, dispatcher, fallback
from gemmtune.kernels.dispatch.cost import COEFFICIENTS, Array, CostModel
from gemmtune.tuner.measure.local import LocalWorker
from gemmtune.tuner.measure.worker import Worker
from gemmtune.tuner.search import history, ranker
from gemmtune.tuner.search.features import Candidates
from gemmtune.tuner.search.screening import observation
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.search.training import trained_ranker
from gemmtune.tuner.shapes.presets import PRESETS, keys_for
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
TRIALS = 8  # Half the default keeps the whole command under ten minutes.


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


def fit_cost_model(observations: Sequence[Observation]) -> CostModel:
    launches = ranker.launches_of(observations)
    log_times, cells = ranker.log_times_and_cells(observations)
    weights = ranker.closeness(log_times, cells)

    def errors(logs: Array) -> Array:
        error = np.log(CostModel(*np.exp(logs)).time_us(launches)) - log_times
        # The order within a cell matters most, but the model should also stay true in microseconds.
        return np.asarray((ranker.centred(error, cells, weights) + error / 4) * np.sqrt(weights))

    start = np.log(dataclasses.astuple(CostModel()))
    fit = least_squares(errors, start, bounds=(start - 4, start + 2), loss="soft_l1", f_scale=0.05)
    return CostModel(*(float(f"{value:.3g}") for value in np.exp(fit.x)))


def shipped_keys() -> list[Key]:
    shapes = [shape for name, preset in PRESETS.items() if name != "demo" for shape in preset]
    return [key for dtype in ("fp16", "bf16") for key in keys_for(shapes, None, "int4", {"dtype": dtype})]


def tune_tables(worker: Worker) -> Table:
    """Without regard to the last shipped tables, whose instances may be gone."""
    keys, strategy = shipped_keys(), Strategy(trials=TRIALS)
    guide = trained_ranker(keys[0], worker.environment.device, strategy)
    tuner = KeyTuner(worker, strategy, guide, dispatcher.Dispatcher(Table(), Table()))
    return Table(tuner.tune(key, M_BUCKETS) for key in track(keys, "tables"))


def write_cost_model(model: CostModel) -> None:
    write_atomically(COEFFICIENTS, json.dumps(dataclasses.asdict(model), indent=1).encode() + b"\n")
    fallback.forget()


def main() -> None:
    start = time.monotonic()
    with LocalWorker(devices.find_device("cuda")) as worker:
        history.write(history.SHIPPED_HISTORY, measure_history(worker))
        write_cost_model(fit_cost_model(history.read()))
        print(f"{time.monotonic() - start:.0f} s: wrote {history.SHIPPED_HISTORY} and {COEFFICIENTS}")
        write_atomically(dispatcher.SHIPPED_TABLE, table_file.dumps(tune_tables(worker)).encode())
        print(f"{time.monotonic() - start:.0f} s: wrote {dispatcher.SHIPPED_TABLE}")


if __name__ == "__main__":
    main()
