"""What differs between two tables. Rows are compared at each M, since their boundaries move."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gemmtune.db.orders import order_of
from gemmtune.kernels.core.problem import Config
from gemmtune.kernels.core.table import Entry, Row, Table
from gemmtune.reports.history import baseline_ratios


@dataclass(frozen=True)
class Range:
    m_min: int
    m_max: int | None

    @property
    def span(self) -> str:
        return Row(self.m_min, self.m_max, Config(""), "").span


@dataclass(frozen=True)
class RangeChange(Range):
    old: Config
    new: Config
    measured_m: int | None  # the largest M in the range that both sides measured
    slowdown: float | None  # the new ratio to the baseline over the old one, at that M


@dataclass(frozen=True)
class VersionChange:
    part: str
    old: str
    new: str


@dataclass(frozen=True)
class OrderChange:
    """Of a batch-invariant entry. An order is None if this release has none of that side's instances."""

    old: str | None
    new: str | None


@dataclass(frozen=True)
class EntryChange:
    entry: Entry  # the new one
    ranges: Sequence[RangeChange]
    versions: Sequence[VersionChange]
    edited: Sequence[str]  # instances on both sides whose source differs
    order: OrderChange | None = None

    def __bool__(self) -> bool:
        return bool(self.ranges or self.versions or self.edited)


@dataclass(frozen=True)
class TableChange:
    added: Sequence[Entry]
    removed: Sequence[Entry]
    changed: Sequence[EntryChange]
    unchanged: int

    def __bool__(self) -> bool:
        return bool(self.added or self.removed or self.changed)


def compare_tables(old: Table, new: Table) -> TableChange:
    before, after = ({entry.place: entry for entry in table} for table in (old, new))
    kept = [compare_entries(before[place], entry) for place, entry in after.items() if place in before]
    return TableChange(
        added=[entry for place, entry in after.items() if place not in before],
        removed=[entry for place, entry in before.items() if place not in after],
        changed=[change for change in kept if change],
        unchanged=sum(not change for change in kept),
    )


def compare_entries(old: Entry, new: Entry) -> EntryChange:
    versions = [
        VersionChange(part, was, now)
        for part in ("driver", "compiler", "torch")
        if (was := getattr(old.environment, part)) != (now := getattr(new.environment, part))
    ]
    # A table written by hand need not give sources.
    before, after = ({row.config.instance: row.source for row in each.rows if row.source} for each in (old, new))
    edited = [instance for instance, source in after.items() if before.get(instance, source) != source]
    order = OrderChange(order_of(old), order_of(new))
    return EntryChange(new, list(_ranges(old, new)), versions, edited, None if order.old == order.new else order)


def shared_ranges(first: Entry, second: Entry) -> Iterator[tuple[Row, Config]]:
    """For each range of M in which neither config changes: the first's as a row, and the second's."""
    bounds = sorted({row.m_min for row in (*first.rows, *second.rows)})
    starts = [
        next(same) for _, same in itertools.groupby(bounds, lambda m: (first.row(m).config, second.row(m).config))
    ]
    for low, high in itertools.zip_longest(starts, (start - 1 for start in starts[1:])):
        yield Row(low, high, first.row(low).config, ""), second.row(low).config


def _ranges(old: Entry, new: Entry) -> Iterator[RangeChange]:
    before, after = baseline_ratios(old), baseline_ratios(new)
    for row, now in shared_ranges(old, new):
        if row.config != now:
            m = max(filter(row.covers, before.keys() & after.keys()), default=None)
            yield RangeChange(row.m_min, row.m_max, row.config, now, m, None if m is None else after[m] / before[m])
