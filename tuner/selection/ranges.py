"""Turns winners at single values of M into rows that cover every M."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from gemmtune.kernels.core.buckets import M_BUCKETS, bucket_below
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.core.table import Entry, Row, Timing
from gemmtune.kernels.dispatch import catalog
from gemmtune.tuner.measure.worker import Worker
from gemmtune.tuner.selection.race import TIE, Race, Winner


def make_row(key: Key, m_min: int, m_max: int | None, config: Config, timing: Timing | None = None) -> Row:
    return Row(m_min, m_max, config, catalog.source_hash(key, config), timing)


def winners_rows(key: Key, winners: Sequence[Winner], worker: Worker, previous: Entry | None) -> list[Row]:
    """A winner covers the step of the ladder that it stands on, less what the winner below it does better."""
    rows: list[Row] = []
    for below, winner in zip([None, *winners], winners, strict=False):
        start = bucket_below(winner.m) + 1
        if below and below.m + 1 >= start:
            if previous and below.is_incumbent and winner.is_incumbent:
                end = min(previous.row(below.m).m_max or winner.m, winner.m - 1)
            else:
                end = _crossover(key, below, winner, worker)
            rows[-1], start = replace(rows[-1], m_max=end), end + 1
        rows.append(make_row(key, start, winner.m, winner.config, winner.timing))
    if winners and winners[-1].m >= M_BUCKETS[-1]:
        rows[-1] = replace(rows[-1], m_max=None)
    return rows


def _crossover(key: Key, below: Winner, above: Winner, worker: Worker) -> int:
    """The last M at which `below` is faster. Time changes where a tile of either fills, so only those M are raced."""
    if below.config == above.config:
        return below.m
    tiles = [catalog.instances(key)[winner.config.instance].block_m for winner in (below, above)]
    tops = sorted({top for tile in tiles for top in range(below.m - below.m % tile + tile, above.m, tile)})

    def above_keeps_up(m: int) -> bool:
        race = Race(worker, Problem(key, m), [below.config, above.config])
        if len(race.finishers) < 2:
            return below.config not in race.finishers
        return race.ratio(above.config, below.config).mean <= TIE

    return [below.m, *tops][bisect.bisect_left(tops, True, key=above_keeps_up)]


def overlay(base: Iterable[Row], *layers: Iterable[Row]) -> tuple[Row, ...]:
    """Paints each layer's rows over `base`, which covers every M, and joins neighbours with one config."""
    rows = list(base)
    for new in (row for layer in layers for row in layer):
        rows = sorted([new, *(rest for row in rows for rest in _outside(row, new))], key=lambda row: row.m_min)
    joined = rows[:1]
    for row in rows[1:]:
        if row.config == joined[-1].config and bool(row.timing) == bool(joined[-1].timing):
            joined[-1] = replace(row, m_min=joined[-1].m_min)
        else:
            joined.append(row)
    return tuple(joined)


def _outside(row: Row, cut: Row) -> Iterator[Row]:
    if row.m_min < cut.m_min:
        yield replace(row, m_max=min(row.m_max or cut.m_min, cut.m_min - 1))
    if cut.m_max is not None and (row.m_max is None or row.m_max > cut.m_max):
        yield replace(row, m_min=max(row.m_min, cut.m_max + 1))
