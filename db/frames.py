"""The history and the rows in force, as data frames."""

import dataclasses
import json
from collections.abc import Set
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from gemmtune.db import decisions, query, rows, schema, store
from gemmtune.db.connection import DEFAULT_LOCATION, Database, Location
from gemmtune.db.selectors import Selectors
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Environment, Key
from gemmtune.kernels.core.table import Timing
from gemmtune.kernels.core.table_file import row_fields

if TYPE_CHECKING:
    import pandas as pd

CHUNK = 20_000
STAGES = ("screen", "race", "audit")
_ENVIRONMENT = ("device", "arch", "sm_count", "driver", "compiler", "torch")
_ROW = ("m_min", "m_max", "instance", "kbatch", *Timing.__match_args__, "source")
_MEASURED = [column.name for column in schema.measurements.c if not column.name.endswith("id")]
_IDS = ["run_id", "environment_id", "key_id"]


def winners(db: Location = DEFAULT_LOCATION, **selectors: Any) -> "pd.DataFrame":
    """The rows in force, each with the run that last changed its entry. The selectors are `best_config`'s."""
    import pandas as pd

    database, wanted = Database(db), Selectors.of(selectors)
    entries, rules = query.among(store.accepted_table(database), wanted), store.rules(database)
    with database.reading() as connection:
        last = decisions.standing(connection)
    records: list[dict[str, Any]] = []
    for entry in entries:
        own, run = rules.on(*entry.place), {"run": last[entry.place].run, "accepted_at": last[entry.place].at}
        context = _environment(entry.environment) | {"op": entry.key.op} | _fields(entry.key) | run
        records += (context | row_fields(row) | {"pinned": bool(own.pin(row.m_min))} for row in entry.rows)
    fields = dict.fromkeys(["n", "k", *(name for entry in entries for name in _fields(entry.key))])
    frame = pd.DataFrame(records, columns=[*_ENVIRONMENT, "op", *fields, *_ROW, "pinned", "run", "accepted_at"])
    return frame.astype({"m_max": "Int64", "measured_m": "Int64"})


def measurements(
    db: Location = DEFAULT_LOCATION,
    *,
    m: Any = None,
    run: str | None = None,
    stage: str | None = None,
    instance: str | None = None,
    **selectors: Any,
) -> "pd.DataFrame":
    """Every measurement with its run, environment and key, failures included.

    The filters are one M or several, the start of a run's uuid, a stage, an instance's name, `n`, `k`, and
    `best_config`'s selectors.
    """
    import numpy as np
    import pandas as pd

    table, database, wanted = schema.measurements.c, Database(db), Selectors.of(selectors)
    if stage not in (None, *STAGES):
        raise InputError(f"there is no stage {stage!r}; choose from {', '.join(STAGES)}")
    conditions = [table[name] == value for name, value in (("stage", stage), ("instance", instance)) if value]
    if m is not None:
        ms = m if isinstance(m, Set) else np.ravel(m).tolist()
        conditions.append(table.m.in_([query.whole("M", each) for each in ms]))
    with database.reading() as connection:
        if run is not None:
            uuid = decisions.run_end(connection, str(run), database.name).uuid
            conditions.append(table.run_id.in_(sa.select(schema.runs.c.id).filter_by(uuid=uuid)))
        frame = _measured(connection, [*conditions, *_selected(connection, wanted)])
        runs, environments, keys = (
            _spread(frame[name], own) for name, own in zip(_IDS, _contexts(connection), strict=True)
        )
        frame["chosen"] = _chosen(connection, frame)
    parts = runs, environments, keys[["op"]], frame[_MEASURED], keys.drop(columns="op"), frame[["chosen"]]
    return pd.concat(parts, axis=1)


def _selected(connection: sa.Connection, wanted: Selectors) -> list[sa.ColumnElement[bool]]:
    if not wanted.values:
        return []
    keys = {row.id: key for row in connection.execute(sa.select(schema.keys)) if (key := rows.key_of(row))}
    found = connection.execute(sa.select(schema.environments.c.id, *rows.CONTEXT[:3]).join(schema.devices))
    devices = {row.id: rows.device_of(row) for row in found}
    places = wanted.among((key, device) for key in keys.values() for device in set(devices.values()))
    own_keys, own_devices = {key for key, _ in places}, {device for _, device in places}
    return [
        schema.measurements.c.key_id.in_([number for number, key in keys.items() if key in own_keys]),
        schema.measurements.c.environment_id.in_([number for number, each in devices.items() if each in own_devices]),
    ]


