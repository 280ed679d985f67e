"""Tunes one key: search, race, and fit the rows."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from gemmtune.kernels import catalog
from gemmtune.kernels.dispatch import Dispatcher
from gemmtune.kernels.fallback import fallbacks
from gemmtune.kernels.problem import Config, Key, Problem
from gemmtune.kernels.table import Entry, Row
from gemmtune.tuner import ranges
from gemmtune.tuner.measure.worker import Worker
from gemmtune.tuner.search.ranker import Ranker
from gemmtune.tuner.search.screening import Screening, Strategy
from gemmtune.tuner.selection import Finalists, Judge, Winner

CHALLENGERS = 4
SEARCH_SHARE = 0.6  # of a key's time, and of its progress


@dataclass(frozen=True)
class Tuner:
    worker: Worker
    strategy: Strategy
    ranker: Ranker | None
    # What serves a problem that the user has not tuned. It always races, so that tuning cannot do worse.
    defaults: Dispatcher

    def tune(
        self,
        key: Key,
        ms: Sequence[int],
        previous: Entry | None = None,
        seconds: float = math.inf,
        report: Callable[[float], None] = lambda share_done: None,
    ) -> Entry:
        """Whatever `ms` and `seconds` leave out keeps its previous row, or else gets the default."""
        start, problems = time.monotonic(), [Problem(key, m) for m in ms]
        screening = Screening(problems, self.worker, self.strategy, self.ranker)
        for count, _ in enumerate(screening.run(), 1):
            report(SEARCH_SHARE * min(1, count / screening.planned))
            if time.monotonic() - start > SEARCH_SHARE * seconds:
                break

        entrants = [self._finalists(each, screening.fastest(each, CHALLENGERS), previous) for each in problems]
        self.worker.prepare(key, (config for finalists in entrants for config in finalists))
        judge, winners = Judge(self.worker), list[Winner]()
        for problem, finalists in zip(problems, entrants, strict=True):
            winners.append(judge.choose(problem, replace(finalists, neighbour=winners[-1].config if winners else None)))
            report(SEARCH_SHARE + (1 - SEARCH_SHARE) * len(winners) / len(problems))
            if time.monotonic() - start > seconds:
                break

        tuned = ranges.winners_rows(key, winners, self.worker, previous)
        rows = ranges.overlay(self._default_rows(key), self._kept_rows(previous) if previous else (), tuned)
        return Entry(self.worker.environment, key, rows)

    def _finalists(self, problem: Problem[Key], fastest: list[Config], previous: Entry | None) -> Finalists:
        device, key = self.worker.environment.device, problem.key
        fallback, row = fallbacks(problem, device, self.strategy.family)[0], previous and previous.row(problem.m)
        known = [self.defaults.resolve(problem, device), *([row.config] if row else [])]
        known = [config for config in known if self._competes(config, key)]
        is_incumbent = previous and row and row.config in known and self._still_holds(previous, row)
        return Finalists([*fastest, *known], fallback, row.config if row and is_incumbent else None)

    def _competes(self, config: Config, key: Key) -> bool:
        device = self.worker.environment.device
        field = catalog.competitors(key, device, self.strategy.family)
        return not catalog.why_not(config, key, device) and catalog.instances(key.op)[config.instance] in field

    def _still_holds(self, previous: Entry, row: Row) -> bool:
        """Whether a row was measured, in this environment and on this source."""
        source = catalog.instances(previous.key.op)[row.config.instance].source_hash()
        return bool(row.timing) and (previous.environment, row.source) == (self.worker.environment, source)

    def _kept_rows(self, previous: Entry) -> list[Row]:
        """A stale row keeps its config, still the best guess, and loses its times."""
        key, device = previous.key, self.worker.environment.device
        runnable = (row for row in previous.rows if not catalog.why_not(row.config, key, device))
        return [
            row if self._still_holds(previous, row) else ranges.make_row(key, row.m_min, row.m_max, row.config)
            for row in runnable
        ]

    def _default_rows(self, key: Key) -> list[Row]:
        device = self.worker.environment.device
        tops = sorted(self.defaults.breakpoints(key, device))
        return [
            ranges.make_row(key, below + 1, top, self.defaults.resolve(Problem(key, below + 1), device))
            for below, top in zip([0, *tops], [*tops, None], strict=True)
        ]
