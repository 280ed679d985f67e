"""Figures for docs/performance.md: python -m gemmtune.tuner.dev.evaluate search|nights|model"""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import typer

from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.core.table import Table
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import dispatcher
from gemmtune.kernels.dispatch.fallback import fallbacks
from gemmtune.tuner.cli import display
from gemmtune.tuner.measure import bench, timer, workloads
from gemmtune.tuner.measure.local import LocalWorker
from gemmtune.tuner.search.screening import Screening
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.search.training import trained_ranker
from gemmtune.tuner.selection.race import Race
from gemmtune.tuner.selection.regret import exhaustive_winner, mean_and_worst, regret
from gemmtune.tuner.shapes.presets import keys_for
from gemmtune.tuner.tuning.key_tuner import CHALLENGERS

# In neither the shipped history nor the shipped tables.
UNSEEN_SHAPES = ((1536, 6144), (7168, 2048), (5120, 13824), (27648, 5120))
MS = (1, 16, 32, 64, 96, 128, 256, 1024)

app = typer.Typer(add_completion=False)


@app.command()
def search() -> None:
    """On unseen shapes: 16 measurements against exhaustive search, and the fallback against those 16."""
    keys = keys_for(UNSEEN_SHAPES, None, "int4", {})
    searched, untuned = [], []
    with LocalWorker(devices.find_device("cuda")) as worker:
        device = worker.environment.device
        ranker = trained_ranker(keys[0], device, Strategy())
        for key in keys:
            problems = [Problem(key, m) for m in MS]
            screening = Screening(problems, worker, Strategy(trials=16), ranker)
            list(screening.run())
            for problem in problems:
                found = Race(worker, problem, screening.fastest(problem, CHALLENGERS)).fastest()
                searched.append(regret(problem, found, exhaustive_winner(problem, worker), worker))
                if problem.m <= 128:
                    untuned.append(regret(problem, fallbacks(problem, device)[0], found, worker))
    display.regrets(searched, *mean_and_worst(searched))
    print("The fallback loses {:.1%} to the tuned config, and {:.1%} at worst".format(*mean_and_worst(untuned)))


@app.command()
def nights(preset: str = "qwen2-72b", count: int = 2, keep: Path | None = None) -> None:
    """Tunes a preset from an empty database and compile cache, then again; `keep` is a folder for the results."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, last = keep or Path(scratch), set[object]()
        for night in range(1, count + 1):
            table = folder / f"night{night}.json"
            arguments = ["tune", "--preset", preset, "--db", f"{scratch}/nights.db", "-o", str(table)]
            seconds, memory = _watch(arguments, cache=f"{scratch}/cache")
            rows = {(e.key, row.m_min, row.m_max, row.config) for e in table_file.read(table) for row in e.rows}
            print(f"Night {night}: {seconds:.0f} s, {memory / 1e9:.1f} GB, {len(rows - last)} of {len(rows)} rows new")
            last = set(rows)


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


def _watch(arguments: list[str], cache: str) -> tuple[float, int]:
    """The command's wall time, and the most GPU memory that it held, its CUDA context included."""
    free = least = torch.cuda.mem_get_info()[0]
    command, start = [sys.executable, "-m", "gemmtune.tuner.cli", *arguments], time.monotonic()
    with subprocess.Popen(command, env=os.environ | {"GEMMTUNE_CACHE": cache}, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            least = min(least, torch.cuda.mem_get_info()[0])
            time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.monotonic() - start, free - least


if __name__ == "__main__":
    app()
