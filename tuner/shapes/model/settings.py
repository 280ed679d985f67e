"""Checked access to the JSON of a config."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from gemmtune.kernels.core.errors import InputError

T = TypeVar("T")
_KINDS: Mapping[type, str] = {bool: "true or false", int: "a whole number", str: "text", list: "a list"}


@dataclass(frozen=True)
class Settings:
    """One JSON object. A null is the same as a missing value, and every error names the setting."""

    values: Mapping[str, Any]
    path: str = ""

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        value = self.values[name] if self.has(name) else default
        if kind is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        if not isinstance(value, kind) or type(value) is not kind:
            raise self.error(name, _KINDS.get(kind, "an object"))
        return value

    def items(self, name: str, kind: type[T]) -> list[T]:
        found = self.get(name, list, [])
        if not all(type(each) is kind for each in found):
            raise self.error(name, f"a list, each item {_KINDS[kind]}")
        return found

    def section(self, name: str) -> "Settings":
        return Settings(self.get(name, dict, {}), f"{self.path}{name}.")

    def error(self, name: str, wanted: str) -> InputError:
        found = json.dumps(self.values[name])[:40] if name in self.values else "missing"
        return InputError(f"{self.path}{name} is {found}; it must be {wanted}")
