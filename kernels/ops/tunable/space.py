"""The combinations of parameters that a kernel declares."""

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.params import KBATCH, Params, ParamValue, config_of

MAX_LISTED = 4096  # A larger grid is only ever sampled.
MAX_VALUES, MAX_KBATCH = 1 << 20, 1 << 16
MAX_DRAWS = 100_000  # in the look for a first valid config


class Space(Protocol):
    @property
    def choices(self) -> Mapping[str, Sequence[ParamValue]]:
        """Each parameter's values."""

    @property
    def is_listed(self) -> bool: ...

    def __iter__(self) -> Iterator[Params]:
        """All of a listed space. Of another, its first combinations and then random ones, the same every time."""

    def member(self, params: Mapping[str, ParamValue]) -> Params | None:
        """The combination that equals these, with the declared values: 1.0 and True both equal 1."""


class Grid:
    """Every combination of some values."""

    def __init__(self, choices: Mapping[str, Sequence[ParamValue]]) -> None:
        self.choices = choices
        self.is_listed = math.prod(map(len, choices.values())) <= MAX_LISTED
        self._values = {name: {value: value for value in values} for name, values in choices.items()}

    def __iter__(self) -> Iterator[Params]:
        axes, chance = self.choices.values(), random.Random(0)
        first = itertools.islice(itertools.product(*axes), MAX_LISTED)
        drawn = (map(chance.choice, axes) for _ in range(0 if self.is_listed else MAX_DRAWS))
        return (dict(zip(self.choices, values, strict=True)) for values in itertools.chain(first, drawn))

    def member(self, params: Mapping[str, ParamValue]) -> Params | None:
        if params.keys() != self._values.keys() or any(params[name] not in self._values[name] for name in params):
            return None
        return {name: values[params[name]] for name, values in self._values.items()}

    def __repr__(self) -> str:
        return repr(sorted(self.choices.items()))


@dataclass(frozen=True)
class Listing:
    """Some combinations, which need not all name the same parameters."""

    members: Mapping[frozenset[tuple[str, ParamValue]], Params]
    is_listed = True

    @property
    def choices(self) -> Mapping[str, Sequence[ParamValue]]:
        names = dict.fromkeys(name for params in self for name in params)
        return {name: list(dict.fromkeys(params[name] for params in self if name in params)) for name in names}

    def __iter__(self) -> Iterator[Params]:
        return iter(self.members.values())

    def member(self, params: Mapping[str, ParamValue]) -> Params | None:
        return self.members.get(frozenset(params.items()))

    def __repr__(self) -> str:
        return repr(sorted(map(config_of, self)))


def space_of(given: object) -> Space:
    if isinstance(given, Mapping) and given:
        return Grid({name: _axis(name, values) for name, values in given.items()})
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
        members = [checked_params(each) for each in itertools.islice(given, MAX_VALUES + 1)]
        if len(members) > MAX_VALUES:
            raise InputError(f"space lists over {MAX_VALUES} configs; give each parameter's values, and `valid`")
        if members:
            return Listing({frozenset(params.items()): params for params in members})
    raise InputError(f"space must be a dict of lists, or a list of dicts or triton.Configs, and not empty: {given!r}")


def checked_params(config: Any) -> Params:
    """From a dict or a triton.Config."""
    if hasattr(config, "all_kwargs"):
        if config.pre_hook is not None:
            raise InputError("a triton.Config's pre_hook is not run; do its work in the function")
        config = dict(config.all_kwargs())
        if config.get("num_ctas") == 1:  # Triton's default, which the function need not take.
            del config["num_ctas"]
    if not isinstance(config, Mapping):
        raise InputError(f"a config must be a dict or a triton.Config, not {config!r}")
    return {name: _checked_value(name, value) for name, value in config.items()}


def _axis(name: str, values: Any) -> tuple[ParamValue, ...]:
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping):
        raise InputError(f"space must give {name} a list of values, such as [{values!r}]")
    listed = [_checked_value(name, value) for value in itertools.islice(values, MAX_VALUES + 1)]
    if not 0 < len(listed) <= MAX_VALUES:
        raise InputError(f"space must give {name} from 1 to {MAX_VALUES} values")
    # A set's order differs between processes, and the first value is the default.
    return tuple(dict.fromkeys(sorted(listed, key=repr) if isinstance(values, set | frozenset) else listed))


def _checked_value(name: object, value: Any) -> ParamValue:
    if not (isinstance(name, str) and name.isidentifier()):
        raise InputError(f"a parameter's name must be a Python name, not {name!r}")
    plain: ParamValue = value.item() if getattr(value, "shape", None) == () else value
    if name == KBATCH and not (type(plain) is int and 1 <= plain <= MAX_KBATCH):
        raise InputError(f"kbatch must be a whole number from 1 to {MAX_KBATCH}, not {plain!r}")
    if not (plain is None or type(plain) in (int, str, bool) or (type(plain) is float and math.isfinite(plain))):
        raise InputError(
            f"a table cannot hold {name}={plain!r}; use a finite number, text, a bool or None, "
            "and look the object up in the function"
        )
    return plain
