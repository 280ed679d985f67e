"""Arguments for a `@tunable` kernel, from its own `inputs`, with what its `reference` makes of them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.tunable import TunableKey
from gemmtune.kernels.core.problem import Key, Problem
from gemmtune.kernels.cuda.devices import find_device
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.ops.tunable.declaration import Arguments, arguments_of, declaration_of, signature_of, summary
from gemmtune.kernels.ops.tunable.kernels import require_configs
from gemmtune.kernels.ops.tunable.plans import first_tensor


class Sample:
    """One M's."""

    def __init__(self, problem: Problem[Key], device: torch.device) -> None:
        self.problem, key = problem, problem.key
        self._declared = declared = declaration_of(key)
        with self._running("inputs"):
            self._plain = arguments_of(declared.inputs(declared.fields_of(key), problem.m, key.n, key.k, device))
        with self._running("repack"):
            self.arguments = arguments_of(declared.repack(*self._plain)) if declared.repack else self._plain
        if (found := first_tensor(key.op, self.arguments, {}).device) != device:
            raise InputError(f"{key.op}'s inputs made tensors on {found}; pass its `device`, here {device}, to each")
        with self._running("sizes"):
            sizes = declared.sizes_of(self.arguments, {})
        if (called := declared.problem_of(sizes)) != problem:
            raise InputError(f"inputs and sizes disagree, so no call would find its row: {problem} reads as {called}")
        self.leaves, self._structure = tree_flatten(self.arguments)

    @functools.cached_property
    def expected(self) -> Arguments:
        with self._running("reference"):
            found = arguments_of(self._declared.reference(*self._plain))
        if not found or not all(isinstance(each, torch.Tensor) for each in found):
            raise InputError(f"{self.problem.key.op}'s reference must return a tensor, or a tuple of them")
        if not all(each.float().isfinite().all() for each in found):
            raise InputError(f"the reference's result at {self.problem} is not finite; make the inputs smaller")
        return found

    def with_leaves(self, leaves: list[Any]) -> Arguments:
        return tuple(tree_unflatten(leaves, self._structure))

    def storages(self) -> dict[int, int]:
        """The bytes that it holds, by address."""
        held = tree_leaves((self._plain, self.arguments, vars(self).get("expected")))
        tensors = (each for each in held if isinstance(each, torch.Tensor))
        return {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}

    @contextlib.contextmanager
    def _running(self, role: str) -> Iterator[None]:
        try:
            with torch.no_grad():
                yield
        except (InputError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise InputError(f"{role} raised {summary(error)}, at {self.problem}") from error


def try_declarations(problems: Sequence[Problem[Key]], devices: Sequence[str | torch.device]) -> None:
    """Runs all that a user's kernel declares, but not the kernel, so that a mistake shows before any work starts."""
    for key in {each.key for each in problems if each.key.operation == TunableKey.operation}:
        require_configs(key)
    own = (each for each in problems if isinstance(each.key, TunableKey))
    for problem in {each.key.op: each for each in sorted(own, key=lambda each: -each.roofline_us)}.values():
        declared, sample = declaration_of(problem.key), Sample(problem, find_device(devices[0] if devices else None))
        try:
            signature_of("", declared.function).bind(*sample.arguments, **next(iter(declared.space)))
        except TypeError as error:
            raise InputError(f"{declared.name} cannot take the arguments that it declares: {error}") from None
        catalog.kernels(problem.key).default_for(problem)
        sample.expected  # noqa: B018
        del sample
        torch.cuda.empty_cache()


def duplicate(leaf: Any) -> Any:
    """With the same strides, which `clone` keeps only where they leave no gaps."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    return leaf.new_empty(0).set_(leaf.untyped_storage().clone(), leaf.storage_offset(), leaf.shape, leaf.stride())
