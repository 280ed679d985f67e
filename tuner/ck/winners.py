"""Chooses a key's rows from all that was measured for it on one device."""

import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from gemmtune.db.measurement import Measurement
from gemmtune.kernels.core.errors import TuningError
from gemmtune.kernels.core.keys.ck import CkKey
from gemmtune.kernels.core.problem import Config, Environment
from gemmtune.kernels.core.table import Entry, Row, Timing
from gemmtune.kernels.families.ck import instances
from gemmtune.kernels.families.ck.instances import FALLBACK

_NOT_MEASURED = 0.0


@dataclass(frozen=True)
class Record:
    environment: Environment
    measurement: Measurement


def choose(key: CkKey, history: Sequence[Record]) -> Entry:
    """`history` is oldest first. The winner at an M serves down to the measured M below it."""
    environment = history[-1].environment
    # A log does not show whether verification was on, so no later time clears a failure.
    barred = {each.measurement.config for each in history if each.measurement.failure}
    rows: list[Row] = []
    for contest in _contests(key, history):
        if runners := [each.measurement for each in contest if each.measurement.config not in barred]:
            best = min(runners, key=lambda each: (each.time_us, each.config.kbatch))
            timing = _timing(best, runners) if contest[0].environment == environment else None
            _extend(rows, best.problem.m, best.config, timing)
    if not rows:
        raise TuningError(f"every config that was measured for {key} has failed verification")
    _finish(key, rows, barred)
    return Entry(environment, key, tuple(rows))


def _contests(key: CkKey, history: Sequence[Record]) -> Iterator[list[Record]]:
    """For each M, ascending: every config's latest result, in the environment that measured this M last."""
    last = {each.measurement.problem.m: each.environment for each in history}
    latest: dict[int, dict[Config, Record]] = {m: {} for m in sorted(last)}
    for each in history:
        if each.environment == last[m := each.measurement.problem.m]:
            latest[m][each.measurement.config] = each
    swept = set(instances.kbatches(key))
    gaps = {m: lacking for m, found in latest.items() if (lacking := swept - {config.kbatch for config in found})}
    if gaps:
        values = ", ".join(map(str, sorted(gaps[min(gaps)])))
        more = f", and {len(gaps) - 1} more values of M have gaps" if len(gaps) > 1 else ""
        warnings.warn(f"{key}: KBatch {values} is legal but was not measured at M={min(gaps)}{more}", stacklevel=1)
    return (list(found.values()) for found in latest.values())


def _timing(best: Measurement, runners: Sequence[Measurement]) -> Timing:
    """ckProfiler gives a mean with no spread, and races no baseline."""
    fallback_us = next((each.time_us for each in runners if each.config == FALLBACK), _NOT_MEASURED)
    return Timing(best.problem.m, best.time_us, best.time_us, best.time_us, fallback_us, _NOT_MEASURED)


def _extend(rows: list[Row], m_max: int | None, config: Config, timing: Timing | None) -> None:
    if rows and (rows[-1].config, bool(rows[-1].timing)) == (config, bool(timing)):
        rows[-1] = replace(rows[-1], m_max=m_max, timing=timing)
    else:
        rows.append(Row((rows[-1].m_max or 0) + 1 if rows else 1, m_max, config, "", timing))


def _finish(key: CkKey, rows: list[Row], barred: Collection[Config]) -> None:
    """A small M's winner would be slow at a large one, so the fallback serves those, if it can."""
    top = rows[-1]
    if (top.m_max or 0) >= key.buckets[-1]:
        _extend(rows, None, top.config, top.timing)
    elif FALLBACK in barred or instances.BY_NAME[FALLBACK.instance].why_not(key, FALLBACK.kbatch):
        _extend(rows, None, top.config, None)
    else:
        _extend(rows, None, FALLBACK, None)
