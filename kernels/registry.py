"""The operations that exist. Keys load without torch; kernels load on first use."""

import dataclasses
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from gemmtune.kernels.errors import InputError
from gemmtune.kernels.int4.key import Int4Key
from gemmtune.kernels.problem import FieldValue, Key

if TYPE_CHECKING:
    from gemmtune.kernels.operation import Operation

# The operation `op` lives in the folder of that name, whose operation.py defines OPERATION.
KEY_TYPES: Mapping[str, type[Key]] = {key_type.op: key_type for key_type in (Int4Key,)}


def make_key(op: str, fields: Mapping[str, FieldValue]) -> Key:
    if op not in KEY_TYPES:
        raise InputError(f"there is no operation {op!r}; choose from {', '.join(KEY_TYPES)}")
    types = {field.name: field.type for field in dataclasses.fields(KEY_TYPES[op])}
    for name, value in fields.items():
        if name not in types:
            raise InputError(f"{op} has no field {name!r}; it has {', '.join(types)}")
        if type(value) is not types[name]:
            raise InputError(f"{value!r} is not a valid {name}")
    try:
        return KEY_TYPES[op](**fields)  # type: ignore[arg-type]
    except TypeError:
        raise InputError(f"{op} needs the fields {', '.join(types)}") from None


def operation(op: str) -> "Operation[Any]":
    found: Operation[Any] = import_module(f"gemmtune.kernels.{op}.operation").OPERATION
    return found