def _measured(connection: sa.Connection, conditions: list[sa.ColumnElement[bool]]) -> "pd.DataFrame":
    """In chunks, and with one string for all equal texts: it is Python's objects that take the memory."""
    import pandas as pd

    table, names = schema.measurements.c, [*_IDS, *_MEASURED]
    columns = (sa.cast(table[name], sa.Text) if name == "samples_us" else table[name] for name in names)
    found = connection.execute(
        sa.select(*columns).where(*conditions).order_by(table.id).execution_options(yield_per=CHUNK)
    )
    texts: dict[str | None, str | None] = {}
    chunks = []
    for batch in found.partitions():
        chunk: dict[str, Any] = dict(zip(names, zip(*batch, strict=True), strict=True))
        for name in ("instance", "source", "stage", "failure"):
            chunk[name] = pd.Series([texts.setdefault(text, text) for text in chunk[name]], dtype=object)
        chunk["samples_us"] = json.loads(f"[{','.join(chunk['samples_us'])}]")
        chunks.append(pd.DataFrame(chunk).astype(dict.fromkeys(("time_us", "anchor_us", "error"), float)))
    return pd.concat(chunks, ignore_index=True).infer_objects() if chunks else pd.DataFrame(columns=names)


def _contexts(connection: sa.Connection) -> list[dict[int, dict[str, Any]]]:
    """The columns that a run, an environment and a key add, by id."""
    runs = connection.execute(sa.select(schema.runs)).all()
    environments = connection.execute(sa.select(schema.environments.c.id, *rows.CONTEXT[:6]).join(schema.devices)).all()
    keys = connection.execute(sa.select(schema.keys)).all()
    return [
        {row.id: {"run": row.uuid, "started_at": row.started_at} for row in runs},
        {row.id: _environment(rows.environment_of(row)) for row in environments},
        {
            row.id: {"op": row.op} | (_fields(key) if (key := rows.key_of(row)) else json.loads(row.fields))
            for row in keys
        },
    ]


def _spread(ids: "pd.Series[int]", context: dict[int, dict[str, Any]]) -> "pd.DataFrame":
    import pandas as pd

    places, used = pd.factorize(ids)
    columns = None if len(used) else list(next(iter(context.values()), {"op": None}))
    return pd.DataFrame([context[number] for number in used], columns=columns).take(places).reset_index(drop=True)


def _chosen(connection: sa.Connection, frame: "pd.DataFrame") -> Any:
    """Whether the run that measured a config chose it, for that M."""
    import numpy as np

    selections, own = schema.selections.c, schema.selection_rows.c
    last = sa.select(*selections[*_IDS], sa.func.max(selections.id)).group_by(*selections[*_IDS])
    latest = {tuple(ids): number for *ids, number in connection.execute(last)}
    rows_of = sa.select(own.m_min, own.instance, own.kbatch, own.time_us.is_not(None)).order_by(own.m_min)
    rows_of = rows_of.where(own.selection_id == sa.bindparam("id"))
    ms, instances, kbatches = (np.asarray(frame[name]) for name in ("m", "instance", "kbatch"))
    chosen = np.zeros(len(frame), bool)
    groups: dict[Any, Any] = frame.groupby(_IDS).indices
    for ids, places in groups.items():
        if ids in latest:
            starts, names, splits, is_timed = map(
                np.array, zip(*connection.execute(rows_of, {"id": latest[ids]}), strict=True)
            )
            row = np.searchsorted(starts, ms[places], side="right") - 1
            chosen[places] = (names[row] == instances[places]) & (splits[row] == kbatches[places]) & is_timed[row]
    return chosen


def _environment(environment: Environment) -> dict[str, Any]:
    device, *software = dataclasses.astuple(environment)
    return dict(zip(_ENVIRONMENT, (*device, *software), strict=True))


def _fields(key: Key) -> dict[str, Any]:
    return {field.name: getattr(key, field.name) for field in dataclasses.fields(key)} | key.fields
