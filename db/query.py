"""Questions that users ask of a database."""

import dataclasses
import operator
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, SupportsIndex

from gemmtune.db import store
from gemmtune.db.connection import DEFAULT_LOCATION, Database, Location
from gemmtune.db.selectors import Selectors, describe
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.errors import InputError, NotTunedError
from gemmtune.kernels.core.params import Params, stored_params
from gemmtune.kernels.core.problem import Config
from gemmtune.kernels.core.table import Entry, Table

TableName = str | os.PathLike[str]  # a table file, or SHIPPED
SHIPPED = "shipped"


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
    params: Params | None = dataclasses.field(default=None, hash=False)  # the keywords of a @tunable kernel

    @property
    def config(self) -> Config:
        """For `int4_gemm(..., config=)`."""
        return Config(self.instance, self.kbatch)


def best_config(
    m: SupportsIndex,
    n: SupportsIndex,
    k: SupportsIndex,
    db: Location = DEFAULT_LOCATION,
    *,
    table: TableName | None = None,
    **selectors: Any,
) -> BestConfig:
    """The config that the exported table gives this problem. Raises LookupError if the shape was not tuned.

    `table` is a table file or "shipped", to ask in place of the database. The selectors are `op`, `device` (any part
    of its name) and the key's fields, such as `dtype` and `group_size`.
    """
    m, n, k = sizes(m, n, k)
    entry = only_answer(list(select(db, Selectors.of(selectors | {"n": n, "k": k}), table=table)))
    row = entry.row(m)
    timing = dataclasses.asdict(row.timing) if row.timing else {}
    place = entry.device.name, row.m_min, row.m_max
    return BestConfig(
        row.config.instance, row.config.kbatch, *place, **timing, params=stored_params(entry.key, row.config)
    )


def sizes(m: SupportsIndex, n: SupportsIndex, k: SupportsIndex) -> tuple[int, int, int]:
    m, n, k = map(whole, "MNK", (m, n, k))
    if m < 0 or not 0 < n < 1 << 31 or not 0 < k < 1 << 31:
        raise InputError(f"M must be at least 0, and N and K from 1 to 2^31 - 1, not M={m}, N={n}, K={k}")
    return m, n, k


def whole(name: str, value: Any) -> int:
    """Also from a float without a fraction, as a row of a data frame gives it."""
    try:
        return int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be a whole number, not {value!r}") from None


def select(db: Location, selectors: Selectors, run: str | None = None, table: TableName | None = None) -> Table:
    """The entries that match: those in force now, or after a `run`, or those of a `table`."""
    if table is not None and run is not None:
        raise InputError("a table file has no runs; give either a table or a run")
    if table is not None:
        name, found = "the shipped table" if table == SHIPPED else os.fspath(table), read_table(table)
    elif run is not None:
        name, found = (database := Database(db)).name, store.table_after(database, str(run))
    else:
        n, k = selectors.values.get("n"), selectors.values.get("k")
        shape = (n, k) if isinstance(n, int) and isinstance(k, int) else None
        name, found = (database := Database(db)).name, store.accepted_table(database, shape)
    if not (entries := among(found, selectors)):
        forgotten = store.forgetting(database, selectors) if table is None and run is None else None
        way_out = f"; {forgotten} stands, until `gemmtune rules --remove {forgotten.id}`" if forgotten else ""
        raise NotTunedError(f"{name} has nothing tuned{selectors.scope}{way_out}")
    return Table(entries)


def read_table(name: TableName) -> Table:
    return table_file.read(table_file.SHIPPED if name == SHIPPED else Path(name).expanduser())


def among(entries: Iterable[Entry], selectors: Selectors) -> list[Entry]:
    by_place = {entry.place: entry for entry in entries}
    return [by_place[place] for place in selectors.among(by_place)]


def of_one_kind(entries: Sequence[Entry]) -> Sequence[Entry]:
    """Those that serve a call which asks for neither batch invariance nor fp8 activations, as far as there are any.

    As in the dispatcher, an entry of a recorded routing outranks the default's.
    """
    entries = [entry for entry in entries if not entry.key.batch_invariant] or entries
    entries = [entry for entry in entries if getattr(entry.key, "activations", "") != "fp8"] or entries
    outranked = {(entry.key.as_called, entry.device) for entry in entries if entry.key.as_called != entry.key}
    return [entry for entry in entries if (entry.key, entry.device) not in outranked]


def only_answer(entries: Sequence[Entry]) -> Entry:
    """The one entry of an (N, K). If there are several, the error lists them."""
    if len(entries := of_one_kind(entries)) > 1:
        choices = "; ".join(describe(*entry.place) for entry in entries)
        raise InputError(f"{entries[0].key.n}x{entries[0].key.k} has several answers; select one of: {choices}")
    return entries[0]
