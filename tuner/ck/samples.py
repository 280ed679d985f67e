"""Turns ckProfiler's results into measurements, less those that must not compete."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from gemmtune.db.measurement import Measurement
from gemmtune.kernels.core.problem import Config, Environment
from gemmtune.tuner.ck.listing import identify
from gemmtune.tuner.ck.log import Invocation
from gemmtune.tuner.ck.machine import Machine

WRONG = "ckProfiler's verification found incorrect results"
_UNKNOWN_SOURCE = ""  # A log does not say which source its ckProfiler was built from.


@dataclass(frozen=True)
class Sample:
    """What one run of ckProfiler measured."""

    environment: Environment
    measurements: Sequence[Measurement]


def sample(invocation: Invocation, machine: Machine) -> Sample:
    problem, listed = invocation.problem, identify(invocation.type_strings)
    times: dict[Config, list[float]] = {}  # An instance that is listed twice has two.
    wrong: dict[Config, None] = {}
    for result in invocation.results:
        if (instance := listed[result.position]) is None:
            continue
        config, time_us = Config(instance.name, result.kbatch), float(f"{1000 * result.time_ms:.6g}")
        if reason := instance.why_not(problem.key, result.kbatch):
            warnings.warn(f"{problem.key}: a result of KBatch {result.kbatch} is left out: {reason}", stacklevel=1)
        elif result.is_wrong:
            wrong[config] = None
        elif 0 < time_us < math.inf:
            times.setdefault(config, []).append(time_us)
        else:  # Some builds subtract a fixed time from each iteration.
            warnings.warn(f"{problem}: a time that is not a positive number is left out", stacklevel=1)
    timed = (Measurement(problem, config, _UNKNOWN_SOURCE, "screen", tuple(us)) for config, us in times.items())
    failed = (Measurement(problem, config, _UNKNOWN_SOURCE, "screen", failure=WRONG) for config in wrong)
    return Sample(_environment(invocation, machine), [*(each for each in timed if each.config not in wrong), *failed])


def _environment(invocation: Invocation, machine: Machine) -> Environment:
    """Rotation changes what is timed, and the iterations cap it, so times compare only where both are equal."""
    rotation = f"{invocation.rotating_bytes >> 20} MiB rotating" if invocation.rotating_bytes else "no rotation"
    build = f"ckProfiler ({len(invocation.type_strings)} instances, {invocation.iterations} iterations, {rotation})"
    return Environment(machine.device, machine.driver, build, torch="none")
