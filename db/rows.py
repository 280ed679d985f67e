"""Between gemmtune's values and the database's rows."""

import dataclasses
import functools
import itertools
import json
from typing import Any

import sqlalchemy as sa

from gemmtune.db import schema
from gemmtune.kernels.core.keys.registry import KEY_TYPES, make_key
from gemmtune.kernels.core.problem import Config, Device, Environment, Key
from gemmtune.kernels.core.table import Entry, Row, Timing

# The columns that `with_context` adds.
CONTEXT = (
    schema.devices.c.name.label("device"),
    *schema.devices.c["arch", "sm_count"],
    *schema.environments.c["driver", "compiler", "torch"],
    *schema.keys.c["op", "fields"],
)


def with_context(table: sa.Table) -> sa.Join:
    return table.join(schema.keys).join(schema.environments).join(schema.devices)


_ROW_COLUMNS = ("m_min", "m_max", "instance", "kbatch", "source", *Timing.__match_args__)
_ENTRY_ROWS = (
    sa.select(*schema.selection_rows.c[*_ROW_COLUMNS, "selection_id"], *CONTEXT)
    .select_from(with_context(schema.selections).join(schema.selection_rows))
    .order_by(*schema.selection_rows.c["selection_id", "m_min"])
)


def device_of(row: sa.Row[Any]) -> Device:
    return Device(row.device, row.arch, row.sm_count)


def environment_of(row: sa.Row[Any]) -> Environment:
    return Environment(device_of(row), row.driver, row.compiler, row.torch)


def key_of(row: sa.Row[Any]) -> Key:
    return _parse_key(row.op, row.fields)


def entries(connection: sa.Connection, selection_ids: sa.Select[Any] | list[int]) -> dict[int, Entry]:
    """These selections by id, less those of operations that a later release added."""
    found = connection.execute(_ENTRY_ROWS.where(schema.selection_rows.c.selection_id.in_(selection_ids))).all()
    groups = {number: list(group) for number, group in itertools.groupby(found, lambda row: row.selection_id)}
    return {
        number: Entry(environment_of(group[0]), key_of(group[0]), tuple(map(_row_of, group)))
        for number, group in groups.items()
        if group[0].op in KEY_TYPES
    }


def _row_of(row: sa.Row[Any]) -> Row:
    """By position, since reading columns by name takes most of a query's time."""
    m_min, m_max, instance, kbatch, source, *timing = row[: len(_ROW_COLUMNS)]
    return Row(m_min, m_max, Config(instance, kbatch), source, None if timing[0] is None else Timing(*timing))


def key_columns(key: Key) -> dict[str, object]:
    return {"n": key.n, "k": key.k, "op": key.op, "fields": json.dumps(key.fields, sort_keys=True)}


def is_key(key: Key) -> sa.ColumnElement[bool]:
    return sa.and_(*(schema.keys.c[name] == value for name, value in key_columns(key).items()))


def is_device(device: Device) -> sa.ColumnElement[bool]:
    return sa.and_(*(schema.devices.c[name] == value for name, value in dataclasses.asdict(device).items()))


def key_id(connection: sa.Connection, key: Key) -> int:
    return find_or_add(connection, schema.keys, **key_columns(key))


def environment_id(connection: sa.Connection, environment: Environment) -> int:
    columns = dataclasses.asdict(environment)
    device_id = find_or_add(connection, schema.devices, **columns.pop("device"))
    return find_or_add(connection, schema.environments, device_id=device_id, **columns)


def add(connection: sa.Connection, table: sa.Table, **values: object) -> int:
    return int(connection.execute(table.insert().values(**values)).inserted_primary_key[0])  # type: ignore[index]


def find_or_add(connection: sa.Connection, table: sa.Table, **values: object) -> int:
    found: int | None = connection.scalar(sa.select(table.c.id).filter_by(**values))
    return add(connection, table, **values) if found is None else found


@functools.lru_cache(maxsize=4096)
def _parse_key(op: str, fields: str) -> Key:
    return make_key(op, json.loads(fields))
