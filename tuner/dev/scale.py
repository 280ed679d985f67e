"""Figures for docs/performance.md on a long history: python -m gemmtune.tuner.dev.scale"""

import itertools
import os
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from gemmtune.db import best_config
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.buckets import M_BUCKETS
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.reports import export
from gemmtune.tuner.dev import generated_history

KEYS = [Int4Key(1024 * count, 8192) for count in range(1, 51)]
CLI = "-m gemmtune.tuner.cli"
COMMANDS = {  # Python's arguments, in the order in which they run
    "first opening": f"{CLI} best 1 1024 8192",
    "nightly, the first with nothing stale": f"{CLI} nightly job.toml",
    "nightly, later ones": f"{CLI} nightly job.toml",
    "runs": f"{CLI} runs",
    "report": f"{CLI} report",
    "merge": f"{CLI} merge gemmtune.db --db merged.db",
    "measurements()": "-c 'from gemmtune.db import measurements; measurements()'",
}
MAX_GROWTH = 1.25  # Up to this, a ratio of medians is noise.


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
    Query("export as JSON", 20, 2000, lambda db: export(db=db)),
    Query("export as CSV", 20, 2000, lambda db: export(db=db, format="csv")),
)


class Cost(NamedTuple):
    cpu_s: float
    peak_mb: float


@dataclass(frozen=True)
class Release:
    folder: Path  # for its files
    path: Path | None = None  # where Python finds it, if it is not this one

    def set_up(self, runs: int) -> None:
        """A history whose last rows are fresh for this release, which a little tuning tells how to write."""
        self.folder.mkdir()
        self.run(f"{CLI} tune --shape 64x256 --m 1 --trials 1 --sampler random --device cpu --db own.db -o own.json")
        (entry,) = table_file.read(self.folder / "own.json")
        for name, count in (("short.db", 1), ("gemmtune.db", runs)):
            generated_history.write(self.folder / name, KEYS, count, entry.environment, entry.row(1).source)
        shapes = [f"{key.n}x{key.k}" for key in KEYS]
        (self.folder / "job.toml").write_text(f'devices = "cpu"\n[[tune]]\nshapes = {shapes}')

    def run(self, arguments: str) -> Cost:
        variables = os.environ | ({"PYTHONPATH": str(self.path.resolve())} if self.path else {})
        command = [sys.executable, *shlex.split(arguments)]
        with subprocess.Popen(command, cwd=self.folder, env=variables, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
        return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def main(
    runs: Annotated[int, typer.Option(min=2, help="The nightly runs in the history.")] = 100,
    against: Annotated[Path | None, typer.Option(exists=True, help="Another release's `pip install --target`.")] = None,
) -> None:
    """Times commands and queries on a long history. Exits with 1 if a query is too slow, or grows with it."""
    with tempfile.TemporaryDirectory() as folder:
        ours = Release(Path(folder, "ours"))
        releases = [ours, Release(Path(folder, "theirs"), against)] if against else [ours]
        for release in releases:
            release.set_up(runs)
        count = runs * len(KEYS) * generated_history.MEASUREMENTS_A_KEY
        print(f"{runs} runs of {len(KEYS)} keys with {len(M_BUCKETS)} rows each, and {count:,} measurements")
        for name, arguments in COMMANDS.items():
            print(f"{name}: {_describe(*(release.run(arguments) for release in releases))}", flush=True)
        print("Milliseconds of CPU time on one run's history and on all, as the median (and 95th percentile):")
        passes = [_compare(query, ours.folder / "short.db", ours.folder / "gemmtune.db") for query in QUERIES]
    if not all(passes):
        raise typer.Exit(1)


def _describe(ours: Cost, theirs: Cost | None = None) -> str:
    own = f"{ours.cpu_s:.2f} CPU s, {ours.peak_mb:.0f} MB"
    if theirs is None:
        return own
    ratios = f"{theirs.cpu_s / ours.cpu_s:.1f}x as fast, in {ours.peak_mb / theirs.peak_mb:.2f} of the memory"
    return f"{own} against {_describe(theirs)}: {ratios}"


def _compare(query: Query, short: Path, long: Path) -> bool:
    """In turns, so that other load on the machine hits both alike. The first call opens the database."""
    samples: dict[Path, list[float]] = {short: [], long: []}
    for db in samples:
        query.run(db)
    for _, db in itertools.product(range(query.rounds), samples):
        start = time.process_time()
        query.run(db)
        samples[db].append(1e3 * (time.process_time() - start))
    medians = {db: statistics.median(own) for db, own in samples.items()}
    growth = medians[long] / medians[short]
    passes = medians[long] < query.limit_ms and growth <= MAX_GROWTH
    figures = (
        f"{medians[db]:.2f} ({statistics.quantiles(own, n=20, method='inclusive')[-1]:.2f})"
        for db, own in samples.items()
    )
    print(f"{query.name}: {' and '.join(figures)}, ratio {growth:.2f}, {'ok' if passes else 'FAILED'}")
    return passes


if __name__ == "__main__":
    typer.run(main)
