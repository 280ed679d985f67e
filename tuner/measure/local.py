"""The worker that runs kernels in this process."""

import functools
import itertools
import statistics
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Self

import torch

from gemmtune.db.measurement import Measurement, Stage
from gemmtune.kernels.core.errors import CompileError
from gemmtune.kernels.core.keys import registry
from gemmtune.kernels.core.keys.tunable import TunableKey
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.core.table import Entry, Table
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.ops.tunable import loading
from gemmtune.tuner.measure import timer, verification, workloads
from gemmtune.tuner.measure.timer import Batch
from gemmtune.tuner.measure.worker import Verdict
from gemmtune.tuner.measure.workload import Call, Case, Workload


class LocalWorker:
    def __init__(
        self,
        device: torch.device | None = None,
        key_types: Iterable[type[Key]] = (),
        kernels: Iterable[loading.Origin | bytes] = (),
    ) -> None:
        """`key_types` and `kernels` are those that the parent process has registered and loaded."""
        for key_type in key_types:
            registry.register(key_type)
        device = devices.find_device(device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        for origin in kernels:
            loading.load_in_worker(origin)
        self.environment = devices.environment(device)
        self._device, self._timer = device, timer.for_device(device)
        self._pool = catalog.compile_pool()
        self._builds: dict[tuple[str, Key], Future[None]] = {}
        self._operands: _Operands | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def prepare(self, key: Key, configs: Sequence[Config], m: int | None = None) -> None:
        for name in (config.instance for config in configs):
            if (name, key) not in self._builds:
                build = catalog.instances(key)[name].compile
                self._builds[name, key] = self._pool.submit(build, key, self.environment.device)
        if m is not None and key.operation == TunableKey.operation:
            self._load(key).random.compile_ahead(m, configs)

    def screen(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        checks, batches = self._check_all(problem, configs, "screen")
        count = self._timer.samples_for(problem).screen
        order = [index for index in range(len(batches)) for _ in range(count)]
        samples = iter(self._timer.time(batches, order))
        return [_timed(check, itertools.islice(samples, count)) for check in checks]

    def race(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        checks, batches = self._check_all(problem, configs, "race")
        workload = self._load(problem.key).random
        baseline = workload.baseline(problem.m)
        baseline(workload.weights)
        baseline_batch, rounds = self._batch(problem, baseline), self._timer.samples_for(problem).race
        baselines, *rest = timer.interleave(
            self._timer, [baseline_batch[: len(baseline_batch) // 2 + 1], *batches], rounds
        )
        samples, baseline_us = iter(timer.undisturbed(baselines, rest)), round(statistics.median(baselines), 3)
        return [
            replace(each if each.failure else _timed(each, next(samples)), anchor_us=baseline_us) for each in checks
        ]

    def audit(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        return [self._audit(problem, config) for config in configs]

    def verify(self, entry: Entry) -> list[Verdict]:
        self._operands = None  # Makes room.
        return list(verification.verify(Table([entry]), self._device))

    def _audit(self, problem: Problem[Key], config: Config) -> Measurement:
        operands = self._load(problem.key)
        checked = self._check(problem, config, "audit", operands.exact)
        if checked.failure:
            return checked
        case = operands.random.case(problem.m)
        repeats = verification.is_repeatable(case, self._bind(problem, config, case), operands.random.weights)
        return checked if repeats else replace(checked, failure="equal calls give different bits")

    def _load(self, key: Key) -> "_Operands":
        if self._operands is None or self._operands.key != key:
            self._operands = _Operands(key, self._device, self._timer)
        return self._operands

    def _bind(self, problem: Problem[Key], config: Config, case: Case) -> Call:
        self.prepare(problem.key, [config])
        self._builds[config.instance, problem.key].result()
        return case.direct(config)

    def _check(self, problem: Problem[Key], config: Config, stage: Stage, workload: Workload) -> Measurement:
        blank = Measurement(problem, config, catalog.source_hash(problem.key, config), stage)
        case = workload.case(problem.m)
        try:
            self._bind(problem, config, case)(workload.weights)
        except CompileError as error:
            return replace(blank, failure=str(error))
        share = case.error()
        return replace(
            blank, error=share, failure=f"wrong result: {share:.3g} times the tolerance" if share > 1 else None
        )

    def _check_all(
        self, problem: Problem[Key], configs: Sequence[Config], stage: Stage
    ) -> tuple[list[Measurement], list[Batch]]:
        """Each config's check, and a batch to time for each that passed."""
        # One config alone may be suspected of a crash, and must run just as it is served.
        self.prepare(problem.key, configs, problem.m if len(configs) > 1 else None)
        operands, checks = self._load(problem.key), []
        for config in configs:
            if stage == "screen" or (problem.m, config) not in operands.checks:
                operands.checks[problem.m, config] = self._check(problem, config, stage, operands.random)
            checks.append(replace(operands.checks[problem.m, config], stage=stage))
        case = operands.random.case(problem.m)
        return checks, [self._batch(problem, self._bind(problem, c.config, case)) for c in checks if not c.failure]

    def _batch(self, problem: Problem[Key], call: Call) -> Batch:
        turns = timer.turns(self._load(problem.key).copies, self._timer.calls_for(problem))
        return [functools.partial(call, copy, turn) for copy, turn in turns]


class _Operands:
    """One key's tensors. They are made on first use, when the last key's have been freed."""

    def __init__(self, key: Key, device: torch.device, clock: timer.Timer) -> None:
        self.key, self._device, self._timer = key, device, clock
        self.checks: dict[tuple[int, Config], Measurement] = {}

    @functools.cached_property
    def random(self) -> Workload:
        return workloads.workload(self.key, self._device, False)

    @functools.cached_property
    def exact(self) -> Workload:
        return workloads.workload(self.key, self._device, True)

    @functools.cached_property
    def copies(self) -> list[torch.Tensor]:
        weights, most_calls = self.random.weights, self._timer.calls_for(Problem(self.key, 1))
        return [weights.clone() for _ in range(timer.copies_needed(self._timer, weights.nbytes, most_calls))]


def _timed(check: Measurement, samples: Iterable[float]) -> Measurement:
    """A failed check leaves its samples unread."""
    return check if check.failure else replace(check, samples_us=tuple(round(sample, 3) for sample in samples))
