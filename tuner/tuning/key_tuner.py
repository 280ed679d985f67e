"""Tunes one key: search, race, and fit the rows."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from gemmtune.kernels.core.errors import InputError, TuningError
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.core.table import Entry, Row
from gemmtune.kernels.dispatch import catalog, orders
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.kernels.dispatch.fallback import fallbacks
from gemmtune.tuner.measure.worker import Worker
from gemmtune.tuner.search.ranker import Ranker
from gemmtune.tuner.search.screening import Screening
from gemmtune.tuner.search.strategy import Strategy
from gemmtune.tuner.search.training import competing_families
from gemmtune.tuner.selection import ranges
from gemmtune.tuner.selection.order_choice import OrderChoice
from gemmtune.tuner.selection.race import Finalists, Winner
from gemmtune.tuner.shapes.plan import Cell
from gemmtune.tuner.tuning.freshness import why_stale
from gemmtune.tuner.tuning.key_races import KeyRaces

SEARCH_SHARE = 0.6  # of a key's time, and of its progress


@dataclass(frozen=True)
class KeyTuner:
    worker: Worker
    strategy: Strategy
    ranker: Ranker | None
    # What serves a problem that the user has not tuned. It always races, so that tuning cannot do worse.
    defaults: Dispatcher
    has_failed: Callable[[Key, Config], bool] = lambda key, config: False
    is_denied: Callable[[Key, Config], bool] = lambda key, config: False

    def compile_ahead(self, problems: Sequence[Problem[Key]]) -> None:
        """Needs no ranker, so that the worker is busy while one trains."""
        with contextlib.suppress(TuningError):  # `tune` will meet it again.
            for each in (each for each in problems if not each.key.batch_invariant):  # Their order comes first.
                guesses = fallbacks(each, self.worker.environment.device, self.strategy.family)
                self.worker.prepare(each.key, guesses, each.m)

    def in_order(self, key: Key, cells: Sequence[Cell], previous: Entry | None, is_new: bool = False) -> "KeyTuner":
        """The tuner for a batch-invariant key. It keeps the order of summation of `previous`, unless `is_new`."""
        device, family = self.worker.environment.device, self.strategy.family
        order = orders.order_of(previous) if previous else None
        if previous is None or is_new:
            is_barred = functools.partial(self._is_barred, key)
            choice = OrderChoice(key, self.worker, self.ranker or Ranker([]), family, is_barred)
            try:
                order = choice.best(cells, serving=order or self.defaults.order(key, device))
            except InputError as error:  # The run's other keys go on.
                raise TuningError(str(error)) from None
        elif not (order and catalog.competitors(key, device, family, order)):
            cause = f"no {family or 'present'} instance sums {key} in the order of its rows"
            raise TuningError(f"{cause}; `gemmtune tune --new-order` chooses another, which changes every result")
        return replace(self, strategy=replace(self.strategy, order=order))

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
        previous = previous if previous and orders.order_of(previous) == self.strategy.order else None
        is_denied = functools.partial(self.is_denied, key)
        screening = Screening(problems, self.worker, self.strategy, self.ranker, is_denied)
        for count, _ in enumerate(screening.run(), 1):
            report(SEARCH_SHARE * min(1, count / screening.planned))
            if time.monotonic() - start > SEARCH_SHARE * seconds:
                break

        # A row in force gives way only where it has lost, so each is raced at its last M.
        row_ends = {row.m_max for row in previous.rows if row.m_max} if previous else set()
        races = KeyRaces(self.worker, screening, functools.partial(self._finalists, previous=previous), row_ends)
        winners: list[Winner] = []
        for count, bucket in enumerate(races, 1):
            winners += bucket
            report(SEARCH_SHARE + (1 - SEARCH_SHARE) * count / len(problems))
            if time.monotonic() - start > seconds:
                break

        tuned = ranges.winners_rows(key, winners, None if races.forecast else self.worker, previous)
        defaults = ranges.default_rows(key, self.worker.environment.device, self.defaults, self.strategy.order)
        kept = self._kept_rows(previous, previous.rows) if previous else []
        if isinstance(default := catalog.kernels(key).default, Config) and not screening.has_footprints:
            # One config for every shape and M is a worse guess than the nearest winner.
            defaults = ranges.spread(ranges.overlay(defaults, kept, tuned))
            kept = self._kept_rows(previous, ranges.unspread(previous.rows, default)) if previous else []
        rows = ranges.overlay(defaults, kept, tuned)
        return Entry(self.worker.environment, key, ranges.overlay(rows, self._stand_ins(key, rows)))

    def _finalists(self, problem: Problem[Key], challengers: Sequence[Config], previous: Entry | None) -> Finalists:
        device, key, order = self.worker.environment.device, problem.key, self.strategy.order
        guesses = fallbacks(problem, device, self.strategy.family, order)
        allowed = (each for each in guesses if not self.is_denied(key, each))
        default = self.defaults.resolve(problem, device, order)
        is_rival = catalog.instances(key)[default.instance].family in competing_families(key, device, self.strategy)
        rivals = [*challengers, default] if is_rival and not self.is_denied(key, default) else challengers
        finalists = Finalists(rivals, next(allowed, None))
        if previous is None or orders.why_not((row := previous.row(problem.m)).config, key, device, order):
            return finalists
        return replace(
            finalists, incumbent=row.config, is_stale=bool(why_stale(previous, row, self.worker.environment))
        )

    def _kept_rows(self, previous: Entry, rows: Sequence[Row]) -> list[Row]:
        """A stale row keeps its config, still the best guess, and loses its times."""
        key, device = previous.key, self.worker.environment.device
        runnable = (row for row in rows if not orders.why_not(row.config, key, device, self.strategy.order))
        return [
            row
            if not why_stale(previous, row, self.worker.environment)
            else ranges.make_row(key, row.m_min, row.m_max, row.config)
            for row in runnable
        ]

    def _is_barred(self, key: Key, config: Config) -> bool:
        return self.has_failed(key, config) or self.is_denied(key, config)

    def _stand_ins(self, key: Key, rows: Sequence[Row]) -> Iterator[Row]:
        """A config that has failed at one M serves no other. The nearest row that is sound lends its own."""
        sound = [row for row in rows if not self._is_barred(key, row.config)]
        if not sound:
            raise TuningError(f"every config that was chosen for {key} has failed at some M")
        for row in (row for row in rows if row not in sound):
            nearest = min(sound, key=lambda other: abs(math.log(other.m_min / row.m_min)))
            yield ranges.make_row(key, row.m_min, row.m_max, nearest.config)
