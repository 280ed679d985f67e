"""What `@tunable` was told of a kernel, checked."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys import registry
from gemmtune.kernels.core.params import Params
from gemmtune.kernels.core.problem import Key, Problem
from gemmtune.kernels.dispatch import catalog, dispatcher, fallback
from gemmtune.kernels.ops.tunable.source import source_hash
from gemmtune.kernels.ops.tunable.space import Space

Arguments = tuple[Any, ...]
_DTYPES = {registry.plain_value("dtype", each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


class Hook:
    """A function of the user's. It takes some arguments by position, and by name those of the key's fields it wants."""

    def __init__(self, role: str, function: Any, leading: Sequence[str], fields: Collection[str]) -> None:
        self.role, self.function = role, function
        parameters = signature_of(role, function).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._wanted = [name for name in fields if takes_all or name in parameters]
        try:
            inspect.signature(function).bind(*leading, **dict.fromkeys(self._wanted))
        except TypeError as error:
            named = f", and then by name any of {', '.join(fields)}" if fields else ""
            raise InputError(f"{role} must take ({', '.join(leading)}){named}: {error}") from None

    def __call__(self, fields: Mapping[str, Any], *leading: object) -> Any:
        return self.function(*leading, **{name: fields[name] for name in self._wanted})


@dataclass(frozen=True, eq=False)
class Declaration:
    """`tunable` describes the fields."""

    name: str
    function: Callable[..., Any]
    space: Space
    fields: Mapping[str, Any]  # with their defaults
    inputs: Hook
    reference: Callable[..., Any]
    sizes: Callable[..., Sequence[Any]]
    valid: Hook | None
    default: Params | Hook | None
    repack: Callable[..., Any] | None
    compile: Hook | None
    tolerance: float | Hook | None
    deterministic: bool
    sources: Sequence[Path]

    @functools.cached_property
    def source_hash(self) -> str:
        return source_hash([self.function, self.repack], self.sources, repr(self.space))

    @functools.cached_property
    def parameters(self) -> frozenset[str]:
        return frozenset(self.space.choices)

    def fields_of(self, key: Key) -> dict[str, Any]:
        """As hooks get them: a field whose default is a torch.dtype is one."""
        values = {name: getattr(key, name) for name in self.fields}
        for name in (name for name, default in self.fields.items() if isinstance(default, torch.dtype)):
            if values[name] not in _DTYPES:
                raise InputError(
                    f"{self.name}'s {name} must be one of torch's types, such as bf16, not {values[name]!r}"
                )
            values[name] = _DTYPES[values[name]]
        return values

    def tolerance_of(self, key: Key) -> float | None:
        return self.tolerance(self.fields_of(key)) if isinstance(self.tolerance, Hook) else self.tolerance

    def without_parameters(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in keywords.items() if name not in self.parameters}

    def sizes_of(self, arguments: Arguments, keywords: Mapping[str, Any]) -> tuple[Any, ...]:
        sizes = self.sizes(*arguments, **self.without_parameters(keywords))
        if not isinstance(sizes, tuple | list) or not 3 <= len(sizes) <= 3 + len(self.fields):
            raise InputError(f"{self.name}'s sizes must return ({', '.join([*'mnk', *self.fields])}), not {sizes!r}")
        return tuple(sizes)

    def problem_of(self, sizes: Sequence[Any]) -> Problem[Key]:
        names = [*"mnk", *self.fields]
        values = {name: registry.plain_value(name, value) for name, value in zip(names, sizes, strict=False)}
        if type(m := values.pop("m")) is not int:
            raise InputError(f"{self.name}'s sizes must return a whole number for M, not {m!r}")
        return Problem(registry.make_key(self.name, values), m)


DECLARATIONS: dict[str, Declaration] = {}  # by name; the last of each


def register(declared: Declaration) -> None:
    """A later declaration of one name replaces the earlier, as when a notebook's cell runs again."""
    registry.declare(declared.name, declared.fields)
    earlier, DECLARATIONS[declared.name] = DECLARATIONS.get(declared.name, declared), declared
    if earlier is not declared:
        catalog.forget()
        fallback.forget()
        dispatcher.current.plans.clear()


def declaration_of(key: Key) -> Declaration:
    if (found := DECLARATIONS.get(key.op)) is None:
        raise InputError(f"{key.op} is a @tunable kernel whose code is not loaded; name it with --kernel")
    return found


def signature_of(role: str, function: Any) -> inspect.Signature:
    if not callable(function):
        raise InputError(f"{role} must be a function, not {function!r}")
    try:
        return inspect.signature(function)
    except ValueError:  # An extension's function does not say what it takes.
        return inspect.signature(lambda *arguments, **keywords: None)


def check_takes(function: Callable[..., Any], names: Collection[str]) -> None:
    """That the kernel takes exactly these parameters by keyword."""
    parameters = signature_of("the kernel", function).parameters
    by_keyword = [
        name for name, each in parameters.items() if each.kind in (each.KEYWORD_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        for name in (name for name in names if name not in by_keyword):
            near = difflib.get_close_matches(name, by_keyword, 1)
            advice = f"did you mean {near[0]}?" if near else "add it, or **keywords"
            raise InputError(f"space has {name}, which the function does not take; {advice}")
    for name, each in parameters.items():
        if each.kind is each.KEYWORD_ONLY and each.default is each.empty and name not in names:
            raise InputError(
                f"the function needs {name}, which space does not give; add it there, or give it a default"
            )


def arguments_of(returned: Any) -> Arguments:
    """From `inputs` or `repack`, where one tensor may stand alone."""
    return tuple(returned) if isinstance(returned, tuple | list) else (returned,)


def summary(error: BaseException) -> str:
    """One line. Triton's errors open with an excerpt of the source, and end with the cause."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1 if hasattr(error, 'node') else 0].strip()[:300]}".removesuffix(": ")
