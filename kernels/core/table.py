"""Tables: for each device and key, the config for every M."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Config, Device, Environment, Key


@dataclass(frozen=True)
class Timing:
    """What a row's config took, in microseconds, at the largest M where it was raced."""

    measured_m: int
    time_us: float
    low_us: float  # the 95% confidence interval
    high_us: float
    fallback_us: float
    anchor_us: float


@dataclass(frozen=True)
class Row:
    m_min: int
    m_max: int | None  # None for the last row, which has no end
    config: Config
    source: str  # the hash of the instance's source
    timing: Timing | None = None  # None where nothing was tuned, and the row repeats the default

    def __str__(self) -> str:
        return f"M={self.span}"

    def covers(self, m: int) -> bool:
        return self.m_min <= m <= (self.m_max or m)

    def is_like(self, other: "Row") -> bool:
        """Whether both are parts of one row."""
        return (self.config, self.source, self.timing) == (other.config, other.source, other.timing)

    @property
    def span(self) -> str:
        if self.m_max is None:
            return f"{self.m_min}+"
        return str(self.m_min) if self.m_min == self.m_max else f"{self.m_min}-{self.m_max}"


@dataclass(frozen=True)
class Entry:
    """One key's rows, which cover M from 1 to infinity without gaps."""

    environment: Environment
    key: Key
    rows: Sequence[Row]

    def __post_init__(self) -> None:
        object.__setattr__(self, "rows", tuple(self.rows))  # so that equal rows make equal entries
        expected: int | None = 1
        for row in self.rows:
            if row.m_min != expected or (row.m_max is not None and row.m_max < row.m_min):
                raise InputError(f"the rows of {self.key} have a gap or an overlap at {row}")
            expected = None if row.m_max is None else row.m_max + 1
        if expected is not None:
            raise InputError(f"the rows of {self.key} stop at M={expected - 1}; the last m_max must be null")

    @property
    def device(self) -> Device:
        return self.environment.device

    @property
    def place(self) -> tuple[Key, Device]:
        """A table has one entry for each."""
        return self.key, self.device

    def row(self, m: int) -> Row:
        return self.rows[bisect.bisect_right(self.rows, max(m, 1), key=lambda row: row.m_min) - 1]


class Table:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._entries: dict[Key, dict[Device, Entry]] = {}
        self._serving: dict[Key, list[Entry]] = {}  # also under the key that a call has, if that is another
        for entry in sorted(entries, key=_order):
            if self._entries.setdefault(entry.key, {}).setdefault(entry.device, entry) is not entry:
                raise InputError(f"there are two entries for {entry.key} on {entry.device.name}")
            for key in {entry.key, entry.key.as_called}:
                self._serving.setdefault(key, []).append(entry)

    def __iter__(self) -> Iterator[Entry]:
        """In a fixed order, so that equal tables give equal files."""
        return (entry for entries in self._entries.values() for entry in entries.values())

    def __len__(self) -> int:
        return sum(map(len, self._entries.values()))

    def entries_for(self, key: Key, device: Device) -> list[Entry]:
        """This device's entry, then those of devices with the same architecture and SM count.

        One that was tuned under a recorded routing comes before the default's.
        """
        alike = [entry for entry in self._serving.get(key, ()) if entry.device.resembles(device)]
        return sorted(alike, key=lambda entry: (entry.device != device, entry.key == key))


def aligned(*layers: Sequence[Row]) -> Iterator[tuple[Row | None, ...]]:
    """For each range of M in which no layer changes, every layer's row cut to that range, or None if it has none."""
    rows = [row for layer in layers for row in layer]
    starts = sorted({row.m_min for row in rows} | {row.m_max + 1 for row in rows if row.m_max})
    for first, last in zip(starts, [*(start - 1 for start in starts[1:]), None], strict=True):
        found = (next((row for row in layer if row.covers(first)), None) for layer in layers)
        yield tuple(row and replace(row, m_min=first, m_max=last) for row in found)


def rejoined(parts: Iterable[Row]) -> tuple[Row, ...]:
    """Puts together again the rows that `aligned` cut."""
    rows: list[Row] = []
    for part in parts:
        if rows and rows[-1].is_like(part) and rows[-1].m_max == part.m_min - 1:
            part = replace(part, m_min=rows.pop().m_min)
        rows.append(part)
    return tuple(rows)


def _order(entry: Entry) -> tuple[object, ...]:
    """A @tunable kernel's fields, and their types, may have changed between two of its keys."""
    fields = [(name, isinstance(value, str), value) for name, value in entry.key.fields.items()]
    return entry.key.op, fields, entry.device
