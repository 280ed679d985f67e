"""Runs one config on one problem, in this process and without a database."""

import functools
import statistics
from dataclasses import dataclass

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.cuda.devices import describe
from gemmtune.kernels.dispatch import catalog, dispatcher
from gemmtune.tuner.measure import timer, workloads


@dataclass(frozen=True)
class Trial:
    time_us: float  # the median sample
    error: float  # the worst element's, as a share of its tolerance


def choose(problem: Problem[Key], device: Device, instance: str | None, kbatch: int | None) -> Config:
    """The dispatcher gives what is left out. An instance and its KBatch go together, so another gets its least."""
    served = dispatcher.current.resolve(problem, device)
    if instance in (None, served.instance):
        return Config(served.instance, served.kbatch if kbatch is None else kbatch)
    named = catalog.instances(problem.key).get(instance or "")
    return Config(instance or "", (named.kbatches[0] if named else 1) if kbatch is None else kbatch)


def reasons(key: Key, device: Device) -> dict[str, str | None]:
    """Every instance of the key's operation, and why it cannot run, if so."""
    instances = catalog.instances(key).items()
    return {name: catalog.why_not(Config(name, each.kbatches[0]), key, device) for name, each in instances}


def run(problem: Problem[Key], config: Config, device: torch.device, exact: bool, samples: int) -> Trial:
    """Timed as the tuner does, on cold weights."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if reason := catalog.why_not(config, problem.key, describe(device)):
        raise InputError(f"{config} cannot run {problem.key}: {reason}")
    workload, clock = (
        workloads.workload(problem.key, device, exact),
        timer.for_device(device),
    )
    case, calls = workload.case(problem.m), clock.calls_for(problem)
    call = case.direct(config)
    call(workload.weights)
    error = case.error()
    copies = [workload.weights.clone() for _ in range(timer.copies_needed(clock, workload.weights.nbytes, calls))]
    batch = [functools.partial(call, *each) for each in timer.turns(copies, calls)]
    return Trial(statistics.median(clock.time([batch], [0] * samples)), error)
