"""The command that runs one problem, as Composable Kernel's examples do."""

import enum
from typing import Annotated

from typer import Argument, Exit, Option

from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.problem import Problem
from gemmtune.tuner.cli import options
from gemmtune.tuner.shapes.presets import keys_for


class Init(enum.StrEnum):
    integer = enum.auto()
    decimal = enum.auto()


def run(
    m: Annotated[int, Argument(metavar="M", min=1, max=MAX_M)],
    n: Annotated[int, Argument(metavar="N")],
    k: Annotated[int, Argument(metavar="K")],
    op: options.Op = "int4",
    dtype: options.Dtype = None,
    group_size: options.GroupSize = None,
    zero_points: options.ZeroPoints = None,
    fields: options.Fields = None,
    instance: Annotated[str | None, Option(metavar="NAME", help="By default the dispatcher's.")] = None,
    kbatch: Annotated[int | None, Option(help="By default the dispatcher's, or 1 for another instance.")] = None,
    verify: Annotated[bool, Option("--verify", help="Check every element; a wrong one exits with 1.")] = False,
    init: Annotated[Init, Option(help="Small integers must give an exact result.")] = Init.decimal,
    repeat: Annotated[int, Option(min=1, max=10_000, help="Samples to time; the median counts.")] = 20,
    listing: Annotated[bool, Option("--list", help="Only list the instances, and why any cannot run.")] = False,
    table: options.ServeFrom = None,
    device_name: options.RunOn = None,
) -> None:
    """Run one problem, and print its speed."""
    from gemmtune.kernels.cuda import devices
    from gemmtune.kernels.dispatch import dispatcher
    from gemmtune.tuner.measure import trial

    (key,) = keys_for([(n, k)], None, op, options.key_fields(dtype, group_size, zero_points, fields))
    problem, device = Problem(key, m), devices.find_device(device_name)
    if listing:
        reasons = trial.reasons(key, devices.describe(device))
        for name in sorted(reasons, key=lambda name: reasons[name] is not None):
            print(name if reasons[name] is None else f"{name} cannot run: {reasons[name]}")
        return
    dispatcher.load_table(table)
    config = trial.choose(problem, devices.describe(device), instance, kbatch)
    result = trial.run(problem, config, device, init is Init.integer, repeat)
    print(f"{problem} on {devices.describe(device).name}: {config}")
    rates = f"{key.flops(m) / result.time_us / 1e6:.4g} TFlops, {key.traffic_bytes(m) / result.time_us / 1e3:.4g} GB/s"
    print(f"Perf: {result.time_us / 1e3:.4g} ms, {rates}")
    if verify:
        verdict = "passed" if result.error <= 1 else "FAILED"
        print(f"Verification {verdict}: the worst error is {result.error:.3g} times the tolerance")
        raise Exit(int(result.error > 1))
