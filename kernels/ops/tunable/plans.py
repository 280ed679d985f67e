"""A call's signature is what `sizes` returns, and its plan is the function with a config's parameters."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.dispatch.call import MAX_PLANS
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.kernels.families.instance import Launch
from gemmtune.kernels.ops.tunable.declaration import DECLARATIONS, Arguments, Declaration
from gemmtune.kernels.ops.tunable.kernels import require_configs


def plan(declared: Declaration, arguments: Arguments, keywords: Mapping[str, Any], dispatcher: Dispatcher) -> Launch:
    first, sizes = first_tensor(declared.name, arguments, keywords), declared.sizes_of(arguments, keywords)
    if launch := dispatcher.plans.get(signature := (declared, sizes, first.device)):
        return launch  # type: ignore[no-any-return]
    if DECLARATIONS[declared.name] is not declared:
        raise InputError(f"a later @tunable kernel is also called {declared.name}; give one of them another name=")
    problem = declared.problem_of(sizes)
    require_configs(problem.key)
    if len(dispatcher.plans) >= MAX_PLANS:
        dispatcher.plans.clear()
    bound = dispatcher.plans[signature] = dispatcher.bind(problem, [first])
    return bound


def first_tensor(name: str, arguments: Arguments, keywords: Mapping[str, Any]) -> torch.Tensor:
    """It says on what device the call runs."""
    for each in arguments:
        if isinstance(each, torch.Tensor):
            return each
    for each in tree_leaves((arguments, keywords)):
        if isinstance(each, torch.Tensor):
            return each
    raise InputError(f"{name} needs a tensor among its arguments, which says on what device it runs")
