"""The commands that run kernels. Each imports what it needs when called, so that the others start without torch."""

from typing import Annotated

from typer import Argument, Context, Exit, Option

from gemmtune.db.connection import DEFAULT_LOCATION
from gemmtune.db.query import read_table
from gemmtune.kernels.core.errors import InputError, TuningError
from gemmtune.tuner.cli import display, options
from gemmtune.tuner.shapes.operation import DEFAULT_OP, operation
from gemmtune.tuner.workers import process_link


def tune(
    context: Context,
    preset: options.Preset = None,
    shapes: options.Shapes = None,
    sources: options.Sources = None,
    tp: options.Tp = None,
    unfused: options.Unfused = False,
    m: options.Ms = None,
    op: options.Op = "int4",
    kernel: options.Kernel = None,
    dtype: options.Dtype = None,
    group_size: options.GroupSize = None,
    zero_points: options.ZeroPoints = None,
    fields: options.Fields = None,
    batch_invariant: options.BatchInvariant = False,
    new_order: Annotated[
        bool, Option("--new-order", help="Choose batch-invariant rows' order of summation afresh. Results may change.")
    ] = False,
    sampler: Annotated[str, Option(help="How configs are picked: ranker (a learned model), tpe or random.")] = "ranker",
    trials: Annotated[int | None, Option(help="Configs to measure for each M. By default up to 64.")] = None,
    exhaustive: Annotated[bool, Option("--exhaustive", help="Measure every candidate.")] = False,
    time_budget: Annotated[float | None, Option(metavar="SECONDS", help="Stop after about this long.")] = None,
    family: Annotated[str | None, Option(help="Search only this kernel family, such as hopper or ampere.")] = None,
    storage: Annotated[str | None, Option(metavar="URL", help="Keep the studies in this Optuna storage.")] = None,
    retry_failed: options.RetryFailed = False,
    device: Annotated[
        list[str] | None, Option(metavar="NAME", help="cuda:N or cpu; may be repeated. By default every GPU.")
    ] = None,
    db: options.Db = DEFAULT_LOCATION,
    output: options.Output = None,
    force: options.Force = False,
    dry_run: options.DryRun = False,
    as_json: options.Json = False,
) -> None:
    """Find the fastest config at each M, and put it in force.

    By default M goes from 1 to 8192 tokens. If it is interrupted, the same command resumes. Exits with 3 if rows were
    held back, as slower than those from before an upgrade.
    """
    if not dry_run:
        context.with_resource(process_link.spare_child("gemmtune.tuner.measure.local"))
    with process_link.collector_paused():
        from gemmtune.tuner.search.strategy import Strategy
        from gemmtune.tuner.shapes.request import Request
        from gemmtune.tuner.tuning.tune_command import TuneCommand

    op = operation(op, kernel)
    given = options.key_fields(dtype, group_size, zero_points, fields, op)
    given |= {"batch_invariant": True} if batch_invariant else {}
    request = Request(preset, shapes or (), sources or (), tp, not unfused, m, op, given)
    cells, inputs = request.cells(), request.files()
    strategy = Strategy(sampler, Strategy.budget(trials, exhaustive), family, storage=None if dry_run else storage)
    tuning = TuneCommand(cells, strategy, time_budget, retry_failed, device or (), db, output, force, new_order, inputs)
    if dry_run:
        display.steps(tuning.dry_run(), as_json)
        return
    outcome = tuning.execute(progress=True)
    display.as_json(outcome) if as_json else display.tuned(outcome.entries)
    if outcome.errors:
        raise TuningError("; ".join(outcome.errors))
    raise Exit(3 if outcome.regressions else 0)


