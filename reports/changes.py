"""What differs between two tables. Rows are compared at each M, since their boundaries move."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gemmtune.kernels.core.problem import Config
from gemmtune.kernels.core.table import Entry, Row, Table
from gemmtune.reports.history import baseline_ratios


@dataclass(frozen=True)
class RangeChange:
    span: str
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
class EntryChange:
    entry: Entry  # the new one
    ranges: Sequence[RangeChange]
    versions: Sequence[VersionChange]
    edited: Sequence[str]  # instances on both sides whose source differs

    def __bool__(self) -> bool:
        return bool(self.ranges or self.versions or self.edited)


@dataclass(frozen=True)
class TableChange:
    added: Sequence[Entry]
    removed: Sequence[Entry]
    changed: Sequence[EntryChange]
    unchanged: int


def compare_tables(old: Table, new: Table) -> TableChange:
    before, after = ({(entry.key, entry.device): entry for entry in table} for table in (old, new))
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
    return EntryChange(new, list(_ranges(old, new)), versions, edited)


def _ranges(old: Entry, new: Entry) -> Iterator[RangeChange]:
    boundaries = sorted({row.m_min for row in (*old.rows, *new.rows)})
    starts = [next(same) for _, same in itertools.groupby(boundaries, lambda m: (old.row(m).config, new.row(m).config))]
    before, after = baseline_ratios(old), baseline_ratios(new)
    shared = before.keys() & after.keys()
    for first, last in itertools.zip_longest(starts, (start - 1 for start in starts[1:])):
        was, now = old.row(first).config, new.row(first).config
        if was != now:
            m = max((m for m in shared if first <= m <= (last or m)), default=None)
            yield RangeChange(Row(first, last, now, "").span, was, now, m, None if m is None else after[m] / before[m])
