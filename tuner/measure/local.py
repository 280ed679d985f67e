"""The worker that runs kernels in this process."""

import functools
import statistics
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Self

import torch

from gemmtune.db.measurement import Measurement, Stage
from gemmtune.kernels import catalog, devices, registry
from gemmtune.kernels.errors import CompileError
from gemmtune.kernels.operation import Call, Case, Workload
from gemmtune.kernels.problem import Config, Key, Problem
from gemmtune.tuner.measure import stopwatch
from gemmtune.tuner.measure.stopwatch import Batch

SCREEN_SAMPLES, RACE_ROUNDS = 2, 8
BUSY_ANCHOR = 1.25  # A round whose anchor takes this many times its median had company on the device.


class LocalWorker:
    def __init__(self, where: torch.device) -> None:
        self.environment = devices.environment(where)
        self._where, self._stopwatch = where, stopwatch.for_device(where)
        self._pool = catalog.compile_pool()
        self._builds: dict[tuple[str, Key], Future[None]] = {}
        self._operands: _Operands | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def prepare(self, key: Key, configs: Iterable[Config]) -> None:
        for name in (config.instance for config in configs):
            if (name, key) not in self._builds:
                build = catalog.instances(key.op)[name].compile
                self._builds[name, key] = self._pool.submit(build, key, self.environment.device)

    def screen(self, problem: Problem[Key], config: Config) -> Measurement:
        case = self._load(problem.key).random.case(problem.m)
        checked, call = self._check(problem, config, "screen", case)
        if call is None:
            return checked
        samples = self._stopwatch.time([self._batch(problem, call)], [0] * SCREEN_SAMPLES)
        return replace(checked, samples_us=_rounded(samples))

    def race(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        workload = self._load(problem.key).random
        self.prepare(problem.key, configs)
        checks = [self._check(problem, config, "race", workload.case(problem.m))[0] for config in configs]
        runners = [check.config for check in checks if not check.failure]
        case, anchor = workload.case(problem.m), workload.anchor(problem.m)
        anchor(workload.weights)
        calls = [anchor, *(self._bind(problem, config, case) for config in runners)]
        anchors, *samples = stopwatch.interleave(self._stopwatch, [self._batch(problem, c) for c in calls], RACE_ROUNDS)
        anchor_us = round(statistics.median(anchors), 3)
        quiet = [index for index, sample in enumerate(anchors) if sample <= anchor_us * BUSY_ANCHOR]
        times = {config: _rounded(own[i] for i in quiet) for config, own in zip(runners, samples, strict=True)}
        return [replace(check, samples_us=times.get(check.config, ()), anchor_us=anchor_us) for check in checks]

    def audit(self, problem: Problem[Key], config: Config) -> Measurement:
        operands = self._load(problem.key)
        checked, _ = self._check(problem, config, "audit", operands.exact.case(problem.m), operands.exact)
        case = operands.random.case(problem.m)
        if not checked.failure and not is_repeatable(case, self._bind(problem, config, case), operands.random.weights):
            return replace(checked, failure="equal calls give different bits")
        return checked

    def _load(self, key: Key) -> "_Operands":
        if self._operands is None or self._operands.key != key:
            self._operands = _Operands(key, self._where, self._stopwatch)
        return self._operands

    def _bind(self, problem: Problem[Key], config: Config, case: Case) -> Call:
        self.prepare(problem.key, [config])
        self._builds[config.instance, problem.key].result()
        return case.direct(catalog.instances(problem.key.op)[config.instance].bind(problem, config.kbatch, self._where))

    def _check(
        self, problem: Problem[Key], config: Config, stage: Stage, case: Case, workload: Workload | None = None
    ) -> tuple[Measurement, Call | None]:
        """Runs a config once. Returns its call too, if the result is right."""
        blank = Measurement(problem, config, catalog.instances(problem.key.op)[config.instance].source_hash(), stage)
        try:
            call = self._bind(problem, config, case)
            call((workload or self._load(problem.key).random).weights)
        except CompileError as error:
            return replace(blank, failure=str(error)), None
        share = case.error()
        if share > 1:
            return replace(blank, error=share, failure=f"wrong result: {share:.3g} times the tolerance"), None
        return replace(blank, error=share), call

    def _batch(self, problem: Problem[Key], call: Call) -> Batch:
        calls = [functools.partial(call, copy) for copy in self._load(problem.key).copies]
        return stopwatch.cycle(calls, self._stopwatch.calls_for(problem))


def is_repeatable(case: Case, call: Call, weights: torch.Tensor) -> bool:
    """Whether three calls into one dirty output give equal bits."""
    call(weights)
    first = case.out.clone()
    for _ in range(2):
        call(weights)
        if not torch.equal(case.out, first):
            return False
    return True


class _Operands:
    """One key's tensors. They are made on first use, when the last key's have been freed."""

    def __init__(self, key: Key, where: torch.device, watch: stopwatch.Stopwatch) -> None:
        self.key, self._where, self._stopwatch = key, where, watch

    @functools.cached_property
    def random(self) -> Workload:
        return registry.operation(self.key.op).workload(self.key, self._where, False)

    @functools.cached_property
    def exact(self) -> Workload:
        return registry.operation(self.key.op).workload(self.key, self._where, True)

    @functools.cached_property
    def copies(self) -> list[torch.Tensor]:
        weights, most_calls = self.random.weights, self._stopwatch.calls_for(Problem(self.key, 1))
        return [weights.clone() for _ in range(stopwatch.copies_needed(self._stopwatch, weights.nbytes, most_calls))]


def _rounded(samples: Iterable[float]) -> tuple[float, ...]:
    return tuple(round(sample, 3) for sample in samples)
