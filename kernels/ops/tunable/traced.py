"""One custom op serves every declared kernel under torch.compile, so that a config is chosen as the graph runs.

Tracing into the function would fix the config, and compile the graph again for each range of M.
"""

import ast
import contextlib
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # torch.compiler.disable would import Dynamo now.

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.cuda.devices import describe
from gemmtune.kernels.dispatch import catalog, custom_ops, dispatcher
from gemmtune.kernels.dispatch.fallback import fallbacks
from gemmtune.kernels.dispatch.operands import storages
from gemmtune.kernels.ops.tunable.declaration import DECLARATIONS, Arguments, Declaration, arguments_of, summary
from gemmtune.kernels.ops.tunable.kernels import require_configs
from gemmtune.kernels.ops.tunable.plans import plan

# What a graph was told of a kernel's results on its reference's word, by the kernel and its tensors' types.
_assumed: dict[tuple[Declaration, tuple[torch.dtype, ...]], list[torch.dtype]] = {}


def call(name: str, arguments: Arguments, keywords: Mapping[str, Any]) -> Any:
    """A custom op takes only plain values, so `layout` says which argument is which, and holds the constants."""
    tensors, integers, layout = [], [], ""
    for keyword, value in (*(("", each) for each in arguments), *keywords.items()):
        if isinstance(value, Tensor):
            tensors.append(value)
            layout += f"('{keyword}', 'tensor', None),"
        elif isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
            integers.append(value)
            layout += f"('{keyword}', 'integer', None),"
        elif isinstance(value, torch.dtype):
            layout += f"('{keyword}', 'dtype', '{value}'),"
        elif isinstance(value, float):  # As text, since infinity has no literal.
            layout += f"('{keyword}', 'float', '{value!r}'),"
        elif value is None or isinstance(value, (bool, str)):
            layout += f"('{keyword}', 'constant', {value!r}),"
        else:
            return _outside_the_graph(name, arguments, keywords)
    dispatcher.guard_on_mode()
    with torch.no_grad():
        results = _OP(name, tensors, integers, layout)
    return results[0] if len(results) == 1 else tuple(results)


@_disable_dynamo
def _outside_the_graph(name: str, arguments: Arguments, keywords: Mapping[str, Any]) -> Any:
    return plan(DECLARATIONS[name], arguments, keywords, dispatcher.current)(*arguments, **keywords)


def _run(name: str, tensors: Sequence[Tensor], integers: Sequence[int], layout: str) -> list[Tensor]:
    declared, (arguments, keywords) = _declared(name), _unpacked(tensors, integers, layout)
    results = arguments_of(plan(declared, arguments, keywords, dispatcher.current)(*arguments, **keywords))
    if not storages(results).isdisjoint(storages(tensors)):
        raise InputError(f"under torch.compile, {name} must return new tensors, and not write into its arguments")
    if _assumed and (types := _assumed.get(_call_types(declared, tensors))) and types != [r.dtype for r in results]:
        raise InputError(f"for torch.compile, {name}'s reference must return the kernel's dtype, and not {types[0]}")
    return [each.contiguous() for each in results]


def _fake(name: str, tensors: Sequence[Tensor], integers: Sequence[int], layout: str) -> list[Tensor]:
    """The function itself shows its results' shapes, unless it needs real memory, as an extension's does."""
    declared, (arguments, keywords) = _declared(name), _unpacked(tensors, integers, layout)
    _, *rest = declared.sizes_of(arguments, keywords)
    problem = declared.problem_of((1, *(int(each) if isinstance(each, torch.SymInt) else each for each in rest)))
    require_configs(problem.key)
    config = fallbacks(problem, describe(tensors[0].device))[0]
    launch = catalog.instances(problem.key)[config.instance].bind(problem, config.kbatch, tensors)
    try:
        with _without_triton_launches():
            results = arguments_of(launch(*arguments, **keywords))
    except Exception as error:
        if declared.repack is not None:
            way_out = "register what it calls with torch.library.custom_op and register_fake"
            raise InputError(f"torch.compile cannot trace {name} ({summary(error)}); {way_out}") from error
        results = arguments_of(declared.reference(*arguments, **declared.without_parameters(keywords)))
        _assumed[_call_types(declared, tensors)] = [each.dtype for each in results]
    return [each.new_empty(each.shape) for each in results]


def _without_triton_launches() -> contextlib.AbstractContextManager[object]:
    stack = contextlib.ExitStack()
    for module, kind in (("triton.runtime.jit", "JITFunction"), ("triton.runtime.interpreter", "InterpretedFunction")):
        if module in sys.modules:
            stack.enter_context(mock.patch.object(getattr(sys.modules[module], kind), "run"))
    return stack


def _declared(name: str) -> Declaration:
    if name not in DECLARATIONS:
        raise InputError(f"this graph calls the @tunable kernel {name}; import it first")
    return DECLARATIONS[name]


def _call_types(declared: Declaration, tensors: Sequence[Tensor]) -> tuple[Declaration, tuple[torch.dtype, ...]]:
    return declared, tuple(each.dtype for each in tensors)


def _unpacked(tensors: Sequence[Tensor], integers: Sequence[int], layout: str) -> tuple[Arguments, dict[str, Any]]:
    supplies = {"tensor": iter(tensors), "integer": iter(integers)}
    named = [(keyword, next(supplies[kind]) if kind in supplies else value) for keyword, kind, value in _slots(layout)]
    return tuple(value for keyword, value in named if not keyword), {name: value for name, value in named if name}


@functools.lru_cache(maxsize=1024)
def _slots(layout: str) -> list[tuple[str, str, Any]]:
    parsers: dict[str, Any] = {"dtype": lambda name: getattr(torch, name.removeprefix("torch.")), "float": float}
    slots = ast.literal_eval(layout)
    return [(keyword, kind, parsers[kind](value) if kind in parsers else value) for keyword, kind, value in slots]


_OP = custom_ops.define("tunable", _run, _fake)
