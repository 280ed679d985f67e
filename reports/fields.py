"""Values as JSON's fields, for the commands that have --json."""

import dataclasses
import json
import math
from datetime import UTC, datetime
from typing import Any

import msgspec

from gemmtune.db.decisions import Decision
from gemmtune.db.rules import Deny, Rule, StoredRule
from gemmtune.kernels.core.problem import Device, Key, Problem
from gemmtune.kernels.core.table import Entry, Row
from gemmtune.kernels.core.table_file import row_fields


def dumps(value: object, indent: int | None = 1) -> str:
    return json.dumps(plain(value), indent=indent)


def of_key(key: Key) -> dict[str, Any]:
    return {"op": key.op, "key": key.fields}


def of_place(key: Key, device: Device) -> dict[str, Any]:
    return of_key(key) | {"device": plain(device)}


def plain(value: Any) -> Any:
    """Keys, entries and rows are as in a table file. Any other dataclass gives its fields."""
    match value:
        case Key():
            return of_key(value)
        case Problem():
            return of_key(value.key) | {"m": value.m}
        case Row():
            return plain(row_fields(value))
        case Entry():
            return plain(of_key(value.key) | vars(value.environment) | {"rows": value.rows})
        case Decision():
            return of_place(*value.place) | {"run": value.run, "verdict": value.verdict, "reasons": value.reasons}
        case StoredRule():
            return plain({"id": value.id, **plain(value.rule), "run": value.run, "since": value.since})
        case msgspec.Struct():
            return _of_rule(value)  # type: ignore[arg-type]
        case datetime():
            return value.replace(tzinfo=UTC).isoformat(timespec="seconds")
        case dict():
            return {name: plain(each) for name, each in value.items()}
        case list() | tuple():
            return [plain(each) for each in value]
        case float() if not math.isfinite(value):  # JSON has no such numbers.
            return None
    if dataclasses.is_dataclass(value):
        found = {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return found.pop("key", {}) | found
    return value


def _of_rule(rule: Rule) -> dict[str, Any]:
    found: dict[str, Any] = {"kind": type(rule).__name__.lower(), **plain(msgspec.structs.asdict(rule))}
    return found if isinstance(rule, Deny) else found.pop("environment") | found
