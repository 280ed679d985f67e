"""The command that runs one problem, as Composable Kernel's examples do."""

import enum
from collections.abc import Mapping
from typing import Annotated

from typer import Argument, Exit, Option

from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.problem import Problem
from gemmtune.reports.fields import of_place
from gemmtune.tuner.cli import display, options
from gemmtune.tuner.shapes.operation import operation
from gemmtune.tuner.shapes.presets import keys_for


class Init(enum.StrEnum):
    integer = enum.auto()
    decimal = enum.auto()


def run(
    m: Annotated[int, Argument(metavar="M", min=1, max=MAX_M, help="The rows of the input: the tokens of one call.")],
    n: options.N,
    k: options.K,
    op: options.Op = "int4",
    kernel: options.Kernel = None,
    dtype: options.Dtype = None,
    group_size: options.GroupSize = None,
    zero_points: options.ZeroPoints = None,
    fields: options.Fields = None,
    batch_invariant: options.BatchInvariant = False,
    instance: Annotated[str | None, Option(metavar="NAME", help="The kernel; by default the table's.")] = None,
    kbatch: Annotated[int | None, Option(help="The most parts to split K into; by default the table's, or 1.")] = None,
    verify: Annotated[bool, Option("--verify", help="Check every element; a wrong one exits with 1.")] = False,
    init: Annotated[Init, Option(help="The inputs. With integer, the result must be exact.")] = Init.decimal,
    repeat: Annotated[int, Option(min=1, max=10_000, help="Samples to time; the median counts.")] = 20,
    listing: Annotated[bool, Option("--list", help="Only list the instances, and why any cannot run.")] = False,
    table: options.ServeFrom = None,
    device_name: options.RunOn = None,
    as_json: options.Json = False,
) -> None:
    """Run one problem, and print its speed."""
    from gemmtune.kernels.cuda import devices
    from gemmtune.kernels.dispatch import dispatcher
    from gemmtune.tuner.measure import trial

    op = operation(op, kernel)
    (key,) = keys_for([(n, k)], None, op, options.key_fields(dtype, group_size, zero_points, fields, op))
    key = dispatcher.current.served_key(key.as_batch_invariant() if batch_invariant else key)
    problem, device = Problem(key, m), devices.find_device(device_name)
    if listing:
        _list(trial.reasons(key, devices.describe(device)), as_json)
        return
    dispatcher.load_table(table)
    config = trial.choose(problem, devices.describe(device), instance, kbatch)
    result = trial.run(problem, config, device, init is Init.integer, repeat)
    tflops, gb_per_s = key.flops(m) / result.time_us / 1e6, key.traffic_bytes(m) / result.time_us / 1e3
    passes = result.error <= 1
    if as_json:
        speed = {"time_us": result.time_us, "tflops": tflops, "gb_per_s": gb_per_s}
        check = {"error": result.error, "passed": passes} if verify else {}
        display.as_json(of_place(key, devices.describe(device)) | {"m": m} | vars(config) | speed | check)
    else:
        print(f"{problem} on {devices.describe(device).name}: {config}")
        print(f"Perf: {result.time_us / 1e3:.4g} ms, {tflops:.4g} TFlops, {gb_per_s:.4g} GB/s")
        if verify:
            verdict = "passed" if passes else "FAILED"
            print(f"Verification {verdict}: the worst error is {result.error:.3g} times the tolerance")
    raise Exit(int(verify and not passes))


def _list(reasons: Mapping[str, str | None], as_json: bool) -> None:
    names = sorted(reasons, key=lambda name: reasons[name] is not None)
    if as_json:
        display.as_json([{"instance": name, "runs": not reasons[name], "reason": reasons[name]} for name in names])
    else:
        print(*(f"{name} cannot run: {reasons[name]}" if reasons[name] else name for name in names), sep="\n")
