"""Decides which configs race at each M of a key, and races them."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from gemmtune.kernels.core.buckets import bucket_below
from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.tuner.measure.worker import Worker
from gemmtune.tuner.search.forecast import may_tie
from gemmtune.tuner.search.screening import Screening
from gemmtune.tuner.selection.inner_races import inner_winners
from gemmtune.tuner.selection.race import Finalists, Selector, Winner

CHALLENGERS, LONG_CHALLENGERS = 4, 2
CLOSE = 1.03  # On a GPU, a config that screens further behind than this does not win a race.


class KeyRaces:
    def __init__(
        self,
        worker: Worker,
        screening: Screening,
        finalists: Callable[[Problem[Key], Sequence[Config]], Finalists],
        row_ends: set[int],
    ) -> None:
        """`finalists` adds those that always race to some challengers. Each of `row_ends` gets a race."""
        self._selector, self._screening = Selector(worker), screening
        self._finalists, self._row_ends = finalists, row_ends
        self._margin = CLOSE if worker.environment.device.arch != "cpu" else math.inf
        screened = {each: list(finalists(each, self._screened(each))) for each in screening.spaces}
        self.forecast = screening.forecast(screened)

    def __iter__(self) -> Iterator[list[Winner]]:
        """For each problem, the winners in its bucket up to its M, ascending."""
        entrants = {problem: self._entrants(problem) for problem in self._screening.spaces}
        self._selector.prepare(entrants)
        below = None
        for problem, finalists in entrants.items():
            if below and may_tie(self.forecast, problem.m, below.config):
                finalists = replace(finalists, neighbour=below.config)
            top, floor = self._choose(problem, finalists), max(bucket_below(problem.m), below.m if below else 0)
            race = functools.partial(self._choose_inside, problem.key)
            yield [top, *inner_winners(top, floor, self.forecast, self._row_ends, race)][::-1]
            below = top

    def _entrants(self, problem: Problem[Key]) -> Finalists:
        """The forecast's favourite races too, since a change of clock can spoil a config's one screening."""
        times = self.forecast.get(problem.m, {})
        return self._finalists(problem, [*self._screened(problem), *sorted(times, key=times.__getitem__)[:1]])

    def _screened(self, problem: Problem[Key]) -> list[Config]:
        if not self._screening.has_footprints:
            return self._screening.fastest(problem, CHALLENGERS)
        return self._screening.fastest(problem, LONG_CHALLENGERS if problem.is_long else CHALLENGERS, self._margin)

    def _choose(self, problem: Problem[Key], finalists: Finalists) -> Winner:
        try:
            return self._selector.choose(problem, finalists)
        except TuningError as error:
            failures = self._screening.failures
            if self._screening.fastest(problem, 1) or not failures:
                raise
            first = next(iter(failures.values()))
            count = f"no config gives a right result for {problem}; {len(failures)} were tried"
            raise TuningError(f"{count}, and the first was {first.config}: {first.failure}") from error

    def _choose_inside(self, key: Key, m: int, holder: Config, rivals: Sequence[Config]) -> Winner:
        problem = Problem(key, m)
        return self._selector.choose(problem, replace(self._finalists(problem, rivals), neighbour=holder))
