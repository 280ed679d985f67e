"""Compares two devices, shape by shape. Their baselines differ too, so it is the times themselves that count."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from gemmtune.db import races
from gemmtune.db.connection import Database
from gemmtune.kernels.core.problem import Config, Device, Key
from gemmtune.kernels.core.table import Entry
from gemmtune.reports import history
from gemmtune.reports.changes import Range, shared_ranges


@dataclass(frozen=True)
class RangeComparison(Range):
    first: Config
    second: Config
    measured_m: int | None = None  # the largest M in the range that both measured
    first_us: float | None = None
    second_us: float | None = None
    ratio: float | None = None  # the second's time over the first's


@dataclass(frozen=True)
class ShapeComparison:
    key: Key
    ratio: float | None  # the geometric mean over every M that both measured
    ranges: Sequence[RangeComparison]


@dataclass(frozen=True)
class Comparison:
    first: Device
    second: Device
    shapes: Sequence[ShapeComparison]
    only_first: Sequence[Key]
    only_second: Sequence[Key]

    def __bool__(self) -> bool:
        """Whether the devices differ in their shapes or configs."""
        ranges = (each for shape in self.shapes for each in shape.ranges)
        return bool(self.only_first or self.only_second) or any(each.first != each.second for each in ranges)


def compare(entries: Sequence[Entry], first: Device, second: Device, database: Database | None) -> Comparison:
    ours, theirs = ({entry.key: entry for entry in entries if entry.device == device} for device in (first, second))
    shapes = [_shape(entry, theirs[key], database) for key, entry in ours.items() if key in theirs]
    only_ours, only_theirs = [key for key in ours if key not in theirs], [key for key in theirs if key not in ours]
    return Comparison(first, second, shapes, only_ours, only_theirs)


def compare_all(entries: Sequence[Entry], database: Database) -> list[Comparison]:
    """Each pair of devices that shares a key."""
    pairs = itertools.combinations(sorted({entry.device for entry in entries}), 2)
    return [found for pair in pairs if (found := compare(entries, *pair, database)).shapes]


def _shape(first: Entry, second: Entry, database: Database | None) -> ShapeComparison:
    ours, theirs = _times(first, database), _times(second, database)
    ratios = {m: theirs[m] / ours[m] for m in sorted(ours.keys() & theirs.keys())}
    ranges = []
    for row, other in shared_ranges(first, second):
        m = max(filter(row.covers, ratios), default=0)
        times = (m, ours[m], theirs[m], ratios[m]) if m else (None, None, None, None)
        ranges.append(RangeComparison(row.m_min, row.m_max, row.config, other, *times))
    return ShapeComparison(first.key, statistics.geometric_mean(ratios.values()) if ratios else None, ranges)


def _times(entry: Entry, database: Database | None) -> dict[int, float]:
    """By M. A row keeps one time, and the database has the others that it was raced at."""
    found = {}
    if database:
        with database.reading() as connection:
            for race in races.read(connection, entry.environment, entry.key):
                if result := race.results.get(entry.row(race.m).config):
                    found[race.m] = result.time_us
    return found | {at.measured_m: at.time_us for at in history.timings(entry) if entry.row(at.measured_m).timing == at}