def bench(
    preset: options.Preset = None,
    shapes: options.Shapes = None,
    sources: options.Sources = None,
    tp: options.Tp = None,
    unfused: options.Unfused = False,
    m: options.Ms = None,
    op: options.Op = "int4",
    kernel: options.Kernel = None,
    dtype: options.Dtype = None,
    group_size: options.GroupSize = None,
    zero_points: options.ZeroPoints = None,
    fields: options.Fields = None,
    batch_invariant: options.BatchInvariant = False,
    table: options.ServeFrom = None,
    family: Annotated[str | None, Option(help="Hold gemmtune to this kernel family, such as ampere.")] = None,
    without: Annotated[list[str] | None, Option(metavar="PEER", help="Leave this peer out; may be repeated.")] = None,
    bands: Annotated[
        list[str] | None,
        Option("--band", metavar="M-M", help="Also give means over this range of M, such as 1-256; may be repeated."),
    ] = None,
    device_name: options.RunOn = None,
    as_json: options.Json = False,
) -> None:
    """Check and time gemmtune beside other libraries.

    By default it runs the qwen2-72b preset on a GPU, or the demo preset on a CPU, at twelve values of M.
    """
    from gemmtune.kernels.cuda import devices
    from gemmtune.kernels.dispatch import dispatcher
    from gemmtune.tuner.cli import benchmark
    from gemmtune.tuner.shapes.request import Request

    device = devices.find_device(device_name)
    if not (preset or shapes or sources):
        preset = "qwen2-72b" if device.type == "cuda" else "demo"
    op = operation(op, kernel)
    given = options.key_fields(dtype, group_size, zero_points, fields, op)
    given |= {"batch_invariant": True} if batch_invariant else {}
    tasks = benchmark.tasks(Request(preset, shapes or (), sources or (), tp, not unfused, m, op, given))
    dispatcher.load_table(table)
    benchmark.run(tasks, device, family, without or (), bands or (), as_json)


def verify(
    table: Annotated[str, Argument(metavar="TABLE", help="A table file, or `shipped`.")],
    regret: Annotated[bool, Option("--regret", help="Also compare with exhaustive search at untuned M.")] = False,
    points: Annotated[int, Option(min=1, help="How many M values --regret tries.")] = 40,
    kernels: Annotated[
        list[str] | None,
        Option("--kernel", metavar="FILE.py:NAME", help="Also check this @tunable function's rows; may be repeated."),
    ] = None,
    device_name: options.RunOn = None,
    as_json: options.Json = False,
) -> None:
    """Check every row of a table file on this machine.

    Each must be the one that its M gets, give the right result, repeat it bit for bit, and work in a CUDA graph.
    Batch-invariant rows must also give a token the same bits as each other.
    """
    from gemmtune.kernels.cuda import devices
    from gemmtune.tuner.measure import verification
    from gemmtune.tuner.measure.local import LocalWorker
    from gemmtune.tuner.selection.regret import mean_and_worst, table_regrets

    for kernel in kernels or ():
        operation(DEFAULT_OP, kernel)
    loaded, device = read_table(table), devices.find_device(device_name)
    entries = verification.served_entries(loaded, devices.describe(device))
    if not entries:
        hint = "; name its kernels with --kernel" * any(entry.key.operation == "tunable" for entry in loaded)
        name = devices.describe(device).name
        raise InputError(f"{table} has no entry for {name}, so nothing can be verified here{hint}")
    rows = sum(len(entry.rows) for entry in entries)
    verdicts = display.collect(verification.verify(loaded, device), rows, "verify", lambda each: each.key)
    passes, regrets = not any(verdict.fault for verdict in verdicts), []
    if not as_json:
        display.verdicts(verdicts, skipped_entries=len(loaded) - len(entries))
    if regret and passes:
        with LocalWorker(device) as worker:
            found = table_regrets(entries, points, worker)
            regrets = display.collect(found, points, "regret", lambda each: each.problem.key)
    if as_json:
        result = {"passed": passes, "rows": verdicts, "skipped_entries": len(loaded) - len(entries)}
        losses = dict(zip(("mean_loss", "worst_loss"), mean_and_worst(regrets), strict=True)) if regrets else {}
        display.as_json(result | ({"regrets": regrets, **losses} if regrets else {}))
    elif regrets:
        display.regrets(regrets, *mean_and_worst(regrets))
    raise Exit(0 if passes else 1)
