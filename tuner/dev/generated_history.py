"""A long history of nightly runs, in the first schema so that every release can open it."""

import itertools
import json
import random
import statistics
import uuid
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from gemmtune.db.connection import migrate
from gemmtune.kernels.core.buckets import M_BUCKETS
from gemmtune.kernels.core.problem import Environment, Key

MEASUREMENTS_A_KEY = 200  # in each run
INSTANCES = [f"cpu-{m}x{n}x256" for m in (64, 512) for n in (128, 256, 512)]
Records = Iterator[tuple[str, list[dict[str, Any]]]]  # each table's name, with rows for it


def write(path: Path, keys: Sequence[Key], runs: int, last: Environment, source: str) -> None:
    """Each run has a new driver, and so replaces every entry. The last has this environment and source hash."""
    with sa.create_engine(f"sqlite:///{path}", poolclass=sa.NullPool).begin() as connection:
        migrate(connection, "0001")
        (tables := sa.MetaData()).reflect(connection)
        for name, rows in _records(keys, runs, last, source, random.Random(0)):
            connection.execute(tables.tables[name].insert(), rows)


def _records(keys: Sequence[Key], runs: int, last: Environment, source: str, chance: random.Random) -> Records:
    key_ids, selection_ids = range(1, len(keys) + 1), itertools.count(1)
    yield "devices", [vars(last.device)]
    yield (
        "keys",
        [{"n": key.n, "k": key.k, "op": key.op, "fields": json.dumps(key.fields, sort_keys=True)} for key in keys],
    )
    for run in range(1, runs + 1):
        name, at = str(uuid.UUID(int=chance.getrandbits(128))), datetime(2025, 1, 1) + timedelta(days=run)
        driver = last.driver if run == runs else f"earlier {run}"
        yield "runs", [{"uuid": name, "started_at": at}]
        yield "environments", [{"device_id": 1, "driver": driver, "compiler": last.compiler, "torch": last.torch}]
        for key_id, selection_id in zip(key_ids, selection_ids, strict=False):
            ids = {"run_id": run, "environment_id": run, "key_id": key_id}
            yield "measurements", [ids | each | _config(source, chance) for each in _measurements(chance)]
            yield "selections", [ids | {"accepted_by": name, "accepted_at": at}]
            yield (
                "selection_rows",
                [{"selection_id": selection_id} | row | _config(source, chance) for row in _rows(chance)],
            )
            if run == runs:
                yield "accepted", [{"key_id": key_id, "device_id": 1, "selection_id": selection_id}]


def _measurements(chance: random.Random) -> Iterator[dict[str, Any]]:
    for m in itertools.islice(itertools.cycle(M_BUCKETS), MEASUREMENTS_A_KEY):
        samples = [_time_us(chance), _time_us(chance)]
        yield {
            "m": m,
            "stage": "screen",
            "samples_us": samples,
            "time_us": statistics.median_low(samples),
            "error": 0.1,
        }


def _rows(chance: random.Random) -> Iterator[dict[str, Any]]:
    """The longest entry that the buckets give: no two are joined."""
    for below, m in itertools.pairwise((0, *M_BUCKETS)):
        times = {name: _time_us(chance) for name in ("time_us", "low_us", "high_us", "fallback_us", "anchor_us")}
        yield {"m_min": below + 1, "m_max": None if m == M_BUCKETS[-1] else m, "measured_m": m, **times}


def _config(source: str, chance: random.Random) -> dict[str, Any]:
    return {"instance": chance.choice(INSTANCES), "kbatch": chance.choice((1, 2, 4)), "source": source}


def _time_us(chance: random.Random) -> float:
    return round(chance.uniform(10, 1000), 2)
