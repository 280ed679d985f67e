"""The commands for Composable Kernel. They never import torch."""

import shutil
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from gemmtune.db.connection import DEFAULT_LOCATION
from gemmtune.kernels.core.errors import InputError, TuningError
from gemmtune.kernels.core.table import Row
from gemmtune.reports import wording
from gemmtune.tuner.ck import job, machine, problems
from gemmtune.tuner.ck.profiler import Profiler
from gemmtune.tuner.ck.results import ResultWriter
from gemmtune.tuner.cli import options
from gemmtune.tuner.tuning.progress import tracked

app = Typer(name="ck", help="Tune Composable Kernel's int4 GEMM on an AMD GPU.", rich_markup_mode=None)

Program = Annotated[str, Option("--profiler", metavar="PATH", help="The ckProfiler to run.")]
Verify = Annotated[bool, Option("--verify", help="Have ckProfiler check each result on the CPU, which is slow.")]
Gpu = Annotated[str | None, Option("--device", metavar="NAME,ARCH,CUS", help="The GPU; by default rocminfo's.")]


@app.callback(invoke_without_command=True)
def _help_by_default(context: Context) -> None:
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.command()
def run(
    preset: options.Preset = None,
    shapes: options.Shapes = None,
    sources: options.Sources = None,
    tp: options.Tp = None,
    unfused: options.Unfused = False,
    m: options.Ms = None,
    program: Program = "ckProfiler",
    verify: Verify = False,
    device: Gpu = None,
    db: options.Db = DEFAULT_LOCATION,
) -> None:
    """Run ckProfiler here for every legal KBatch, and store the results."""
    wanted = problems.wanted(preset, shapes or (), sources or (), tp, not unfused, m)
    if not shutil.which(program):
        raise InputError(f"there is no program {program!r}; name ckProfiler with --profiler")
    host = machine.here(None if device is None else machine.parse_device(device))
    shown = tracked(wanted, len(wanted), "ckProfiler", lambda problem: problem.key, quiet_s=30)
    _summarise(job.run(shown, Profiler(program, verify), host, db))


@app.command()
def script(
    preset: options.Preset = None,
    shapes: options.Shapes = None,
    sources: options.Sources = None,
    tp: options.Tp = None,
    unfused: options.Unfused = False,
    m: options.Ms = None,
    program: Program = "ckProfiler",
    verify: Verify = False,
) -> None:
    """Print a shell script that runs ckProfiler on another machine."""
    wanted = problems.wanted(preset, shapes or (), sources or (), tp, not unfused, m)
    print(Profiler(program, verify).script(wanted), end="")


@app.command("import")
def import_logs(
    logs: Annotated[
        list[Path], Argument(metavar="LOG...", exists=True, dir_okay=False, help="What ckProfiler printed.")
    ],
    device: Gpu = None,
    db: options.Db = DEFAULT_LOCATION,
) -> None:
    """Store the results in logs of `ckProfiler gemm_b_scale`."""
    _summarise(job.import_logs(logs, None if device is None else machine.parse_device(device), db))


def _summarise(writer: ResultWriter) -> None:
    for entry in writer.entries:
        print(wording.printable(f"{entry.key} on {entry.device.name}"), *map(_describe, entry.rows), sep="\n  ")
    print(f"Added {wording.count(writer.added, 'measurement')}, of which {writer.failed:,} failed verification")
    if writer.errors:
        raise TuningError(writer.errors[0] + (f" (and {len(writer.errors) - 1} more)" if writer.errors[1:] else ""))


def _describe(row: Row) -> str:
    if (at := row.timing) is None:
        return f"{row!s:<13} {row.config}: not measured"
    gain = f", {at.fallback_us / at.time_us:.2f}x the fallback's speed" if at.fallback_us else ""
    return f"{row!s:<13} {row.config}: {at.time_us:.1f} us at M={at.measured_m}{gain}"
