"""Replaces the rows that name a denied instance, until their M are tuned again."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import sqlalchemy as sa

from gemmtune.db import races
from gemmtune.db.orders import keeps_order, order_of
from gemmtune.db.races import RecordedRace
from gemmtune.db.rules import Rules
from gemmtune.db.selectors import describe
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.ck import CkKey
from gemmtune.kernels.core.keys.tunable import TunableKey
from gemmtune.kernels.core.problem import Config, Problem
from gemmtune.kernels.core.table import Entry, Row, rejoined


def without_denied(connection: sa.Connection, entry: Entry, rules: Rules) -> Entry:
    """A substitute has no timing, so the next nightly run tunes its M."""
    if not any(rules.denial(row.config) for row in entry.rows):
        return entry
    recorded = races.read(connection, entry.environment, entry.key)
    failed = {config for config, _ in races.failed(connection, entry.environment, entry.key)}

    def is_allowed(config: Config) -> bool:
        return config not in failed and not rules.denial(config) and keeps_order(entry, config)

    parts: list[Row] = []
    for row in entry.rows:
        if not (denial := rules.denial(row.config)):
            parts.append(row)
        elif found := _runners_up(row, recorded, is_allowed):
            parts += found
        elif config := next(filter(is_allowed, _unraced(entry, row, recorded)), None):
            parts.append(Row(row.m_min, row.m_max, config, ""))
        else:
            raise InputError(f"{denial.rule} leaves no instance for {describe(*entry.place)}; deny fewer")
    return replace(entry, rows=rejoined(parts))


def _runners_up(row: Row, recorded: Sequence[RecordedRace], is_allowed: Callable[[Config], bool]) -> list[Row]:
    """At each M that was raced, the fastest that is allowed serves down to the raced M below it."""
    results: dict[int, dict[Config, races.Result]] = {}
    for race in (race for race in recorded if row.covers(race.m)):
        if allowed := {config: each for config, each in race.results.items() if is_allowed(config)}:
            results.setdefault(race.m, {}).update(allowed)
    parts, ms = [], sorted(results)
    for below, m in itertools.pairwise([row.m_min - 1, *ms]):
        reference = next(iter(results[m].values()))
        best = min(results[m].values(), key=lambda each: each.over(reference))
        parts.append(Row(below + 1, row.m_max if m == ms[-1] else m, best.config, best.source))
    return parts


def _unraced(entry: Entry, row: Row, recorded: Sequence[RecordedRace]) -> Iterator[Config]:
    """The likeliest first."""
    key, device, m = entry.key, entry.device, row.m_max or row.m_min
    if key.operation in (CkKey.operation, TunableKey.operation):  # Their code is not here.
        for race in sorted(recorded, key=lambda race: abs(race.m - m)):
            yield from sorted(race.results, key=lambda config: race.results[config].time_us)
        return
    from gemmtune.kernels.dispatch import catalog, fallback  # They import torch, which most changes do not need.

    for family in (None, *catalog.families(key, device)):
        yield from fallback.fallbacks(Problem(key, m), device, family, order_of(entry))
        yield from fallback.ranked(Problem(key, m), device, family, order_of(entry), count=None)
        yield from (config for each in catalog.competitors(key, device, family) for config in each.configs)
