"""Races a table from an empty history against exhaustive search: python -m gemmtune.tuner.dev.tunable --help

The steps are `tune`, `exhaustive` and `compare`, each in a process of its own. All results are files in FOLDER.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, cast

import msgspec
import typer

from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.keys.registry import parse_field
from gemmtune.kernels.core.keys.vllm_moe import VllmMoeKey
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.cuda.devices import describe, find_device
from gemmtune.kernels.ops.tunable import loading
from gemmtune.reports.moe_configs import vllm_name
from gemmtune.tuner.dev.tunable import exhaustive, rivals
from gemmtune.tuner.measure.local import LocalWorker
from gemmtune.tuner.selection.race import Race
from gemmtune.tuner.shapes.operation import DEFAULT_OP, operation
from gemmtune.tuner.shapes.presets import keys_for, parse_ms
from gemmtune.tuner.tuning.progress import log_line

VLLM_MS = "1,2,4,8,16,24,32,48,64,96,128,256,512,1024,1536,2048,3072,4096"  # those of benchmark_moe.py
FINALISTS = 8
TARGET, TABLE, RECORD, REPORT = "target.json", "table.json", "exhaustive.json.gz", "report.txt"

app = typer.Typer(help=__doc__, pretty_exceptions_enable=False)


class Target(msgspec.Struct):
    kernel: str
    shape: str
    fields: list[str]
    ms: list[int]

    @classmethod
    def read(cls, folder: Path) -> "Target":
        return msgspec.json.decode((folder / TARGET).read_bytes(), type=cls)

    def load(self) -> Key:
        log_line(f"importing {self.kernel}")
        op = operation(DEFAULT_OP, self.kernel)
        return keys_for([self.shape], None, op, dict(parse_field(each, op) for each in self.fields))[0]


@app.command()
def tune(
    folder: Path, kernel: str, shape: str, field: list[str] | None = None, m: str = VLLM_MS, trials: int | None = None
) -> None:
    """Times `gemmtune tune` from start to exit, with no history and an empty compile cache."""
    target, scratch = Target(kernel, shape, field or [], parse_ms(m)), folder.resolve() / "cache" / "tune"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    (folder / TARGET).write_bytes(msgspec.json.encode(target))
    variables = os.environ | {"TRITON_CACHE_DIR": str(scratch)}
    if kernel == VllmMoeKey.op:  # An empty file hides vLLM's own, from which the search would take first guesses.
        (scratch / vllm_name(cast(VllmMoeKey, target.load()), describe(find_device(None)))).write_text("{}")
        variables["VLLM_TUNED_CONFIG_FOLDER"] = str(scratch)
    command = [sys.executable, "-P", "-m", "gemmtune.tuner.cli", "tune", "--kernel", kernel, "--shape", shape, "--m", m]
    command += [f"--field={each}" for each in target.fields] + ([f"--trials={trials}"] if trials else [])
    command += ["--db", str(scratch / "history.db"), "-o", str(folder / TABLE), "--force"]
    log_line(f"tuning {kernel} at {shape}")
    start = time.monotonic()
    subprocess.run(command, env=variables, stdout=sys.stderr, check=True)
    _report(folder, f"tune: {len(target.ms)} M in {time.monotonic() - start:.1f} s, from start to exit")


@app.command("exhaustive")
def measure_all(
    folder: Path,
    m: str = "16,128,512,2048",
    seconds: Annotated[float, typer.Option(help="Stop after about this long. The same command goes on.")] = 3600,
) -> None:
    """Measures every config at a few M, and what that would cost at all the tuned M."""
    target, path, scratch = Target.read(folder), folder / RECORD, folder.resolve() / "cache" / "exhaustive"
    key, os.environ["TRITON_CACHE_DIR"] = target.load(), str(scratch)
    with _worker() as worker:
        if not path.exists():
            shutil.rmtree(scratch, ignore_errors=True)
            exhaustive.begin(worker, key, target.ms, parse_ms(m)).write(path)
        for record in exhaustive.measure(worker, key, exhaustive.Record.read(path), seconds):
            record.write(path)
            log_line(f"measured {record.measured} of {record.configs} configs")
    record = exhaustive.Record.read(path)
    covered = f"{record.measured} of {record.configs} configs at {len(record.times_us)} M"
    _report(folder, f"exhaustive: {covered} in {record.wall_s:.0f} s; {record.cost}")
    _report(folder, f"exhaustive: all of them at {len(target.ms)} M would take at least {record.seconds:.0f} s")


@app.command()
def compare(folder: Path) -> None:
    """Races the table against its rivals, and against the exhaustive winners if there are any."""
    target, device, (entry,) = Target.read(folder), find_device(None), table_file.read(folder / TABLE)
    key, os.environ["TRITON_CACHE_DIR"] = target.load(), str(folder.resolve() / "cache" / "tune")
    record = exhaustive.Record.read(folder / RECORD) if (folder / RECORD).exists() else None
    leaders = {int(m): record.fastest(int(m), FINALISTS) for m in record.times_us} if record else {}
    fields = {m: {"table": entry.row(m).config} | rivals.untuned(Problem(key, m), device) for m in target.ms}
    speeds = dict[str, list[float]]()
    with _worker() as worker:
        for m, configs in fields.items():
            worker.prepare(key, [*configs.values(), *leaders.get(m, ())], m)
        for m, configs in fields.items():
            log_line(f"racing at M={m}")
            if leaders.get(m):  # A first race picks the winner, so that its luck does not count in the second.
                configs["exhaustive"] = Race(worker, Problem(key, m), [*leaders[m], *configs.values()]).fastest()
            if leaders.get(m) and device.type == "cuda":
                configs["autotune"], seconds = rivals.autotuned(Problem(key, m), leaders[m], device)
                _report(folder, f"M={m}: triton.autotune takes {seconds:.3f} s for each compiled config")
            for name, speed in _race(folder, worker, Problem(key, m), configs).items():
                speeds.setdefault(name, []).append(speed)
    for name, own in speeds.items():
        mean = statistics.geometric_mean(own)
        _report(folder, f"speed over {name}: {mean:.3f}, from {min(own):.3f} to {max(own):.3f}")


def _worker() -> LocalWorker:
    """It imports vLLM, and so Triton, as it starts. Until then nothing would compile ahead."""
    return LocalWorker(kernels=loading.ORIGINS.values())


def _race(folder: Path, worker: LocalWorker, problem: Problem[Key], configs: Mapping[str, Config]) -> dict[str, float]:
    """The table's speed as a multiple of each other's."""
    race, ours = Race(worker, problem, configs.values()), configs["table"]
    others = {name: each for name, each in configs.items() if name != "table" and each in race.finishers}
    speeds = {name: race.ratio(config, ours).mean for name, config in others.items()}
    ratios = ", ".join(f"{name} {each:.3f}" for name, each in speeds.items())
    _report(folder, f"M={problem.m}: {race.time(ours).mean:.1f} us; {ratios}")
    return speeds


def _report(folder: Path, line: str) -> None:
    print(line, flush=True)
    with (folder / REPORT).open("a") as file:
        print(line, file=file)


if __name__ == "__main__":
    app()
