"""Tunes one shape from an empty history, and races the table: python -m gemmtune.tuner.dev.tunable --help"""

import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.keys.registry import parse_field
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.core.table import Entry
from gemmtune.kernels.cuda.devices import find_device
from gemmtune.tuner.dev.tunable import exhaustive, rivals
from gemmtune.tuner.measure.local import LocalWorker
from gemmtune.tuner.selection.race import Race
from gemmtune.tuner.shapes.operation import DEFAULT_OP, operation
from gemmtune.tuner.shapes.presets import keys_for, parse_ms

VLLM_MS = "1,2,4,8,16,24,32,48,64,96,128,256,512,1024,1536,2048,3072,4096"  # those of benchmark_moe.py
FINALISTS = 8


def main(
    kernel: str,
    shape: str,
    record: Annotated[Path, typer.Argument(help="The exhaustive timings, which are measured if the file is missing.")],
    field: list[str] | None = None,
    m: str = VLLM_MS,
    exhaustive_m: str = "16,128,512,2048",
    exhaustive_seconds: float = 3600,
    options: Annotated[str, typer.Option(help="Further options of `gemmtune tune`.")] = "",
) -> None:
    op, device, ms, few = operation(DEFAULT_OP, kernel), find_device(None), parse_ms(m), parse_ms(exhaustive_m)
    (key,) = keys_for([shape], None, op, dict(parse_field(each, op) for each in field or ()))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        fields = [f"--field={each}" for each in field or ()]
        command = ["--kernel", kernel, "--shape", shape, *fields, "--m", m, *shlex.split(options)]
        entry, seconds = _tuned(key, command, Path(folder))
        print(f"{key} on {entry.device.name}: tuned {len(ms)} M in {seconds:.1f} s, from start to exit", flush=True)
        os.environ["TRITON_CACHE_DIR"] = f"{folder}/exhaustive"
        with LocalWorker(device) as worker:
            if not record.exists():
                exhaustive.measure(worker, key, ms, few, exhaustive_seconds).write(record)
            found = exhaustive.Record.read(record)
            covered = f"{len(found.times_us[str(few[0])])} of {found.configs} configs at {len(few)} M"
            print(f"exhaustive: {covered} took {found.wall_s:.0f} s; {found.cost}")
            print(f"all of them at {len(ms)} M: at least {found.seconds:.0f} s, {found.seconds / seconds:.1f}x ours")
            shutil.copytree(f"{folder}/triton", f"{folder}/exhaustive", dirs_exist_ok=True)
            _compare(worker, entry, ms, found, device)


def _tuned(key: Key, arguments: Sequence[str], folder: Path) -> tuple[Entry, float]:
    variables = os.environ | {"TRITON_CACHE_DIR": f"{folder}/triton"} | rivals.hide_shipped_file(key, folder)
    outputs = ["--db", f"{folder}/history.db", "-o", f"{folder}/table.json"]
    (folder / "triton").mkdir()
    start = time.monotonic()
    command = [sys.executable, "-P", "-m", "gemmtune.tuner.cli", "tune", *arguments, *outputs]
    subprocess.run(command, env=variables, stdout=sys.stderr, check=True)
    return next(iter(table_file.read(folder / "table.json"))), time.monotonic() - start


def _compare(
    worker: LocalWorker, entry: Entry, ms: Sequence[int], found: exhaustive.Record, device: torch.device
) -> None:
    """A first race picks the exhaustive winner, so that its luck does not count in the second."""
    fields = {m: {"table": entry.row(m).config} | rivals.untuned(Problem(entry.key, m), device) for m in ms}
    leaders = {m: found.fastest(m, FINALISTS) for m in ms if str(m) in found.times_us}
    for m, configs in fields.items():
        worker.prepare(entry.key, [*configs.values(), *leaders.get(m, ())], m)
    speeds, trial_seconds = dict[str, list[float]](), []
    for m, configs in fields.items():
        problem = Problem(entry.key, m)
        if m in leaders:
            configs["exhaustive"] = Race(worker, problem, [*leaders[m], *configs.values()]).fastest()
            if device.type == "cuda":
                configs["autotune"], seconds = rivals.autotuned(problem, leaders[m], device)
                trial_seconds.append(seconds)
        for name, speed in _race(worker, problem, configs).items():
            speeds.setdefault(name, []).append(speed)
    for name, own in speeds.items():
        print(f"speed over {name}: {statistics.geometric_mean(own):.3f}, from {min(own):.3f} to {max(own):.3f}")
    if trial_seconds:
        serial = found.configs * (found.cost.compile_s + len(ms) * statistics.fmean(trial_seconds))
        print(f"triton.autotune, one config after another, would take {serial:.0f} s")


def _race(worker: LocalWorker, problem: Problem[Key], configs: Mapping[str, Config]) -> dict[str, float]:
    """The table's speed as a multiple of each other's."""
    race, ours = Race(worker, problem, configs.values()), configs["table"]
    others = {name: each for name, each in configs.items() if name != "table" and each in race.finishers}
    speeds = {name: race.ratio(config, ours).mean for name, config in others.items()}
    print(f"M={problem.m}: {race.time(ours).mean:.1f} us;", *(f"{name} {each:.3f}" for name, each in speeds.items()))
    return speeds


if __name__ == "__main__":
    typer.run(main)
