"""Between gemmtune's values and the database's rows."""

import dataclasses
import functools
import itertools
import json
import operator
from collections.abc import Collection
from typing import Any

import sqlalchemy as sa

from gemmtune.db import schema
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.registry import KEY_TYPES, is_readable, make_key
from gemmtune.kernels.core.problem import Config, Device, Environment, Key
from gemmtune.kernels.core.table import Entry, Row, Timing
from gemmtune.kernels.core.table_file import row_fields

SqlRow = Any  # SQLAlchemy 2.0 and 2.1 disagree on how to type a row of any width.

# The columns that `with_context` adds.
CONTEXT = (
    schema.devices.c.name.label("device"),
    *schema.devices.c["arch", "sm_count"],
    *schema.environments.c["driver", "compiler", "torch"],
    *schema.keys.c["op", "fields"],
)


def with_context(table: sa.Table) -> sa.Join:
    return table.join(schema.keys).join(schema.environments).join(schema.devices)


_ENTRY_HEADS = sa.select(schema.selections.c.id, *CONTEXT).select_from(with_context(schema.selections))
_ENTRY_ROWS = sa.select(
    *schema.selection_rows.c["selection_id", "m_min", "m_max", "instance", "kbatch", "source", *Timing.__match_args__]
).order_by(*schema.selection_rows.c["selection_id", "m_min"])


def device_of(row: SqlRow) -> Device:
    return Device(row.device, row.arch, row.sm_count)


def environment_of(row: SqlRow) -> Environment:
    return Environment(device_of(row), row.driver, row.compiler, row.torch)


def key_of(row: SqlRow) -> Key | None:
    return known_key(row.op, row.fields)


@functools.lru_cache(maxsize=4096)
def _key(op: str, fields: str, key_type: type[Key] | None) -> Key | None:
    values = json.loads(fields)
    return make_key(op, values) if is_readable(op, values) else None


def known_key(op: str, fields: str) -> Key | None:
    """None if it has an operation, a field or a value that a later release added."""
    try:
        return _key(op, fields, KEY_TYPES.get(op))
    except InputError:
        return None


def entries(connection: sa.Connection, selection_ids: sa.Select[Any] | Collection[int]) -> dict[int, Entry]:
    """These selections by id, less those whose key is not known."""
    heads = connection.execute(_ENTRY_HEADS.where(schema.selections.c.id.in_(selection_ids))).all()
    found = connection.execute(_ENTRY_ROWS.where(schema.selection_rows.c.selection_id.in_(selection_ids)))
    groups = {number: tuple(map(_row_of, group)) for number, group in itertools.groupby(found, operator.itemgetter(0))}
    return {head.id: Entry(environment_of(head), key, groups[head.id]) for head in heads if (key := key_of(head))}


def _row_of(row: SqlRow) -> Row:
    """By position, since reading columns by name takes most of a query's time."""
    _, m_min, m_max, instance, kbatch, source, *timing = row
    return Row(m_min, m_max, _config(instance, kbatch), source, None if timing[0] is None else Timing(*timing))


_config = functools.lru_cache(maxsize=4096)(Config)


def add_selection(connection: sa.Connection, run_id: int, entry: Entry, base_id: int | None = None) -> int:
    context = {"environment_id": environment_id(connection, entry.environment), "key_id": key_id(connection, entry.key)}
    number = add(connection, schema.selections, run_id=run_id, base_id=base_id, **context)
    blank = dict.fromkeys(schema.selection_rows.c.keys()) | {"selection_id": number}
    connection.execute(schema.selection_rows.insert(), [blank | row_fields(row) for row in entry.rows])
    return number


def key_columns(key: Key) -> dict[str, object]:
    return {"n": key.n, "k": key.k, "op": key.op, "fields": json.dumps(key.identity, sort_keys=True)}


def is_key(key: Key) -> sa.ColumnElement[bool]:
    return sa.and_(*(schema.keys.c[name] == value for name, value in key_columns(key).items()))


def is_device(device: Device) -> sa.ColumnElement[bool]:
    return sa.and_(*(schema.devices.c[name] == value for name, value in dataclasses.asdict(device).items()))


def is_environment(environment: Environment) -> sa.ColumnElement[bool]:
    software = schema.environments.c["driver", "compiler", "torch"]
    return sa.and_(is_device(environment.device), *(column == getattr(environment, column.name) for column in software))


def key_id(connection: sa.Connection, key: Key) -> int:
    return find_or_add(connection, schema.keys, **key_columns(key))


def environment_id(connection: sa.Connection, environment: Environment) -> int:
    software = {name: getattr(environment, name) for name in ("driver", "compiler", "torch")}
    return find_or_add(connection, schema.environments, device_id=device_id(connection, environment.device), **software)


def device_id(connection: sa.Connection, device: Device) -> int:
    return find_or_add(connection, schema.devices, **dataclasses.asdict(device))


def add(connection: sa.Connection, table: sa.Table, **values: object) -> int:
    return int(connection.execute(table.insert(), values).inserted_primary_key[0])  # type: ignore[index]


def find_or_add(connection: sa.Connection, table: sa.Table, **values: object) -> int:
    found: int | None = connection.scalar(sa.select(table.c.id).filter_by(**values))
    return add(connection, table, **values) if found is None else found
