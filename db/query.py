"""Questions that users ask of a database."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gemmtune.db import store
from gemmtune.db.connection import DEFAULT_LOCATION, Database, Location
from gemmtune.kernels.core.errors import InputError, NotTunedError
from gemmtune.kernels.core.keys.registry import KEY_TYPES
from gemmtune.kernels.core.problem import Config, Device, FieldValue, Key
from gemmtune.kernels.core.table import Entry, Table

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class BestConfig:
    """The row that serves an M. Its times are in microseconds at `measured_m`, and None if it was not tuned."""

    instance: str
    kbatch: int
    device: str
    m_min: int
    m_max: int | None
    measured_m: int | None = None
    time_us: float | None = None
    low_us: float | None = None
    high_us: float | None = None
    fallback_us: float | None = None
    anchor_us: float | None = None

    @property
    def config(self) -> Config:
        """For `int4_gemm(..., config=)`."""
        return Config(self.instance, self.kbatch)


def best_config(m: int, n: int, k: int, db: Location = DEFAULT_LOCATION, **selectors: FieldValue | None) -> BestConfig:
    """The config that the exported table gives this problem. Raises LookupError if the shape was not tuned.

    The selectors are `op`, `device` (any part of its name) and the key's fields, such as `dtype` and `group_size`.
    """
    if m < 0 or not 0 < n < 1 << 31 or not 0 < k < 1 << 31:
        raise InputError(f"M must be at least 0, and N and K from 1 to 2^31 - 1, not M={m}, N={n}, K={k}")
    entry = only_answer(list(select(db, selectors, (n, k))))
    row = entry.row(m)
    timing = dataclasses.asdict(row.timing) if row.timing else {}
    return BestConfig(row.config.instance, row.config.kbatch, entry.device.name, row.m_min, row.m_max, **timing)


def measurements(db: Location = DEFAULT_LOCATION) -> "pd.DataFrame":
    """Every measurement with its run, environment and key, failures included."""
    import pandas as pd

    return pd.DataFrame(store.measurement_records(Database(db)))


def select(
    db: Location,
    selectors: Mapping[str, FieldValue | None],
    shape: tuple[int, int] | None = None,
    run: str | None = None,
) -> Table:
    """The entries in force, now or after a `run`, that match. A selector that is None matches anything."""
    known = {"op", "device"}.union(*(key_type.__match_args__ for key_type in KEY_TYPES.values()))
    if unknown := sorted(selectors.keys() - known):
        raise InputError(f"there is no selector {unknown[0]!r}; choose from {', '.join(sorted(known))}")
    wanted = {name: value for name, value in selectors.items() if value is not None}
    database = Database(db)
    table = store.accepted_table(database, shape) if run is None else store.table_after(database, run)
    entries = [entry for entry in table if matches(entry.key, entry.device, wanted)]
    if not entries:
        what = " ".join([*(["{}x{}".format(*shape)] if shape else []), *(f"{a}={b}" for a, b in wanted.items())])
        raise NotTunedError(f"{database.name} has nothing tuned" + (f" for {what}" if what else ""))
    # A whole name picks that device, even if it is also part of another's name.
    return Table([entry for entry in entries if entry.device.name == wanted.get("device")] or entries)


def matches(key: Key, device: Device, selectors: Mapping[str, FieldValue | None]) -> bool:
    fields = {"op": key.op, **key.fields}
    return all(
        str(value).lower() in device.name.lower() if name == "device" else fields.get(name) == value
        for name, value in selectors.items()
        if value is not None
    )


def only_answer(entries: Sequence[Entry]) -> Entry:
    """The one entry of an (N, K). If there are several, the error lists them."""
    if len(entries) > 1:
        choices = "; ".join(f"{entry.key} on {entry.device.name}" for entry in entries)
        raise InputError(f"{entries[0].key.n}x{entries[0].key.k} has several answers; select one of: {choices}")
    return entries[0]
