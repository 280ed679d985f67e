"""The seam between the tuner and a device. Everything that crosses it is a plain value."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from gemmtune.db.measurement import Measurement
from gemmtune.kernels.problem import Config, Environment, Key, Problem


class Worker(Protocol):
    @property
    def environment(self) -> Environment: ...

    def prepare(self, key: Key, configs: Iterable[Config]) -> None:
        """Starts compiling these in the background, in this order."""

    def screen(self, problem: Problem[Key], config: Config) -> Measurement:
        """Checks every element of a config's result, and times it briefly if it is right."""

    def race(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        """Checks the configs and times them in shuffled rounds. Sample i of each comes from the same round."""

    def audit(self, problem: Problem[Key], config: Config) -> Measurement:
        """Checks that a config is exact on small integers, and gives equal bits when repeated."""


class RecordingWorker:
    """Keeps every measurement that another worker makes, until it is taken."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._kept: list[Measurement] = []
        self.environment = worker.environment
        self.prepare = worker.prepare

    def screen(self, problem: Problem[Key], config: Config) -> Measurement:
        return self._keep([self._worker.screen(problem, config)])[0]

    def race(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        return self._keep(self._worker.race(problem, configs))

    def audit(self, problem: Problem[Key], config: Config) -> Measurement:
        return self._keep([self._worker.audit(problem, config)])[0]

    def take(self) -> list[Measurement]:
        taken, self._kept = self._kept, []
        return taken

    def _keep(self, measurements: list[Measurement]) -> list[Measurement]:
        self._kept += measurements
        return measurements
