"""Figures for docs/performance.md on whether queries slow down with history: python -m gemmtune.tuner.dev.scale"""

import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import sqlalchemy as sa
import typer
from rich.console import Console
from rich.progress import track

from gemmtune.db import best_config, schema
from gemmtune.db.connection import Database
from gemmtune.db.measurement import Measurement
from gemmtune.db.run import Run
from gemmtune.kernels.core.buckets import M_BUCKETS
from gemmtune.kernels.core.problem import Config, Device, Environment, Key, Problem
from gemmtune.kernels.core.table import Entry, Row, Timing
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.reports import export

KEYS = [Int4Key(1024 * count, 8192) for count in range(1, 51)]
DEVICE = Device("generated", "sm_90", 132)
MEASUREMENTS_A_KEY = 200  # each night, which makes 10,000 a night
SOURCE = "0123456789abcdef"


@dataclass(frozen=True)
class Query:
    name: str
    rounds: int
    limit_ms: float
    run: Callable[[Path], object]


def _look_up(db: Path) -> object:
    key = random.choice(KEYS)
    return best_config(random.randint(1, M_BUCKETS[-1]), key.n, key.k, db)


QUERIES = (
    Query("best_config", 1000, 5, _look_up),
    Query("export as JSON", 50, 2000, lambda db: export(db.with_suffix(".json"), db)),
    Query("export as CSV", 50, 2000, lambda db: export(db.with_suffix(".csv"), db)),
)
MAX_GROWTH = 1.25  # Up to this, a ratio of medians is noise.


def main(nights: Annotated[int, typer.Option(min=2, help="In the large database.")] = 100) -> None:
    """Times queries on one night's history and on many. Exits with 1 if one is too slow, or grows."""
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.db"), Path(folder, "large.db")
        for db, count in ((small, 1), (large, nights)):
            print(f"{db.stem}: {_fill(db, count):,} measurements, {db.stat().st_size / 1e6:.0f} MB")
        print(f"In force in both: {len(KEYS)} keys of {len(M_BUCKETS)} rows. Milliseconds, median (95th percentile):")
        if not all([_compare(query, small, large) for query in QUERIES]):  # noqa: C419  # Each prints its line.
            raise typer.Exit(1)


def _compare(query: Query, small: Path, large: Path) -> bool:
    """In turns, so that other load on the machine hits both alike. The first call opens the database."""
    samples: dict[Path, list[float]] = {small: [], large: []}
    for db in samples:
        query.run(db)
    for _, db in itertools.product(range(query.rounds), samples):
        start = time.perf_counter()
        query.run(db)
        samples[db].append(1e3 * (time.perf_counter() - start))
    medians = {db: statistics.median(own) for db, own in samples.items()}
    growth = medians[large] / medians[small]
    passes = medians[large] < query.limit_ms and growth <= MAX_GROWTH
    figures = (
        f"{db.stem} {medians[db]:.2f} ({statistics.quantiles(own, n=20, method='inclusive')[-1]:.2f})"
        for db, own in samples.items()
    )
    print(f"{query.name}: {', '.join(figures)}, ratio {growth:.2f}, {'ok' if passes else 'FAILED'}")
    return passes


def _fill(db: Path, nights: int) -> int:
    """Each night has a new driver, and so measures and replaces every entry. Returns the number of measurements."""
    database = Database(db, create=True)
    for night in track(range(nights), f"Filling {db.name}", console=Console(stderr=True), transient=True):
        run, environment = Run(database), Environment(DEVICE, str(night), "none", "none")
        run.record(environment, (each for key in KEYS for each in _measurements(key)))
        run.accept(*(run.propose(Entry(environment, key, tuple(_rows()))) for key in KEYS))
    with database.reading() as connection:
        return connection.execute(sa.select(sa.func.count()).select_from(schema.measurements)).scalar_one()


def _measurements(key: Key) -> Iterator[Measurement]:
    for m in itertools.islice(itertools.cycle(M_BUCKETS), MEASUREMENTS_A_KEY):
        yield Measurement(Problem(key, m), _config(), SOURCE, "screen", (_time_us(), _time_us()), error=0.1)


def _rows() -> Iterator[Row]:
    """The longest entry that the ladder gives: no two buckets are merged."""
    for below, m in itertools.pairwise((0, *M_BUCKETS)):
        timing = Timing(m, *(_time_us() for _ in range(5)))
        yield Row(below + 1, None if m == M_BUCKETS[-1] else m, _config(), SOURCE, timing)


def _config() -> Config:
    return Config(f"generated-instance-{random.randrange(500)}", random.randint(1, 8))


def _time_us() -> float:
    return round(random.uniform(10, 1000), 2)


if __name__ == "__main__":
    typer.run(main)
