"""The configs that failed, with their repeats counted."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from gemmtune.db import query, store
from gemmtune.db.connection import Database
from gemmtune.kernels.core.keys.registry import KEY_TYPES, make_key
from gemmtune.kernels.core.problem import Config, Device, FieldValue, Key


@dataclass(frozen=True)
class Failure:
    """One config's failures on one key and device. The M, reason and time are those of the latest."""

    key: Key
    device: Device
    config: Config
    count: int
    m: int
    reason: str
    at: datetime


def failures(database: Database, selectors: Mapping[str, FieldValue | None]) -> list[Failure]:
    """Latest first. They include keys that have no rows, as when every config failed."""
    found: dict[tuple[Key, Device, Config], Failure] = {}
    for record in store.measurement_records(database, only_failures=True):
        if record["op"] not in KEY_TYPES:
            continue
        key = make_key(record["op"], {name: record[name] for name in KEY_TYPES[record["op"]].__match_args__})
        device = Device(record["device"], record["arch"], record["sm_count"])
        if query.matches(key, device, selectors):
            place = key, device, Config(record["instance"], record["kbatch"])
            count = found.pop(place).count + 1 if place in found else 1
            found[place] = Failure(*place, count, record["m"], record["failure"], record["started_at"])
    return list(reversed(found.values()))
