"""What was measured for one key in one environment, race by race."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from gemmtune.db import rows, schema
from gemmtune.kernels.core.keys.ck import CkKey
from gemmtune.kernels.core.problem import Config, Environment, Key


@dataclass(frozen=True)
class Result:
    config: Config
    source: str
    time_us: float
    baseline_us: float  # 0 if there was none

    def over(self, other: "Result") -> float:
        """Its time over the other's. Baselines, where both have one, cancel the clocks of different races."""
        scale = other.baseline_us / self.baseline_us if self.baseline_us and other.baseline_us else 1
        return scale * self.time_us / other.time_us


@dataclass(frozen=True)
class RecordedRace:
    run: str
    at: datetime
    m: int
    results: dict[Config, Result]


def read(connection: sa.Connection, environment: Environment, key: Key) -> list[RecordedRace]:
    """Oldest first. ckProfiler runs no races, so there its sweeps stand in."""
    stage = "screen" if isinstance(key, CkKey) else "race"
    table, runs = schema.measurements.c, schema.runs.c
    query = (
        sa.select(runs.uuid, runs.started_at, *table["m", "instance", "kbatch", "source", "time_us", "anchor_us"])
        .select_from(rows.with_context(schema.measurements).join(schema.runs))
        .where(rows.is_key(key), rows.is_environment(environment), table.stage == stage)
        .where(table.failure.is_(None), table.time_us > 0)
        .order_by(runs.started_at, runs.id, table.id)
    )
    races: list[RecordedRace] = []
    for run, at, m, instance, kbatch, source, time_us, baseline_us in connection.execute(query):
        # A race's results are stored together, and name each config once.
        config = Config(instance, kbatch)
        if not races or (races[-1].run, races[-1].m) != (run, m) or config in races[-1].results:
            races.append(RecordedRace(run, at, m, {}))
        races[-1].results[config] = Result(config, source, time_us, baseline_us or 0)
    return races


def latest(races: Sequence[RecordedRace], config: Config) -> dict[int, Result]:
    """By M."""
    return {race.m: race.results[config] for race in races if config in race.results}


def failed(connection: sa.Connection, environment: Environment, key: Key) -> set[tuple[Config, str]]:
    """The configs whose last measurement failed, each with its source hash."""
    table = schema.measurements.c
    query = (
        sa.select(table.instance, table.kbatch, table.source)
        .select_from(rows.with_context(schema.measurements))
        .where(rows.is_key(key), rows.is_environment(environment))
        .group_by(table.instance, table.kbatch, table.source)
        .having(sa.func.max(sa.case((table.failure.is_not(None), table.id))) == sa.func.max(table.id))
    )
    return {(Config(instance, kbatch), source) for instance, kbatch, source in connection.execute(query)}
