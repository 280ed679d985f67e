"""The JSON form of a table. docs/formats.md describes it."""

import dataclasses
import json
import math
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.registry import KEY_TYPES, make_key
from gemmtune.kernels.core.problem import Config, Device, Environment
from gemmtune.kernels.core.table import Entry, Row, Table, Timing

FORMAT, VERSION = "gemmtune-table", 1
MAX_FILE_MB = 64

T = TypeVar("T")


def dumps(table: Table) -> str:
    """One row to a line, so that a diff shows which rows changed."""
    entries = ",\n".join(map(_dump_entry, table))
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": [\n{entries}\n]}}\n'


class NewerTableError(InputError):
    """A table that a later release wrote."""


def read(path: Path) -> Table:
    with path.open("rb") as file:
        content = file.read((MAX_FILE_MB << 20) + 1)
    try:
        if len(content) > MAX_FILE_MB << 20:
            raise InputError(f"a table may have at most {MAX_FILE_MB} MB")
        document = json.loads(content, parse_float=_number, parse_constant=_number, object_pairs_hook=_object)
        table, unknown_ops = _parse(document)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
    except (ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None
    for op in sorted(unknown_ops):  # A later release's, or else misspelt.
        warnings.warn(f"{path}: this gemmtune has no operation {op!r}, and passes over its entries", stacklevel=1)
    return table


def row_fields(row: Row) -> dict[str, Any]:
    timing = dataclasses.asdict(row.timing) if row.timing else {}
    return {"m_min": row.m_min, "m_max": row.m_max, **dataclasses.asdict(row.config), "source": row.source, **timing}


def _row_from_fields(fields: Mapping[str, Any]) -> Row:
    m_max = None if fields.get("m_max") is None else _get(fields, "m_max", int)
    timing = None if fields.get("time_us") is None else _build(Timing, fields)
    source = _get(fields, "source", str) if "source" in fields else ""
    return Row(_get(fields, "m_min", int), m_max, _build(Config, fields), source, timing)


def _dump_entry(entry: Entry) -> str:
    head = json.dumps({"op": entry.key.op, "key": entry.key.fields, **dataclasses.asdict(entry.environment)})
    rows = ",\n".join(f"  {json.dumps(row_fields(row))}" for row in entry.rows)
    return f' {head[:-1]}, "rows": [\n{rows}\n ]}}'


def _number(text: str) -> int | float:
    """JSON has one kind of number, and some programs write 16 as 16.0."""
    if not math.isfinite(value := float(text)):
        raise InputError(f"{text[:40]} is not a finite number")
    return int(value) if value.is_integer() else value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise InputError(f"{json.dumps(name)[:40]} is given twice in one object, with different values")
    return found


def _parse(document: object) -> tuple[Table, set[str]]:
    """The table, and the operations that were left out of it."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError("this is not a gemmtune table")
    if _get(document, "version", int) > VERSION:
        raise NewerTableError(
            f"the table has version {document['version']}, newer than this gemmtune reads; upgrade it"
        )
    entries, unknown_ops = [], set()
    for number, fields in enumerate(_objects(document, "entries"), 1):
        try:
            if _get(fields, "op", str) in KEY_TYPES:
                entries.append(_parse_entry(fields))
            else:
                unknown_ops.add(fields["op"])
        except InputError as error:
            raise InputError(f"entry {number}: {error}") from None
    return Table(entries), unknown_ops


def _parse_entry(fields: Mapping[str, Any]) -> Entry:
    device = _build(Device, _get(fields, "device", dict))
    environment = _build(Environment, {**fields, "device": device})
    rows = tuple(_parse_row(row, number) for number, row in enumerate(_objects(fields, "rows"), 1))
    return Entry(environment, make_key(fields["op"], _get(fields, "key", dict)), rows)


def _parse_row(fields: Mapping[str, Any], number: int) -> Row:
    try:
        return _row_from_fields(fields)
    except InputError as error:
        raise InputError(f"row {number}: {error}") from None


def _build(kind: type[T], fields: Mapping[str, Any]) -> T:
    return kind(**{name: _get(fields, name, wanted) for name, wanted in kind.__annotations__.items()})


def _objects(fields: Mapping[str, Any], name: str) -> list[dict[str, Any]]:
    items = _get(fields, name, list)
    if not all(isinstance(item, dict) for item in items):
        raise InputError(f'"{name}" must be a list of objects')
    return items


def _get(fields: Mapping[str, Any], name: str, kind: type[T]) -> T:
    if name not in fields:
        raise InputError(f'"{name}" is missing')
    value: Any = float(fields[name]) if (type(fields[name]), kind) == (int, float) else fields[name]
    if type(value) is not kind:
        raise InputError(f'"{name}" must be of type {kind.__name__}, not {json.dumps(value)[:40]}')
    return value
