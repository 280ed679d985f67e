"""The keys that exist, by operation. kernels/__init__.py registers our own."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.core.keys.tunable import MARK, TunableKey, check_kernel_name
from gemmtune.kernels.core.problem import FieldValue, Key

KEY_TYPES: dict[str, type[Key]] = {}
DECLARED: dict[str, Mapping[str, FieldValue]] = {}  # each @tunable kernel's further fields, with their defaults
_DTYPE_SPELLINGS = {"float16": "fp16", "half": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}

K = TypeVar("K", bound=Key)


def register(key_type: type[K]) -> type[K]:
    """Also a class decorator. It replaces any key type of the same `op`."""
    KEY_TYPES[key_type.op] = key_type
    field_types.cache_clear()
    return key_type


def declare(op: str, fields: Mapping[str, Any]) -> None:
    """A @tunable kernel's. It has TunableKeys, unless gemmtune itself has a key type for it."""
    check_kernel_name(op)
    if op not in KEY_TYPES:
        DECLARED[op] = {name: plain_value(name, value) for name, value in fields.items()}
        field_types.cache_clear()
    elif KEY_TYPES[op].operation != TunableKey.operation:
        raise InputError(f"{op} is one of gemmtune's own operations; give the kernel another name=")


def is_readable(op: str, fields: object) -> bool:
    """Whether a stored key is of an operation that this release has, or of anyone's kernel."""
    return op in KEY_TYPES or (isinstance(fields, Mapping) and fields.get(MARK) is True)


def is_undeclared(op: object) -> bool:
    """Whether it can only be a @tunable kernel whose code is not loaded, so that any field may be one of its."""
    return op is not None and op not in KEY_TYPES and op not in DECLARED


def format_key_type(name: str) -> type[DenseKey]:
    key_type = KEY_TYPES.get(name, Key)
    if not issubclass(key_type, DenseKey):
        formats = (op for op, each in KEY_TYPES.items() if issubclass(each, DenseKey))
        raise InputError(f"there is no weight format {name!r}; choose from {', '.join(formats)}")
    return key_type


@functools.cache
def field_types(op: str | None = None) -> Mapping[str, object]:
    """Of one operation's key, or of every key."""
    if op in DECLARED:
        return {"n": int, "k": int, **{name: type(value) for name, value in DECLARED[op].items()}}
    if op is not None and op not in KEY_TYPES:
        known = ", ".join([*KEY_TYPES, *DECLARED])
        raise InputError(f"there is no operation {op!r}; choose from {known}, or load your own with --kernel")
    keys = KEY_TYPES.values() if op is None else [KEY_TYPES[op]]
    return {field.name: field.type for key_type in keys for field in dataclasses.fields(key_type)}


def plain_value(name: str, value: Any) -> Any:
    """A field, size or selector as keys hold it, from what Python users pass: NumPy's scalars or torch's dtypes."""
    if (name == "dtype" and value is not None) or type(value).__name__ == "dtype":
        spelling = str(getattr(value, "__name__", value)).lower().removeprefix("torch.")
        return _DTYPE_SPELLINGS.get(spelling, str(value).removeprefix("torch."))
    return value.item() if getattr(value, "shape", None) == () else value


def make_key(op: str, fields: Mapping[str, FieldValue]) -> Key:
    if fields.get(MARK) is True:  # As it was stored, which may be from another declaration than today's, or none.
        return TunableKey.of(op, fields)
    types, fields = field_types(op), {name: plain_value(name, value) for name, value in fields.items()}
    for name, value in fields.items():
        if name not in types:
            raise InputError(f"{op} has no field {name!r}; it has {', '.join(types)}")
        if type(value) is not types[name]:
            raise InputError(f"{value!r} is not a valid {name}")
    if op in DECLARED:
        return TunableKey.of(op, {**DECLARED[op], **fields})
    try:
        return KEY_TYPES[op](**fields)
    except TypeError:
        raise InputError(f"{op} needs the fields {', '.join(types)}") from None


def parse_field(text: str, op: str | None = None) -> tuple[str, FieldValue]:
    """NAME=VALUE, with the value in the type that keys give that field.

    If `op` is a @tunable kernel, that is the type that it declares or, without its code, the one that VALUE looks like.
    """
    name, _, value = (part.strip() for part in text.partition("="))
    name, types = name.replace("-", "_"), field_types(op if op in DECLARED else None)
    if is_undeclared(op):
        types = {name: bool if value.lower() in ("true", "false") else int if re.fullmatch(r"-?\d+", value) else str}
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
