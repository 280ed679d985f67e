"""Turns winners at single values of M into rows that cover every M."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from gemmtune.kernels.core.buckets import bucket_below
from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.core.table import Entry, Row, Timing
from gemmtune.kernels.dispatch import catalog, orders
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.kernels.dispatch.fallback import fallbacks
from gemmtune.tuner.measure.worker import Worker
from gemmtune.tuner.selection.race import TIE, Race, Winner

MIN_STEP, MAX_STEPS = 16, 8  # between two winners. Tensor cores take rows sixteen at a time.


def make_row(key: Key, m_min: int, m_max: int | None, config: Config, timing: Timing | None = None) -> Row:
    return Row(m_min, m_max, config, catalog.source_hash(key, config), timing)


def default_rows(key: Key, device: Device, defaults: Dispatcher, in_order: str | None = None) -> list[Row]:
    """What serves each M of a key that the user has not tuned."""
    tops = sorted(defaults.breakpoints(key, device))
    return [
        make_row(key, below + 1, top, defaults.resolve(Problem(key, below + 1), device, in_order))
        for below, top in zip([0, *tops], [*tops, None], strict=True)
    ]


def winners_rows(key: Key, winners: Sequence[Winner], worker: Worker | None, previous: Entry | None) -> list[Row]:
    """A winner covers its bucket up to its own M. With a worker, less what the winner below proves to do better."""
    rows: list[Row] = []
    for below, winner in zip([None, *winners], winners, strict=False):
        start = bucket_below(winner.m) + 1
        if below and below.m + 1 >= start:
            end = _crossover(key, below, winner, worker) if worker and not winner.is_incumbent else below.m
            rows[-1], start = replace(rows[-1], m_max=end), end + 1
        elif below:
            rows[-1] = replace(rows[-1], m_max=min(start - 1, _reach(key, below.m, previous) or start))
        rows.append(make_row(key, start, winner.m, winner.config, winner.timing))
    if winners:
        rows[-1] = replace(rows[-1], m_max=_reach(key, winners[-1].m, previous))
    return rows


def _reach(key: Key, m: int, previous: Entry | None) -> int | None:
    """The last M for a winner at `m`. Past the key's buckets it is the best guess, up to the next chosen row."""
    if m < key.buckets[-1]:
        return m
    if previous is None:
        return None
    device, order = previous.device, orders.order_of(previous)
    for row in previous.rows:
        if row.timing and row.timing.measured_m > m:
            return max(m, row.m_min - 1)
        if row.m_min > m and row.config not in fallbacks(Problem(key, row.m_min), device, None, order)[:1]:
            return row.m_min - 1
    return None


def _crossover(key: Key, below: Winner, above: Winner, worker: Worker) -> int:
    """The last M at which `below` is faster, by bisection."""
    if below.config == above.config:
        return below.m
    step = max(MIN_STEP, (above.m - below.m) // MAX_STEPS)
    tops = range(below.m - below.m % step + step, above.m, step)

    def above_keeps_up(m: int) -> bool:
        race = Race(worker, Problem(key, m), [below.config, above.config])
        if len(race.finishers) < 2:
            return below.config not in race.finishers
        return race.ratio(above.config, below.config).mean <= TIE

    return [below.m, *tops][bisect.bisect_left(tops, True, key=above_keeps_up)]


def spread(rows: Sequence[Row]) -> list[Row]:
    """Rows without times that give every M the config of the nearest row that has them."""
    timed = [row for row in rows if row.timing] or rows
    tops = [math.isqrt((low.m_max or 0) * high.m_min) for low, high in itertools.pairwise(timed)]
    spans = zip(timed, [0, *tops], [*tops, None], strict=True)
    return [replace(row, m_min=below + 1, m_max=top, timing=None) for row, below, top in spans]


def unspread(rows: Sequence[Row], default: Config) -> list[Row]:
    """Those that were measured or imported, and not merely guessed."""
    guesses = {default, *(row.config for row in rows if row.timing)}
    return [row for row in rows if row.timing or row.config not in guesses]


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
