"""Keeps a worker going through faults, and blames each on the right config."""

import collections
import contextlib
import logging
import threading
from collections.abc import Sequence
from typing import Any

from gemmtune.db.measurement import Measurement, Stage
from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.problem import Config, Environment, Key, Problem
from gemmtune.kernels.core.table import Entry
from gemmtune.kernels.dispatch import catalog
from gemmtune.tuner.measure.worker import Verdict
from gemmtune.tuner.workers.link import DeviceBusy, DeviceUnavailable, Fault, Link, WorkerGone

log = logging.getLogger("gemmtune")
DEADLINE_S = 120.0
MAX_RESTARTS = 3  # for the wrong results of one key
BUSY_PAUSES_S = (1, 10)
# A call may run each config this often, on hardware this slow, before it counts as hung.
RUNS, SLOWEST_GPU_FLOPS, SLOWEST_CPU_FLOPS = 12, 2e12, 1e10


class Supervisor:
    """A config is blamed only if it fails alone, in a fresh worker, where the same work without it succeeds."""

    def __init__(self, link: Link, deadline_s: float = DEADLINE_S) -> None:
        self._link, self._deadline_s = link, deadline_s
        self._closed = threading.Event()
        self._wrong: collections.Counter[Key] = collections.Counter()  # configs that were wrong in a fresh worker
        self._right: dict[Key, Config] = {}
        self.start = link.start

    @property
    def environment(self) -> Environment:
        return self._link.environment

    def close(self) -> None:
        """For good. A call in another thread then raises WorkerGone."""
        self._closed.set()
        self._link.stop()

    def prepare(self, key: Key, configs: Sequence[Config], m: int | None = None) -> None:
        with contextlib.suppress(Fault):  # It only saves time.
            self._call("prepare", key, configs, m)

    def screen(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        return self._each("screen", problem, configs)

    def audit(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        return self._each("audit", problem, configs)

    def race(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        with contextlib.suppress(Fault):
            results = self._measure("race", problem, configs)
            if not any(map(_is_suspect, results)):
                return results
        alone = (self._alone("race", problem, config) for config in configs)
        failed = {each.config: each for each in alone if each.failure}
        try:
            rest = iter(self._measure("race", problem, [config for config in configs if config not in failed]))
        except Fault as fault:
            raise TuningError(f"the race at {problem} fails, though each config runs alone: {fault}") from None
        return [failed.get(config) or next(rest) for config in configs]

    def verify(self, entry: Entry) -> list[Verdict]:
        flops = sum(entry.key.flops(row.m_max or 2 * row.m_min) for row in entry.rows)
        with contextlib.suppress(Fault):
            return list(self._call("verify", entry, flops=flops))
        try:
            return list(self._call("verify", entry, flops=flops))
        except Fault as fault:
            raise TuningError(f"verifying {entry.key} fails in a fresh worker too: {fault}") from None

    def _each(self, stage: Stage, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        try:
            results = self._measure(stage, problem, configs)
        except Fault:
            return [self._alone(stage, problem, config) for config in configs]
        if stage == "screen":
            self._right.update((problem.key, each.config) for each in results if not each.failure)
        at = next((at for at, each in enumerate(results) if _is_suspect(each)), None)
        if at is None or (stage == "screen" and self._is_believed(problem)):
            return results
        # One at a time, since a restart may import all of vLLM, and after a few the rest are believed.
        retried, rest = self._afresh(stage, problem, configs[at]), configs[at + 1 :]
        return [*results[:at], retried, *(self._each(stage, problem, rest) if rest else ())]

    def _is_believed(self, problem: Problem[Key]) -> bool:
        """Some spaces are full of wrong configs. Once that is plain, a right one that stays right spares a restart."""
        if self._wrong[problem.key] < MAX_RESTARTS:
            return False
        with contextlib.suppress(Fault):
            control = [self._right[problem.key]] if problem.key in self._right else []
            return not any(each.failure for each in self._measure("screen", problem, control))
        return False

    def _alone(self, stage: Stage, problem: Problem[Key], config: Config) -> Measurement:
        with contextlib.suppress(Fault):
            if not _is_suspect(result := self._measure(stage, problem, [config])[0]):
                return result
        return self._afresh(stage, problem, config)

    def _afresh(self, stage: Stage, problem: Problem[Key], config: Config) -> Measurement:
        """What came before cannot be the cause here: an earlier kernel may have corrupted memory."""
        self._link.stop()
        try:
            result = self._measure(stage, problem, [config])[0]
            self._wrong[problem.key] += _is_suspect(result)
            return result
        except Fault as fault:
            failure = str(fault)
        try:
            self._measure("race", problem, [])
        except Fault as fault:
            raise TuningError(f"the worker fails at {problem} before it runs any candidate: {fault}") from None
        return Measurement(problem, config, catalog.source_hash(problem.key, config), stage, failure=failure)

    def _measure(self, stage: Stage, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        return list(self._call(stage, problem, configs, flops=problem.key.flops(problem.m) * (len(configs) + 1)))

    def _call(self, method: str, *arguments: object, flops: int = 0) -> Any:
        """After a Fault, the next call gets a fresh worker."""
        speed = SLOWEST_CPU_FLOPS if self.environment.device.arch == "cpu" else SLOWEST_GPU_FLOPS
        pauses = list(BUSY_PAUSES_S)
        while not self._closed.is_set():
            try:
                return self._link.call(method, arguments, self._deadline_s + RUNS * flops / speed)
            except Fault as fault:
                self._link.stop()
                if not self._closed.is_set():
                    log.warning("The worker restarts, after this fault in %s: %s", method, fault)
                if not isinstance(fault, DeviceBusy):
                    raise
                if not pauses:
                    raise DeviceUnavailable(f"{self.environment.device.name} is full or busy: {fault}") from None
                self._closed.wait(pauses.pop(0))
        raise WorkerGone("the worker was closed", on_purpose=True)


def _is_suspect(result: Measurement) -> bool:
    """Whether it ran and was wrong. A config that the compiler rejects never runs, so no other can be the cause."""
    return result.failure is not None and result.error is not None
