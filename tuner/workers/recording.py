"""The worker that stores what another one measures."""

import collections
import time
from collections.abc import Callable, Collection, Sequence

from gemmtune.db import store
from gemmtune.db.measurement import Measurement, Stage
from gemmtune.db.rules import Deny
from gemmtune.db.run import Run
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.tuner.measure.worker import Worker

SAVE_INTERVAL_S = 2


class RecordingWorker:
    """Also spares the device any config that is denied, or that has failed on the same key in any run.

    What the `resumed` runs screened before they were killed is not screened again.
    """

    def __init__(self, worker: Worker, run: Run, retry_failed: bool = False, resumed: Collection[str] = ()) -> None:
        self._worker, self._run, self._retry_failed, self._resumed = worker, run, retry_failed, resumed
        self._rules = store.rules(run.database).of_kind(Deny)
        self._screened: dict[Key, dict[tuple[int, Config], Measurement]] = {}
        self.environment, self.prepare, self.verify = worker.environment, worker.prepare, worker.verify
        self.seconds: dict[Stage, float] = collections.defaultdict(float)
        self.failures: list[Measurement] = []
        self._failed: dict[Key, set[tuple[Config, str]]] = {}
        self._unsaved: list[Measurement] = []
        self._last_save = time.monotonic()

    def screen(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        earlier = self._screened_on(problem.key)
        new = [config for config in configs if (problem.m, config) not in earlier]
        results = {each.config: each for each in self._measure("screen", self._worker.screen, problem, new)}
        return [results.get(config) or earlier[problem.m, config] for config in configs]

    def race(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        return self._measure("race", self._worker.race, problem, configs)

    def audit(self, problem: Problem[Key], configs: Sequence[Config]) -> list[Measurement]:
        return self._measure("audit", self._worker.audit, problem, configs)

    def is_denied(self, key: Key, config: Config) -> bool:
        return bool(self._rules.on(key, self.environment.device).denial(config))

    def has_failed(self, key: Key, config: Config) -> bool:
        return (config, catalog.source_hash(key, config)) in self._failed_on(key)

    def save(self) -> None:
        unsaved, self._unsaved, self._last_save = self._unsaved, [], time.monotonic()
        if unsaved:
            self._run.record(self.environment, unsaved)

    def _is_skipped(self, key: Key, config: Config) -> bool:
        return self.is_denied(key, config) or self.has_failed(key, config)

    def _measure(
        self,
        stage: Stage,
        measure: Callable[[Problem[Key], Sequence[Config]], list[Measurement]],
        problem: Problem[Key],
        configs: Sequence[Config],
    ) -> list[Measurement]:
        failed, start = self._failed_on(problem.key), time.monotonic()
        sources = {config: catalog.source_hash(problem.key, config) for config in configs}
        wanted = [config for config in configs if not self._is_skipped(problem.key, config)]
        results = {each.config: each for each in measure(problem, wanted)} if wanted else {}
        self.seconds[stage] += time.monotonic() - start

        failures = [each for each in results.values() if each.failure]
        failed.update((each.config, sources[each.config]) for each in failures)
        self.failures += failures
        self._unsaved += results.values()
        if failures or time.monotonic() - self._last_save > SAVE_INTERVAL_S:
            self.save()
        skipped = "it is denied, or failed before and --retry-failed was not given"
        return [results.get(c) or Measurement(problem, c, sources[c], stage, failure=skipped) for c in configs]

    def _screened_on(self, key: Key) -> dict[tuple[int, Config], Measurement]:
        if key not in self._screened:
            found = store.screenings(self._run.database, self.environment, key, self._resumed) if self._resumed else ()
            self._screened[key] = {
                (each.problem.m, each.config): each
                for each in found
                if each.config.instance in catalog.instances(key) and not self._is_skipped(key, each.config)
                if each.source == catalog.source_hash(key, each.config)
            }
        return self._screened[key]

    def _failed_on(self, key: Key) -> set[tuple[Config, str]]:
        if key not in self._failed:
            retry, database = self._retry_failed, self._run.database
            self._failed[key] = set() if retry else store.standing_failures(database, self.environment, key)
        return self._failed[key]
