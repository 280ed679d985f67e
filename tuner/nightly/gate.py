"""Decides whether a new entry may replace the published one."""

from collections.abc import Iterator
from dataclasses import dataclass

from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.core.table import Entry, Timing
from gemmtune.kernels.dispatch import catalog
from gemmtune.tuner.measure.worker import Worker
from gemmtune.tuner.selection.race import Race

HEAD_TO_HEAD_SHARE = 0.5  # of the tolerance, since one race shows smaller losses than two nights do


@dataclass(frozen=True)
class Regression:
    problem: Problem[Key]
    config: Config
    slowdown: float  # 0.2 if it takes 20% longer
    against: str

    def __str__(self) -> str:
        return f"{self.problem}: {self.config} is {self.slowdown:.0%} slower than {self.against}"


def faults(entry: Entry, worker: Worker) -> list[str]:
    return [f"{each.key} {each.row}: {each.fault}" for each in worker.verify(entry) if each.fault]


def regressions(new: Entry, published: Entry, worker: Worker, tolerance: float) -> Iterator[Regression]:
    """At each M where a published row was measured. Of many races some are upsets, so one must show twice."""
    for row in published.rows:
        if row.timing:
            problem = Problem(new.key, row.timing.measured_m)
            contest = (problem, new.row(problem.m).config, row.config, row.timing, worker, tolerance)
            if _regression(*contest) and (confirmed := _regression(*contest)):
                yield confirmed


def _regression(
    problem: Problem[Key], new: Config, old: Config, then: Timing, worker: Worker, tolerance: float
) -> Regression | None:
    still_runs = not catalog.why_not(old, problem.key, worker.environment.device)
    race = Race(worker, problem, [new, old] if still_runs else [new])
    race.require(new)
    if old in race.finishers and (ratio := race.ratio(new, old)).low > 1 + tolerance * HEAD_TO_HEAD_SHARE:
        return Regression(problem, new, ratio.mean - 1, f"the published {old}")
    # A new driver or kernel may slow both. Then the time rises, and so does its ratio to the baseline. A slower card
    # raises only the first, and a faster BLAS library only the second.
    time_rise = race.time(new).low / then.time_us
    ratio_rise = race.time(new).mean / race.anchor_us / (then.time_us / then.anchor_us)
    if min(time_rise, ratio_rise) > 1 + tolerance:
        return Regression(problem, new, ratio_rise - 1, "on the last accepted night, measured against the baseline")
    return None
