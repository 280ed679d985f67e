"""The commands that run kernels. Each imports what it needs when called, so that the others start without torch."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from gemmtune.db.connection import DEFAULT_LOCATION
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.errors import InputError
from gemmtune.tuner.cli import display, options
from gemmtune.tuner.cli.shapes import Tp, Unfused
from gemmtune.tuner.shapes.presets import REFERENCE_GRID, keys_for, parse_ms


def tune(
    preset: options.Preset = None,
    shapes: options.Shapes = None,
    sources: Annotated[
        list[str] | None, Option("--shapes", metavar="FILE", help="A model, table or log; may be repeated.")
    ] = None,
    tp: Tp = None,
    unfused: Unfused = False,
    m: options.Ms = None,
    op: options.Op = "int4",
    dtype: options.Dtype = None,
    group_size: options.GroupSize = None,
    zero_points: options.ZeroPoints = None,
    fields: options.Fields = None,
    sampler: Annotated[str, Option(help="ranker, tpe or random.")] = "ranker",
    trials: Annotated[int, Option(help="Configs to measure for each M.")] = 16,
    exhaustive: Annotated[bool, Option("--exhaustive", help="Measure every candidate.")] = False,
    time_budget: Annotated[float | None, Option(metavar="SECONDS", help="Stop after about this long.")] = None,
    family: Annotated[str | None, Option(help="Search only this kernel family.")] = None,
    retry_failed: options.RetryFailed = False,
    device: Annotated[list[str] | None, Option(help="cuda:N or cpu; may be repeated. By default every GPU.")] = None,
    db: options.Db = DEFAULT_LOCATION,
    output: options.Output = None,
) -> None:
    """Find the fastest config at each M, from 1 to 8192 by default, and store the results."""
    from gemmtune.tuner.tuning import tune

    entries = tune.tune(
        shapes or (),
        preset=preset,
        sources=sources or (),
        tp=tp,
        fused=not unfused,
        m=m,
        op=op,
        sampler=sampler,
        trials=trials,
        exhaustive=exhaustive,
        time_budget=time_budget,
        family=family,
        retry_failed=retry_failed,
        device=device or (),
        db=db,
        output=output,
        progress=True,
        **options.key_fields(dtype, group_size, zero_points, fields),
    )
    display.tuned(entries)


def bench(
    preset: options.Preset = None,
    shapes: options.Shapes = None,
    m: options.Ms = None,
    op: options.Op = "int4",
    dtype: options.Dtype = None,
    group_size: options.GroupSize = None,
    zero_points: options.ZeroPoints = None,
    fields: options.Fields = None,
    table: options.ServeFrom = None,
    device_name: options.RunOn = None,
    as_json: options.Json = False,
) -> None:
    """Time the dispatcher beside its peers, by default on the reference grid."""
    from gemmtune.kernels.cuda import devices
    from gemmtune.kernels.dispatch import dispatcher
    from gemmtune.tuner.measure import bench

    device = devices.find_device(device_name)
    if not (preset or shapes):
        preset = "qwen2-72b" if device.type == "cuda" else "demo"
    keys = keys_for(shapes or (), preset, op, options.key_fields(dtype, group_size, zero_points, fields))
    ms = parse_ms(REFERENCE_GRID if m is None else m)
    dispatcher.load_table(table)
    cells = display.collect(bench.bench(keys, ms, device), len(keys) * len(ms), "bench")
    (display.bench_json if as_json else display.bench)(devices.environment(device), cells, bench.summarise(cells))


def verify(
    table: Annotated[Path, Argument(metavar="TABLE")],
    regret: Annotated[bool, Option("--regret", help="Also compare with exhaustive search at untuned M.")] = False,
    points: Annotated[int, Option(min=1, help="How many M values --regret tries.")] = 40,
    device_name: options.RunOn = None,
) -> None:
    """Check that each row is reachable, right, repeatable and capturable."""
    from gemmtune.kernels.cuda import devices
    from gemmtune.tuner.measure import verification
    from gemmtune.tuner.measure.local import LocalWorker
    from gemmtune.tuner.selection.regret import mean_and_worst, table_regrets

    loaded, device = table_file.read(table), devices.find_device(device_name)
    entries = verification.served_entries(loaded, devices.describe(device))
    if not entries:
        raise InputError(f"{table} has no entry for {devices.describe(device).name}, so nothing can be verified here")
    verdicts = display.collect(verification.verify(loaded, device), sum(len(entry.rows) for entry in entries), "verify")
    display.verdicts(verdicts, skipped_entries=len(loaded) - len(entries))
    if any(verdict.fault for verdict in verdicts):
        raise Exit(1)
    if regret:
        with LocalWorker(device) as worker:
            regrets = display.collect(table_regrets(entries, points, worker), points, "regret")
        display.regrets(regrets, *mean_and_worst(regrets))
