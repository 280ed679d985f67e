"""Everything that a report says, read from the database."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gemmtune.db import decisions, store
from gemmtune.db.connection import Database, Location
from gemmtune.db.decisions import Decision
from gemmtune.db.rules import StoredRule
from gemmtune.db.selectors import Selectors
from gemmtune.db.store import Acceptance
from gemmtune.kernels.core.errors import NotTunedError
from gemmtune.kernels.core.table import Entry
from gemmtune.reports import history
from gemmtune.reports.changes import EntryChange, compare_entries
from gemmtune.reports.devices import Comparison, compare_all
from gemmtune.reports.page.failures import Failure, failures
from gemmtune.reports.page.roofline import Roofline, roofline


@dataclass(frozen=True)
class Shape:
    """One key on one device."""

    entry: Entry
    acceptances: Sequence[Acceptance]  # oldest first, and the last is in force
    roofline: Roofline | None
    change: EntryChange | None  # since the run before, like the drift
    drift: history.Drift | None

    @property
    def gains(self) -> list[float]:
        return [at.fallback_us / at.time_us for at in history.against_fallback(self.entry)]

    @property
    def roofline_shares(self) -> list[float]:
        roof = self.roofline
        return [roof.time_us(at.measured_m) / at.time_us for at in history.timings(self.entry)] if roof else []


@dataclass(frozen=True)
class HeldBack:
    decision: Decision
    is_open: bool  # Nothing has been decided for its entry since.


@dataclass(frozen=True)
class Findings:
    shapes: Sequence[Shape]
    runs: Sequence[history.RunSummary]
    failures: Sequence[Failure]
    held_back: Sequence[HeldBack]  # latest first
    rules: Sequence[StoredRule]
    comparisons: Sequence[Comparison]

    @property
    def gains(self) -> list[float]:
        return [gain for shape in self.shapes for gain in shape.gains]

    @property
    def roofline_shares(self) -> list[float]:
        return [share for shape in self.shapes for share in shape.roofline_shares]

    @property
    def last_tuned(self) -> list[Shape]:
        """The shapes of the latest run that put rows in force."""
        latest = max((shape.acceptances[-1] for shape in self.shapes), key=lambda each: each.at)
        return [shape for shape in self.shapes if shape.acceptances[-1].run == latest.run]

    @property
    def last_changes(self) -> int:
        return sum(len(shape.change.ranges) for shape in self.last_tuned if shape.change)

    @property
    def last_drift(self) -> float | None:
        means = [shape.drift.mean for shape in self.last_tuned if shape.drift]
        return statistics.geometric_mean(means) if means else None


def gather(db: Location, given: Mapping[str, Any]) -> Findings:
    database, selectors = Database(db), Selectors.of(given)
    failed, runs = failures(database), history.runs(database)
    in_force = {entry.place: entry for entry in store.accepted_table(database)}
    last = decisions.by_place(each for run in runs for each in run.decisions.values())
    places = set(selectors.among([*in_force, *last, *((each.key, each.device) for each in failed)]))
    entries = [entry for place, entry in in_force.items() if place in places]
    failed = [each for each in failed if (each.key, each.device) in places]
    held = [each for run in reversed(runs) for each in run.held_back if each.place in places]
    if not (entries or failed or held):  # A run in which everything failed needs its report the most.
        raise NotTunedError(f"{database.name} has nothing tuned{selectors.scope}")
    acceptances = history.by_entry(store.acceptances(database))
    return Findings(
        [_shape(entry, acceptances[entry.place]) for entry in entries],
        [run for run in runs if places & run.decisions.keys()],
        failed,
        [HeldBack(each, last[each.place] is each) for each in held],
        [each for each in store.rules(database) if any(each.rule.applies(*place) for place in places)],
        compare_all(entries, database),
    )


def _shape(entry: Entry, acceptances: Sequence[Acceptance]) -> Shape:
    while acceptances[-1].entry != entry:  # Merged rows that did not win.
        acceptances = acceptances[:-1]
    if len(acceptances) == 1:
        return Shape(entry, acceptances, roofline(entry), None, None)
    before = acceptances[-2].entry
    return Shape(entry, acceptances, roofline(entry), compare_entries(before, entry), history.drift(entry, before))
