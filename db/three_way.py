"""The one rule by which new rows replace old ones: a row gives way only to one that beat it, or to an override.

Tuning begins from some rows, its base, and others may have been chosen by the time that it ends, here or in a database
that is merged later. So the rows are merged three ways, M by M, as version control merges lines.
"""

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

import sqlalchemy as sa

from gemmtune.db import races
from gemmtune.db.orders import order_of
from gemmtune.db.races import Result
from gemmtune.kernels.core.buckets import MAX_M, bucket_above
from gemmtune.kernels.core.table import Entry, Row, aligned, rejoined

Contest = Callable[[Row, Row], bool]  # of an old row and a new one, for the same range of M


def merge_rows(
    old: Entry, base: Entry | None, new: Entry, beats: Contest, is_barred: Contest, new_is_later: bool = True
) -> Entry:
    """An entry has one environment, the later of those that give it a row. Rows from the other lose their times."""
    if order_of(old) != order_of(new):  # Such rows never mix, and speed is no reason to change every result.
        is_asked_for = base is not None and order_of(base) == order_of(old)
        is_undone = any(is_barred(old.row(row.m_min), row) for row in new.rows if row.timing)
        return new if is_asked_for and not is_undone else old
    parts: list[tuple[Row, Entry]] = []
    for was, began, now in aligned(old.rows, base.rows if base else (), new.rows):
        assert was and now  # noqa: PT018  # An entry covers every M.
        if is_barred(was, now) or (base and began and now.is_like(began) and new.environment == base.environment):
            takes_over = False
        elif began and was.is_like(began):  # The new row was raced against this very one.
            takes_over = True
        else:
            takes_over = now.timing is not None and beats(was, now)
        parts.append((now, new) if takes_over else (was, old))
    sides = [side for row, side in parts if row.timing] or [side for _, side in parts]
    later, earlier = (new, old) if new_is_later else (old, new)
    environment = (later if any(side is later for side in sides) else earlier).environment
    rows = (row if side.environment == environment else replace(row, timing=None) for row, side in parts)
    return Entry(environment, new.key, rejoined(rows))


@dataclass(frozen=True)
class RecordedTimes:
    """Compares rows that never met, by their times over the baseline at the M where both were raced."""

    connection: sa.Connection
    old: Entry
    new: Entry
    new_is_later: bool = True  # The later wins a dead heat, so that the order of merging does not matter.

    def beats(self, old: Row, new: Row) -> bool:
        before, after = (_results(row, recorded) for row, recorded in zip((old, new), self._races, strict=True))
        ratios = [after[m].over(before[m]) for m in before.keys() & after.keys()]
        if not ratios:
            return bool(after and not before)
        ratio = statistics.geometric_mean(ratios)
        return ratio < 1 or (ratio == 1 and self.new_is_later)

    def beat_in_a_race(self, old: Row, new: Row) -> bool:
        """For an old row that has no time of its own."""
        met = [race.results for race in self._races[1] if _serves(new, race.m) and old.config in race.results]
        ratios = [each[new.config].over(each[old.config]) for each in met if new.config in each]
        return bool(ratios) and statistics.geometric_mean(ratios) <= 1

    @functools.cached_property
    def _races(self) -> list[list[races.RecordedRace]]:
        return [races.read(self.connection, entry.environment, entry.key) for entry in (self.old, self.new)]


def _results(row: Row, recorded: list[races.RecordedRace]) -> dict[int, Result]:
    found = races.latest(recorded, row.config)
    if (at := row.timing) and at.time_us > 0:
        found[at.measured_m] = Result(row.config, row.source, at.time_us, at.anchor_us)
    return {m: each for m, each in found.items() if _serves(row, m)}


def _serves(row: Row, m: int) -> bool:
    """Up to the end of the row's last bucket, since that is where a bucket is tuned."""
    return row.m_min <= m <= bucket_above(row.m_max or MAX_M)
