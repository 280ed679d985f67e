"""Picks entries by their operation, device and key fields."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.core.keys.registry import KEY_TYPES, field_types, plain_value
from gemmtune.kernels.core.problem import Device, FieldValue, Key

Place = tuple[Key, Device]  # of an entry


@dataclass(frozen=True)
class Selectors:
    """`op`, `device` (any part of its name), and fields of the key, `n` and `k` among them."""

    values: dict[str, FieldValue] = field(default_factory=dict)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Selectors":
        """From what users pass. None matches anything."""
        types = {"op": str, "device": str, **field_types()}
        if (op := given.get("op")) is not None and op not in KEY_TYPES:  # A @tunable kernel may have any field.
            types |= {name: type(plain_value(name, given[name])) for name in given.keys() - {"op", "device", "n", "k"}}
        if unknown := sorted(given.keys() - types):
            raise InputError(f"there is no selector {unknown[0]!r}; choose from {', '.join(sorted(types))}")
        values = {name: plain_value(name, value) for name, value in given.items() if value is not None}
        if "device" in values:
            values["device"] = _device_name(values["device"])
        for name, value in values.items():
            if isinstance(value, str) != (types[name] is str):
                raise InputError(f"{value!r} is not a valid {name}")
        return cls(values)

    def matches(self, key: Key, device: Device) -> bool:
        return all(
            str(value).lower() in device.name.lower() if name == "device" else _field(key, name) == value
            for name, value in self.values.items()
        )

    def among(self, places: Iterable[Place]) -> list[Place]:
        """A whole name picks that device, even if it is also part of another's name."""
        every = list(places)
        return [place for place in self.on_named_device(every) or every if self.matches(*place)]

    def on_named_device(self, places: Iterable[Place]) -> list[Place]:
        """Empty unless `device` is the whole name of one."""
        return [place for place in places if place[1].name == self.values.get("device")]

    def __str__(self) -> str:
        rest = dict(self.values)
        shape = [f"{rest.pop('n')}x{rest.pop('k')}"] if rest.keys() >= {"n", "k"} else []
        return " ".join([*shape, *(f"{name}={value}" for name, value in rest.items())])

    @property
    def scope(self) -> str:
        """For the end of a message."""
        return f" for {self}" if self.values else ""


def describe(key: Key, device: Device) -> str:
    return f"{key} on {device.name}"


def _field(key: Key, name: str) -> object:
    """Experts' keys leave `weights` empty for int4 and int8."""
    return key.format if name == "weights" and isinstance(key, GroupedKey) else getattr(key, name, None)


def _device_name(device: Any) -> str:
    """Also of a Device, or of a GPU here as torch names it."""
    name = f"cuda:{device}" if isinstance(device, int) else str(getattr(device, "name", device))
    if name.partition(":")[0] == "cuda":
        from gemmtune.kernels.cuda import devices  # It imports torch, which other queries do not need.

        return devices.describe(devices.find_device(name)).name
    return name
