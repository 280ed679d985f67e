"""Workers that need no GPU."""

import random

from gemmtune.db.measurement import Measurement
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.cost import CostModel, Launches
from tests.samples import environment


class FakeWorker:
    """Takes its times from a function, and adds noise. A time of None stands for a wrong result."""

    def __init__(self, time_us, noise=0.0, seed=0, environment=environment(), fails_audit=()):  # noqa: B008
        self.environment, self.screened = environment, []
        self._time_us, self._noise, self._chance, self._fails_audit = time_us, noise, random.Random(seed), fails_audit

    def prepare(self, key, configs, m=None):
        pass

    def screen(self, problem, configs):
        self.screened += ((problem, config) for config in configs)
        return [self._measure(problem, config, "screen", 2) for config in configs]

    def race(self, problem, configs):
        return [self._measure(problem, config, "race", 8) for config in configs]

    def audit(self, problem, configs):
        failures = ["inexact" if config in self._fails_audit else None for config in configs]
        return [Measurement(problem, c, "", "audit", failure=f) for c, f in zip(configs, failures, strict=True)]

    def _measure(self, problem, config, stage, count):
        if (true := self._time_us(problem, config)) is None:
            return Measurement(problem, config, "", stage, failure="wrong result")
        samples = tuple(true * self._chance.lognormvariate(0, self._noise) for _ in range(count))
        return Measurement(problem, config, "", stage, samples, anchor_us=1.0, error=0.1)


def modelled(problem, config, model=CostModel()):  # noqa: B008
    """An imaginary H100 that obeys the unfitted cost model."""
    device = environment().device
    footprint = catalog.instances(problem.key)[config.instance].footprint(problem, config.kbatch, device)
    return float(model.time_us(Launches.stack([Launches.row(problem, device, footprint)]))[0])
