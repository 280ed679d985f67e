"""Everything that a report says, read from the database."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gemmtune.db import query, store
from gemmtune.db.connection import Database, Location
from gemmtune.db.store import Acceptance
from gemmtune.kernels.core.errors import NotTunedError
from gemmtune.kernels.core.problem import FieldValue
from gemmtune.kernels.core.table import Entry
from gemmtune.reports import history
from gemmtune.reports.changes import EntryChange, compare_entries
from gemmtune.reports.page.failures import Failure, failures
from gemmtune.reports.page.roofline import Roofline, roofline


@dataclass(frozen=True)
class Shape:
    """One key on one device."""

    entry: Entry
    nights: Sequence[Acceptance]  # oldest first, and the last is in force
    roofline: Roofline | None
    change: EntryChange | None  # since the night before, like the drift
    drift: history.Drift | None

    @property
    def gains(self) -> list[float]:
        return [at.fallback_us / at.time_us for at in history.against_fallback(self.entry)]

    @property
    def roofline_shares(self) -> list[float]:
        roof = self.roofline
        return [roof.time_us(at.measured_m) / at.time_us for at in history.timings(self.entry)] if roof else []


@dataclass(frozen=True)
class Findings:
    shapes: Sequence[Shape]
    runs: Sequence[history.RunSummary]
    failures: Sequence[Failure]

    @property
    def gains(self) -> list[float]:
        return [gain for shape in self.shapes for gain in shape.gains]

    @property
    def roofline_shares(self) -> list[float]:
        return [share for shape in self.shapes for share in shape.roofline_shares]

    @property
    def last_tuned(self) -> list[Shape]:
        """The shapes of the latest run."""
        return [shape for shape in self.shapes if shape.nights[-1].run == self.runs[-1].uuid]

    @property
    def last_changes(self) -> int:
        return sum(len(shape.change.ranges) for shape in self.last_tuned if shape.change)

    @property
    def last_drift(self) -> float | None:
        means = [shape.drift.mean for shape in self.last_tuned if shape.drift]
        return statistics.geometric_mean(means) if means else None


def gather(db: Location, selectors: Mapping[str, FieldValue | None]) -> Findings:
    database = Database(db)
    failed = failures(database, selectors)
    try:
        selected = list(query.select(db, selectors))
    except NotTunedError:
        if not failed:
            raise
        selected = []  # A night on which everything failed needs its report the most.
    if any(entry.device.name == selectors.get("device") for entry in selected):  # A whole name picks that device.
        failed = [each for each in failed if each.device.name == selectors["device"]]
    places = {(entry.key, entry.device): entry for entry in selected}
    accepted = [each for each in store.acceptances(database) if (each.entry.key, each.entry.device) in places]
    nights = history.nights(accepted)
    return Findings([_shape(entry, nights[place]) for place, entry in places.items()], history.runs(accepted), failed)


def _shape(entry: Entry, nights: Sequence[Acceptance]) -> Shape:
    if len(nights) == 1:
        return Shape(entry, nights, roofline(entry), None, None)
    before = nights[-2].entry
    return Shape(entry, nights, roofline(entry), compare_entries(before, entry), history.drift(entry, before))
