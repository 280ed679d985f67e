"""The keys that exist, by operation. kernels/__init__.py registers our own."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.core.problem import FieldValue, Key

KEY_TYPES: dict[str, type[Key]] = {}
_DTYPE_SPELLINGS = {"float16": "fp16", "half": "fp16", "bfloat16": "bf16"}

K = TypeVar("K", bound=Key)


def register(key_type: type[K]) -> type[K]:
    """Also a class decorator. It replaces any key type of the same `op`."""
    KEY_TYPES[key_type.op] = key_type
    field_types.cache_clear()
    return key_type


def format_key_type(name: str) -> type[DenseKey]:
    key_type = KEY_TYPES.get(name, Key)
    if not issubclass(key_type, DenseKey):
        formats = (op for op, each in KEY_TYPES.items() if issubclass(each, DenseKey))
        raise InputError(f"there is no weight format {name!r}; choose from {', '.join(formats)}")
    return key_type


@functools.cache
def field_types(op: str | None = None) -> Mapping[str, object]:
    """Of one operation's key, or of every key."""
    if op is not None and op not in KEY_TYPES:
        raise InputError(f"there is no operation {op!r}; choose from {', '.join(KEY_TYPES)}")
    keys = KEY_TYPES.values() if op is None else [KEY_TYPES[op]]
    return {field.name: field.type for key_type in keys for field in dataclasses.fields(key_type)}


def plain_value(name: str, value: Any) -> Any:
    """A field, size or selector as keys hold it, from what Python users pass: NumPy's scalars or torch's dtypes."""
    if name == "dtype" and value is not None:
        spelling = str(getattr(value, "__name__", value)).lower().removeprefix("torch.")
        return _DTYPE_SPELLINGS.get(spelling, str(value))
    return value.item() if getattr(value, "shape", None) == () else value


def make_key(op: str, fields: Mapping[str, FieldValue]) -> Key:
    types, fields = field_types(op), {name: plain_value(name, value) for name, value in fields.items()}
    for name, value in fields.items():
        if name not in types:
            raise InputError(f"{op} has no field {name!r}; it has {', '.join(types)}")
        if type(value) is not types[name]:
            raise InputError(f"{value!r} is not a valid {name}")
    try:
        return KEY_TYPES[op](**fields)
    except TypeError:
        raise InputError(f"{op} needs the fields {', '.join(types)}") from None


def parse_field(text: str) -> tuple[str, FieldValue]:
    """NAME=VALUE, with the value in the type that keys give that field."""
    name, _, value = (part.strip() for part in text.partition("="))
    name, types = name.replace("-", "_"), field_types()
    if name not in types.keys() - {"n", "k"} or not value:
        raise InputError(f"a field is NAME=VALUE, not {text!r}; the names are {', '.join(list(types)[2:])}")
    if types[name] is bool and value.lower() in ("true", "false"):
        return name, value.lower() == "true"
    if types[name] is int and re.fullmatch(r"-?\d{1,12}", value):
        return name, int(value)
    if types[name] is not str:
        wanted = "true or false" if types[name] is bool else "a whole number"
        raise InputError(f"{name} must be {wanted}, not {value!r}")
    return name, value
