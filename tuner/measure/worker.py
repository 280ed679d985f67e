"""The seam between the tuner and a device. Everything that crosses it is a plain value."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from gemmtune.db.measurement import Measurement, Stage
from gemmtune.kernels.problem import Config, Environment, Key, Problem


class Worker(Protocol):
    @property
    def environment(self) -> Environment: ...

    def prepare(self, key: Key, configs: Iterable[Config]) -> None:
        """Starts compiling these in the background, in this order."""

    def screen(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        """Checks every element of each config's result, and briefly times those that are right."""

    def race(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        """Checks the configs and times them in shuffled rounds. Sample i of each comes from the same round."""

    def audit(self, problem: Problem[Key], config: Config) -> Measurement:
        """Checks that a config is exact on small integers, and gives equal bits when repeated."""


class RecordingWorker:
    """Keeps every measurement that another worker makes until it is taken, and adds up the time of each stage."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._kept: list[Measurement] = []
        self.seconds: dict[Stage, float] = {"screen": 0, "race": 0, "audit": 0}
        self.environment = worker.environment
        self.prepare = worker.prepare

    def screen(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        return self._keep("screen", lambda: self._worker.screen(problem, configs))

    def race(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        return self._keep("race", lambda: self._worker.race(problem, configs))

    def audit(self, problem: Problem[Key], config: Config) -> Measurement:
        return self._keep("audit", lambda: [self._worker.audit(problem, config)])[0]

    def take(self) -> list[Measurement]:
        taken, self._kept = self._kept, []
        return taken

    def _keep(self, stage: Stage, measure: Callable[[], list[Measurement]]) -> list[Measurement]:
        start = time.monotonic()
        measurements = measure()
        self.seconds[stage] += time.monotonic() - start
        self._kept += measurements
        return measurements
