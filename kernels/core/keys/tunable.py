"""What identifies a problem of a `@tunable` kernel. It is plain data: reading it needs none of the kernel's code."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import FieldValue, Key, ceil_div

MARK = "tunable"  # the stored field that tells such a key from one of a later release's operations
# Columns of exports and frames, selectors, and what `inputs` and `valid` receive beside a key's fields.
_RESERVED = {MARK, "n", "k", "m", "op", "device", "config", "arch", "instance", "kbatch", "source", "kernel", "further"}


@dataclass(frozen=True)
class TunableKey(Key):
    """One class serves every kernel. All fields are stored, since only the declaration knows their defaults."""

    operation = "tunable"
    kernel: str
    further: tuple[tuple[str, FieldValue], ...] = ()  # sorted

    @classmethod
    def of(cls, op: str, fields: Mapping[str, Any]) -> "TunableKey":
        check_kernel_name(op)
        further = {name: value for name, value in fields.items() if name not in ("n", "k", MARK)}
        for name, value in further.items():
            check_field(name, value)
        if type(fields.get("n")) is not int or type(fields.get("k")) is not int:
            raise InputError(f"{op} needs the whole numbers n and k")
        return cls(fields["n"], fields["k"], op, tuple(sorted(further.items())))

    @property
    def op(self) -> str:  # type: ignore[override]
        return self.kernel

    @property
    def identity(self) -> dict[str, FieldValue]:
        return {"n": self.n, "k": self.k, **dict(self.further), MARK: True}

    fields = identity

    @property
    def settings(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.further if value != "")

    def weight_bytes(self) -> int:
        """An estimate, for rooflines: a field named `bits` or `dtype` gives a weight's width, which is otherwise 16."""
        fields = dict(self.further)
        width = re.search(r"[1-9]\d?", str(fields.get("bits", fields.get("dtype", ""))))
        return ceil_div(self.n * self.k * (int(width[0]) if width else 16), 8)

    def __getattr__(self, name: str) -> FieldValue:
        for field, value in vars(self).get("further", ()):
            if field == name:
                return value  # type: ignore[no-any-return]
        raise AttributeError(name)


def check_kernel_name(name: object) -> None:
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,99}", name)):
        raise InputError(f"a kernel's name has up to 100 letters, digits, dots, dashes and underscores, not {name!r}")


def check_field(name: object, value: object) -> None:
    if not (isinstance(name, str) and name.isidentifier()) or name in _RESERVED or hasattr(TunableKey, name):
        raise InputError(f"a key's field cannot be called {name!r}; choose another name")
    if type(value) not in (int, str, bool):
        raise InputError(f"the field {name} must be a whole number, text, a bool or a dtype, not {value!r}")
