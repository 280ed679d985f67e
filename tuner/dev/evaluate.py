"""Figures for docs/performance.md: python -m gemmtune.tuner.dev.evaluate search|fallback|tuning|tables|model"""

import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import torch
import typer

from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.core.table import Table
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import dispatcher
from gemmtune.kernels.dispatch.fallback import fallbacks
from gemmtune.tuner.cli import display
from gemmtune.tuner.dev import fitting
from gemmtune.tuner.measure import bench, timer, workloads
from gemmtune.tuner.measure.local import LocalWorker
from gemmtune.tuner.search import history
from gemmtune.tuner.search.screening import Screening
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.search.training import trained_ranker
from gemmtune.tuner.selection.race import Race
from gemmtune.tuner.selection.regret import Regret, exhaustive_winner, mean_and_worst, regrets, untuned_problems
from gemmtune.tuner.shapes.presets import keys_for
from gemmtune.tuner.tuning.key_races import CHALLENGERS

# In neither the shipped history nor the shipped tables.
UNSEEN_SHAPES = ((1536, 6144), (7168, 2048), (5120, 13824), (27648, 5120))
MS = (1, 16, 32, 64, 96, 128, 256, 1024)
_LOSS = "loses {:.2%}, and {:.1%} at worst"

app = typer.Typer(add_completion=False)


@app.command()
def search(max_m: Annotated[int, typer.Option(min=1)] = MS[-1]) -> None:
    """On unseen shapes: the default search against an exhaustive one, and likewise the fallback."""
    keys = keys_for(UNSEEN_SHAPES, None, "int4", {})
    searched, untuned = list[Regret](), list[Regret]()
    with LocalWorker(devices.find_device("cuda")) as worker:
        device = worker.environment.device
        ranker = trained_ranker(keys[0], device, Strategy())
        for key in keys:
            problems = [Problem(key, m) for m in MS if m <= max_m]
            screening = Screening(problems, worker, Strategy(), ranker)
            list(screening.run())
            for problem in problems:
                found = Race(worker, problem, screening.fastest(problem, CHALLENGERS)).fastest()
                both = regrets(
                    problem, [found, fallbacks(problem, device)[0]], exhaustive_winner(problem, worker), worker
                )
                searched.append(both[0])
                untuned += both[1:] if problem.m <= 128 else ()
                print(f"{problem}: the search loses {both[0].loss:.1%}, the fallback {both[1].loss:.1%}", flush=True)
    display.regrets(searched, *mean_and_worst(searched))
    print("Up to M = 128, the fallback", _LOSS.format(*mean_and_worst(untuned)))


@app.command()
def fallback(recorded: Annotated[list[Path] | None, typer.Argument()] = None) -> None:
    """Replays the fallback on each shape of the history, and of any further files, after a fit without that shape."""
    shipped, entries = history.read(), list(dispatcher.shipped_table())
    for name, observations in (("history", shipped), *((path.name, history.read(path)) for path in recorded or ())):
        losses: list[fitting.Loss] = []
        for key, own in itertools.groupby(observations, lambda each: each.problem.key):
            others = [each for each in shipped if each.problem.key != key]
            cost = fitting.fit_cost_model(others)
            tuned = (each for each in entries if (each.key.n, each.key.k) != (key.n, key.k))
            losses += fitting.replay(cost, fitting.fit_correction(cost, others, tuned), list(own))
        for band, ms in (("M <= 128", range(129)), ("M > 128", range(129, MAX_M))):
            for field in ("uncorrected", "corrected"):
                if ratios := [getattr(each, field) for each in losses if each.problem.m in ms]:
                    loss = _LOSS.format(statistics.geometric_mean(ratios) - 1, max(ratios) - 1)
                    print(f"{name}, {len(ratios)} cells of {band}: {field}, it {loss}", flush=True)


