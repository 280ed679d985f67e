"""A declared kernel's configs, as the instances of one family."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gemmtune.kernels.core.errors import CompileError, InputError
from gemmtune.kernels.core.keys.tunable import TunableKey
from gemmtune.kernels.core.params import KBATCH, Params, ParamValue, config_of, params_of
from gemmtune.kernels.core.problem import Config, Device, Key, Problem
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.families.instance import Family, Instance, Kernels, Launch, Operands
from gemmtune.kernels.ops.tunable.declaration import Declaration, Hook, declaration_of, summary
from gemmtune.kernels.ops.tunable.space import checked_params

FAMILY = "tunable"


class TunableInstance(Instance[Key]):
    """The valid combinations that differ only in `kbatch`."""

    family = FAMILY

    def __init__(self, declared: Declaration, name: str, variants: Mapping[int, Params]) -> None:
        self._declared, self._name, self._variants = declared, name, variants

    @property
    def name(self) -> str:
        return self._name

    @property
    def params(self) -> Params:
        return {name: value for name, value in self._variants[self.kbatches[0]].items() if name != KBATCH}

    @property
    def kbatches(self) -> Sequence[int]:
        return sorted(self._variants)

    def why_not_kbatch(self, kbatch: int) -> str | None:
        return None if kbatch in self._variants else f"its KBatch must be one of {self.kbatches}"

    def source_hash(self) -> str:
        return self._declared.source_hash

    def compile(self, key: Key, device: Device) -> None:
        for params in self._variants.values() if self._declared.compile else ():
            try:
                self._declared.compile(self._declared.fields_of(key), dict(params), key.n, key.k)  # type: ignore[misc]
            except Exception as error:
                raise CompileError(summary(error)) from error

    def bind(self, problem: Problem[Key], kbatch: int, operands: Operands) -> Launch:
        """The launch takes the function's own arguments, and returns its result."""
        return functools.partial(self._declared.function, **self._variants[kbatch])


class KeySpace(Mapping[str, TunableInstance]):
    """One key's instances, made as they are asked for. A sampled space lists only its first, but finds any."""

    def __init__(self, declared: Declaration, key: Key) -> None:
        self._declared, self._key, self._fields = declared, key, declared.fields_of(key)
        self.choices = declared.space.choices
        self._instance = functools.lru_cache(maxsize=None if declared.space.is_listed else 1 << 16)(self._make)

    def config(self, params: Mapping[str, ParamValue]) -> Config | None:
        member = self._valid_member(params)
        return None if member is None else config_of(member)

    def default(self, problem: Problem[Key]) -> Config:
        """Where the declared one is not valid, the first that is."""
        given = self._declared.default
        if isinstance(given, Hook):
            given = checked_params(given(self._fields, problem.m, self._key.n, self._key.k))
            if self._declared.space.member(given) is None:
                raise InputError(f"{self._key.op}'s default returned {given}, which is not in its space")
        return (given is not None and self.config(given)) or self._listed[0]

    def __getitem__(self, name: str) -> TunableInstance:
        if (instance := self._instance(name)) is None:
            raise KeyError(name)
        return instance

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(config.instance for config in self._listed))

    def __len__(self) -> int:
        return len({config.instance for config in self._listed})

    @functools.cached_property
    def _listed(self) -> list[Config]:
        valid = filter(None, map(self.config, self._declared.space))
        return list(itertools.islice(valid, None if self._declared.space.is_listed else 1))

    def _make(self, name: str) -> TunableInstance | None:
        if (params := params_of(Config(name))) is None:
            return None
        variants = [params | {KBATCH: each} for each in self.choices.get(KBATCH, ())] if KBATCH in params else [params]
        members = [member for member in map(self._valid_member, variants) if member is not None]
        if not members:
            return None
        return TunableInstance(self._declared, name, {config_of(each).kbatch: each for each in members})

    def _valid_member(self, params: Mapping[str, ParamValue]) -> Params | None:
        member, valid, key = self._declared.space.member(params), self._declared.valid, self._key
        try:
            return member if member is None or not valid or valid(self._fields, dict(member), key.n, key.k) else None
        except Exception as error:
            raise InputError(f"{key.op}'s valid raised {summary(error)}, for {member}") from error


def kernels(key: Key) -> Kernels:
    declared = declaration_of(key)
    if isinstance(key, TunableKey) and dict(key.further).keys() != declared.fields.keys():
        return Kernels()  # It was stored when the kernel had other fields.
    space = KeySpace(declared, key)
    if not space:
        return Kernels()
    sampled: Any = None if declared.space.is_listed else space
    found = Kernels(
        Family(FAMILY, 0, lambda device: True, space.values, lambda key: sampled),
        default=space.default if isinstance(declared.default, Hook) else space.default(Problem(key, 1)),
    )
    found.instances = space
    return found


def require_configs(key: Key) -> None:
    if not catalog.kernels(key).families:
        tried = "every config" if declaration_of(key).space.is_listed else "every config that was drawn"
        raise InputError(f"valid refuses {tried} for {key}")
