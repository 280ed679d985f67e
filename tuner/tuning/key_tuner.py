"""Tunes one key: search, race, and fit the rows."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.problem import Config, Environment, Key, Problem
from gemmtune.kernels.core.table import Entry, Row
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.kernels.dispatch.fallback import fallbacks
from gemmtune.tuner.measure.worker import Worker
from gemmtune.tuner.search.ranker import Ranker
from gemmtune.tuner.search.screening import Screening, Strategy
from gemmtune.tuner.selection import ranges
from gemmtune.tuner.selection.race import Finalists, Selector, Winner

CHALLENGERS = 4
SEARCH_SHARE = 0.6  # of a key's time, and of its progress


@dataclass(frozen=True)
class KeyTuner:
    worker: Worker
    strategy: Strategy
    ranker: Ranker | None
    # What serves a problem that the user has not tuned. It always races, so that tuning cannot do worse.
    defaults: Dispatcher
    has_failed: Callable[[Key, Config], bool] = lambda key, config: False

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
        self.worker.prepare(key, [config for finalists in entrants for config in finalists])
        selector, winners = Selector(self.worker), list[Winner]()
        for problem, finalists in zip(problems, entrants, strict=True):
            winners.append(
                selector.choose(problem, replace(finalists, neighbour=winners[-1].config if winners else None))
            )
            report(SEARCH_SHARE + (1 - SEARCH_SHARE) * len(winners) / len(problems))
            if time.monotonic() - start > seconds:
                break

        tuned = ranges.winners_rows(key, winners, self.worker, previous)
        rows = ranges.overlay(self._default_rows(key), self._kept_rows(previous) if previous else (), tuned)
        return Entry(self.worker.environment, key, ranges.overlay(rows, self._stand_ins(key, rows)))

    def _finalists(self, problem: Problem[Key], fastest: list[Config], previous: Entry | None) -> Finalists:
        device, key = self.worker.environment.device, problem.key
        fallback, row = fallbacks(problem, device, self.strategy.family)[0], previous and previous.row(problem.m)
        known = [self.defaults.resolve(problem, device), *([row.config] if row else [])]
        known = [config for config in known if self._competes(config, key)]
        is_incumbent = (
            previous and row and row.config in known and not why_stale(previous, row, self.worker.environment)
        )
        return Finalists([*fastest, *known], fallback, row.config if row and is_incumbent else None)

    def _competes(self, config: Config, key: Key) -> bool:
        device = self.worker.environment.device
        field = catalog.competitors(key, device, self.strategy.family)
        return not catalog.why_not(config, key, device) and catalog.instances(key)[config.instance] in field

    def _kept_rows(self, previous: Entry) -> list[Row]:
        """A stale row keeps its config, still the best guess, and loses its times."""
        key, device = previous.key, self.worker.environment.device
        runnable = (row for row in previous.rows if not catalog.why_not(row.config, key, device))
        return [
            row
            if not why_stale(previous, row, self.worker.environment)
            else ranges.make_row(key, row.m_min, row.m_max, row.config)
            for row in runnable
        ]

    def _stand_ins(self, key: Key, rows: Sequence[Row]) -> Iterator[Row]:
        """A config that has failed at one M serves no other. The nearest row that is sound lends its own."""
        sound = [row for row in rows if not self.has_failed(key, row.config)]
        if not sound:
            raise TuningError(f"every config that was chosen for {key} has failed at some M")
        for row in (row for row in rows if row not in sound):
            nearest = min(sound, key=lambda other: abs(math.log(other.m_min / row.m_min)))
            yield ranges.make_row(key, row.m_min, row.m_max, nearest.config)

    def _default_rows(self, key: Key) -> list[Row]:
        device = self.worker.environment.device
        tops = sorted(self.defaults.breakpoints(key, device))
        return [
            ranges.make_row(key, below + 1, top, self.defaults.resolve(Problem(key, below + 1), device))
            for below, top in zip([0, *tops], [*tops, None], strict=True)
        ]


def why_stale(entry: Entry, row: Row, now: Environment) -> str | None:
    """Why a row's measurement says nothing about today, if so."""
    if row.timing is None or entry.device != now.device:
        return "not tuned yet"
    for part in ("driver", "compiler", "torch"):
        if (old := getattr(entry.environment, part)) != (new := getattr(now, part)):
            return f"{part} changed from {old} to {new}"
    if catalog.why_not(row.config, entry.key, now.device):
        return "its instance no longer runs"
    return "kernel source changed" if row.source != catalog.source_hash(entry.key, row.config) else None
