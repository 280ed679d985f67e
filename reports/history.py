"""What happened over the nights: the runs, and how each shape's speed moved."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from gemmtune.db.store import Acceptance
from gemmtune.kernels.core.problem import Device, Key
from gemmtune.kernels.core.table import Entry, Timing


@dataclass(frozen=True)
class RunSummary:
    uuid: str
    at: datetime  # when it last put rows in force, in UTC
    entries: int
    devices: Sequence[str]


@dataclass(frozen=True)
class Drift:
    """One entry's ratios to the baseline over another's, at the Ms that both measured. Above 1 is slower."""

    mean: float  # geometric
    low: float
    high: float


def runs(acceptances: Iterable[Acceptance]) -> list[RunSummary]:
    """The runs that put rows in force, in the order in which they ended."""
    groups: dict[str, list[Acceptance]] = {}
    for each in acceptances:
        groups.setdefault(each.run, []).append(each)
    summaries = (
        RunSummary(uuid, group[-1].at, len(nights(group)), sorted({each.entry.device.name for each in group}))
        for uuid, group in groups.items()
    )
    return sorted(summaries, key=lambda run: run.at)


def nights(acceptances: Iterable[Acceptance]) -> dict[tuple[Key, Device], list[Acceptance]]:
    """For each key and device, what each run left in force, oldest first."""
    found: dict[tuple[Key, Device], list[Acceptance]] = {}
    for each in acceptances:
        earlier = found.setdefault((each.entry.key, each.entry.device), [])
        if earlier and earlier[-1].run == each.run:
            earlier.pop()
        earlier.append(each)
    return found


def timings(entry: Entry) -> list[Timing]:
    return [row.timing for row in entry.rows if row.timing and row.timing.time_us > 0]


def against_fallback(entry: Entry) -> list[Timing]:
    """An imported log may lack the fallback, whose time is then 0."""
    return [at for at in timings(entry) if at.fallback_us > 0]


def baseline_ratios(entry: Entry) -> dict[int, float]:
    """Time over the baseline's, by M. A race without a baseline stores 0 for it."""
    return {at.measured_m: at.time_us / at.anchor_us for at in timings(entry) if at.anchor_us > 0}


def drift(entry: Entry, base: Entry) -> Drift | None:
    """None if they share no M: the baseline is other work at another M, so those ratios do not compare."""
    before = baseline_ratios(base)
    shares = [ratio / before[m] for m, ratio in baseline_ratios(entry).items() if m in before]
    return Drift(statistics.geometric_mean(shares), min(shares), max(shares)) if shares else None
