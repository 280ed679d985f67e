"""Finds where new rows are slower than those that they would replace. Nothing here rests on one race."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gemmtune.db import races, store
from gemmtune.db.connection import Database
from gemmtune.db.races import RecordedRace, Result
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.core.table import Entry, Row
from gemmtune.kernels.dispatch import catalog
from gemmtune.tuner.measure.worker import Worker
from gemmtune.tuner.selection.race import Race

TOLERANCE = 0.1
HEAD_TO_HEAD_SHARE = 0.5  # of the tolerance, since one race shows smaller losses than two runs do
_LAST_ACCEPTED = "in the last accepted run, measured against the baseline"


@dataclass(frozen=True)
class Regression:
    problem: Problem[Key]
    config: Config
    slowdown: float  # 0.2 if it takes 20% longer
    against: str

    def __str__(self) -> str:
        return f"{self.problem}: {self.config} is {self.slowdown:.0%} slower than {self.against}"


def regressions(new: Entry, worker: Worker, database: Database, tolerance: float = TOLERANCE) -> list[Regression]:
    """At each M where a chosen row was measured, but for those under a pin. The same one must show in two races."""
    published, rules = store.basis(database, new.environment, new.key).entry, store.rules(database).on(*new.place)
    if published is None or published.device != new.device:
        return []
    recorded, found, is_certain = _recorded(database, published), list[Regression](), False
    rows = {row.timing.measured_m: row for row in published.rows if row.timing and not rules.pin(row.timing.measured_m)}
    for m, row in rows.items():
        then = _references(row, recorded)
        race = functools.partial(_race, Problem(new.key, m), new.row(m).config, row.config, then, worker, tolerance)
        if (first := {each.against for each in race()}) and (
            again := [each for each in race() if each.against in first]
        ):
            found.append(again[0])
            is_certain = again[0].against != _LAST_ACCEPTED or len(_results(row, recorded)) != 1
    # If a row that was raced only once is the only slow one of several, that race is likelier to have been lucky.
    return [] if len(found) == 1 and len(rows) > 1 and not is_certain else found


def race_again(entry: Entry, worker: Worker, database: Database) -> None:
    """Gives each measured row a second time, so that one lucky race does not make the next upgrade look slow."""
    recorded = _recorded(database, entry)
    for row in entry.rows:
        if row.timing and len(_results(row, recorded)) == 1:
            Race(worker, Problem(entry.key, row.timing.measured_m), [row.config]).require(row.config)


def _race(
    problem: Problem[Key], new: Config, old: Config, then: Sequence[Result], worker: Worker, tolerance: float
) -> Iterator[Regression]:
    still_runs = not catalog.why_not(old, problem.key, worker.environment.device)
    race = Race(worker, problem, [new, old] if still_runs else [new])
    race.require(new)
    if old in race.finishers and (ratio := race.ratio(new, old)).low > 1 + tolerance * HEAD_TO_HEAD_SHARE:
        yield Regression(problem, new, ratio.mean - 1, f"the published {old}")
    # A new driver or kernel may slow both. Then the time rises, and so does its ratio to the baseline. A slower card
    # raises only the first, and a faster BLAS library only the second.
    # A busy machine delays long calls and spares a short baseline. It only ever adds time, so the best sample counts.
    now = Result(new, "", min(race.finishers[new].samples_us), race.anchor_us)
    rise = min((min(now.time_us / each.time_us, now.over(each)) for each in then), default=1)
    if rise > 1 + tolerance:
        yield Regression(problem, new, rise - 1, _LAST_ACCEPTED)


def _references(row: Row, recorded: Sequence[RecordedRace]) -> list[Result]:
    """The row's own time, and its times in the races just before and after that one."""
    if not (at := row.timing) or not at.time_us > 0:
        return []
    own, results = Result(row.config, row.source, at.time_us, at.anchor_us), _results(row, recorded)
    within = [place for place, each in enumerate(results) if round(each.baseline_us, 2) == at.anchor_us]
    return [own, *results[max(0, within[0] - 1) : within[0] + 2]] if within else [own]


def _results(row: Row, recorded: Sequence[RecordedRace]) -> list[Result]:
    at_m = (race for race in recorded if row.timing and race.m == row.timing.measured_m)
    return [each for race in at_m if (each := race.results.get(row.config)) and each.source == row.source]


def _recorded(database: Database, entry: Entry) -> list[RecordedRace]:
    with database.reading() as connection:
        return races.read(connection, entry.environment, entry.key)
