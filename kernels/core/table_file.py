"""The JSON form of a table. docs/formats.md describes it."""

import dataclasses
import json
import math
import warnings
from pathlib import Path
from typing import Any

import msgspec

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.registry import is_readable, make_key
from gemmtune.kernels.core.problem import Config, Environment
from gemmtune.kernels.core.table import Entry, Row, Table, Timing
from gemmtune.kernels.core.validation import convert, inside

FORMAT, VERSION = "gemmtune-table", 1
MAX_FILE_MB = 64
SHIPPED = Path(__file__).parents[1] / "dispatch" / "data" / "tables.json"


class NewerTableError(InputError):
    """A table that a later release wrote."""


class _Version(msgspec.Struct):
    version: int


class _Entries(msgspec.Struct):
    entries: list[dict[str, Any]]


class _Operation(msgspec.Struct):
    op: str


class _Entry(_Operation):
    key: dict[str, Any]
    rows: list[dict[str, Any]]


class _Row(msgspec.Struct):
    m_min: int
    instance: str
    kbatch: int
    m_max: int | None = None
    source: str = ""


def dumps(table: Table) -> str:
    """One row to a line, so that a diff shows which rows changed."""
    entries = ",\n".join(map(_dump_entry, table))
    return f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": [\n{entries}\n]}}\n'


def read(path: Path) -> Table:
    table, unknown_ops = read_known(path)
    for op in sorted(unknown_ops):  # A later release's, or else misspelt.
        warnings.warn(f"{path}: this gemmtune has no operation {op!r}, and passes over its entries", stacklevel=1)
    return table


def read_known(path: Path) -> tuple[Table, set[str]]:
    """The table, and the operations that were left out of it."""
    with path.open("rb") as file:
        content = file.read((MAX_FILE_MB << 20) + 1)
    try:
        with inside(f"{path}: "):
            if len(content) > MAX_FILE_MB << 20:
                raise InputError(f"a table may have at most {MAX_FILE_MB} MB")
            # msgspec's own decoder reads only UTF-8, and takes the last of two fields with one name.
            return _parse(json.loads(content, parse_float=_number, parse_constant=_number, object_pairs_hook=_object))
    except InputError:
        raise
    except (ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}") from None


def row_fields(row: Row) -> dict[str, Any]:
    timing = vars(row.timing) if row.timing else {}
    return {"m_min": row.m_min, "m_max": row.m_max, **vars(row.config), "source": row.source, **timing}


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
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError("this is not a gemmtune table")
    if (version := convert(document, _Version).version) > VERSION:
        raise NewerTableError(f"the table has version {version}, newer than this gemmtune reads; upgrade it")
    entries, unknown_ops = [], set()
    for number, fields in enumerate(convert(document, _Entries).entries, 1):
        with inside(f"entry {number}: "):
            if is_readable(op := convert(fields, _Operation).op, fields.get("key")):
                entry = convert(fields, _Entry)
                rows = tuple(_parse_row(row, place) for place, row in enumerate(entry.rows, 1))
                entries.append(Entry(convert(fields, Environment), make_key(op, entry.key), rows))
            else:
                unknown_ops.add(op)
    return Table(entries), unknown_ops


def _parse_row(fields: dict[str, Any], number: int) -> Row:
    with inside(f"row {number}: "):
        row, timing = convert(fields, _Row), None if fields.get("time_us") is None else convert(fields, Timing)
    return Row(row.m_min, row.m_max, Config(row.instance, row.kbatch), row.source, timing)