@app.command("nights", hidden=True)
@app.command()
def tuning(preset: str = "qwen2-72b", count: int = 2, keep: Path | None = None, against: Path | None = None) -> None:
    """Tunes a preset from an empty database and compile cache, then again.

    `keep` is a folder for the tables. `against` is a folder with another release's package, which then runs first.
    """
    releases = [("other", {"PYTHONPATH": str(against)})] if against else []
    for name, variables in (*releases, ("this", {})):
        with tempfile.TemporaryDirectory() as scratch:
            last = set[object]()
            for run in range(1, count + 1):
                table = (keep or Path(scratch)) / f"{name}{run}.json"
                arguments = ["tune", "--preset", preset, "--db", f"{scratch}/runs.db", "-o", str(table)]
                seconds, memory = _watch(arguments, variables | {"GEMMTUNE_CACHE": f"{scratch}/cache"})
                rows = {(e.key, row.m_min, row.m_max, row.config) for e in table_file.read(table) for row in e.rows}
                new = f"{len(rows - last)} of {len(rows)} rows new"
                print(f"Run {run} of {name} release: {seconds:.1f} s, {memory / 1e9:.1f} GB, {new}", flush=True)
                last = set(rows)


@app.command()
def tables(paths: list[Path], points: int = 40, at: list[str] | None = None, device: str = "cuda") -> None:
    """Tables of the same keys: against the first where it was tuned, and against exhaustive search where not.

    Each `at` is MxNxK. If there are any, only they are compared, with exhaustive search.
    """
    read = [{entry.key: entry for entry in table_file.read(path)} for path in paths]
    entries, keys = list(read[0].values()), {f"{key.n}x{key.k}": key for key in read[0]}
    named = [Problem(keys[shape], int(m)) for m, _, shape in (each.partition("x") for each in at or ())]

    def configs(problem: Problem[Key]) -> list[Config]:
        return [table[problem.key].row(problem.m).config for table in read]

    with LocalWorker(devices.find_device(device)) as worker:
        problems = [Problem(e.key, m) for e in entries for m in e.key.buckets if e.row(m).timing and not at]
        tuned = [regrets(each, configs(each), configs(each)[0], worker, repeats=1) for each in problems]
        for path, own in list(zip(paths, zip(*tuned, strict=True), strict=False))[1:]:
            print(f"{path} at {len(own)} tuned M:", _LOSS.format(*mean_and_worst(own)), flush=True)
        untuned = []
        for problem in named or [problem for _, problem in untuned_problems(entries, points)]:
            untuned.append(regrets(problem, configs(problem), exhaustive_winner(problem, worker), worker))
            print(f"{problem}:", *(f"{each.loss:.1%}" for each in untuned[-1]), flush=True)
    for path, own in zip(paths, zip(*untuned, strict=True), strict=True):
        print(f"{path} at {len(own)} untuned M:", _LOSS.format(*mean_and_worst(own)))


@app.command()
def model(preset: str = "llama-3.1-8b", layers: int = 32) -> None:
    """One decode step's linear layers, with random weights, in one CUDA graph."""
    device, keys = devices.find_device("cuda"), keys_for((), preset, "int4", {})
    peers = [workloads.peers(key, device) for key in keys]
    names = [name for name in ("gemmtune", "humming", "cublas") if name in peers[0]]
    stacks = {name: [each[name].copy() for _ in range(layers) for each in peers] for name in names}
    dispatchers = {"tuned": dispatcher.current, "fallback": dispatcher.Dispatcher(Table(), Table())}
    watch = timer.for_device(device)

    def step(own: dispatcher.Dispatcher, calls: timer.Batch) -> None:
        dispatcher.current = own
        for call in calls:
            call()

    for m in (1, 16, 64):
        arms = [
            (label, functools.partial(step, own, [for_m(m, 0) for for_m in variant]))
            for name, stack in stacks.items()
            for variant in zip(*stack, strict=True)
            for label, own in (dispatchers.items() if name == "gemmtune" else [(name, dispatchers["tuned"])])
        ]
        for _, call in arms:
            call()
        samples = timer.interleave(watch, [[call] for _, call in arms], bench.ROUNDS)
        print(f"Batch {m}, microseconds a step:", bench.best_variants([label for label, _ in arms], samples))


def _free_bytes() -> int:
    return torch.cuda.mem_get_info()[0] if torch.cuda.is_available() else 0


def _watch(arguments: list[str], variables: dict[str, str]) -> tuple[float, int]:
    """The command's wall time, and the most GPU memory that it held, its CUDA context included."""
    free = least = _free_bytes()
    command, start = [sys.executable, "-m", "gemmtune.tuner.cli", *arguments], time.monotonic()
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            least = min(least, _free_bytes())
            time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.monotonic() - start, free - least


if __name__ == "__main__":
    app()
