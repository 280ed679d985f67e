"""Checks what was read from a user's file against a type, and says where it differs."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec

from gemmtune.kernels.core.errors import InputError

T = TypeVar("T")


def json_mismatch(name: str, expected: list[str], value: object) -> str:
    return f'"{name}" must be of type {" or ".join(expected)}, not {json.dumps(value)[:40]}'


def convert(
    fields: Mapping[str, Any], kind: type[T], mismatch: Callable[[str, list[str], object], str] = json_mismatch
) -> T:
    """`mismatch` words a wrong type, from the field's name, msgspec's names for the right types, and the value."""
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        message = str(error)
    if missing := re.match(r"Object missing required field `(\w+)`", message):
        message = f'"{missing[1]}" is missing'
    elif wrong := re.fullmatch(r"Expected `([\w |]+)`, got `[\w.]+` - at `\$((?:\.\w+|\[\d+\])+)`", message):
        value: Any = fields
        for field, index in re.findall(r"\.(\w+)|\[(\d+)\]", wrong[2]):
            value = value[field or int(index)]
        message = mismatch(wrong[2][1:], [each for each in wrong[1].split(" | ") if each != "null"], value)
    raise InputError(message)


@contextlib.contextmanager
def inside(place: str) -> Iterator[None]:
    """Puts `place` before the message of any InputError."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}{error}") from None
