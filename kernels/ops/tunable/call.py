"""The function that stands in for a declared kernel."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gemmtune.kernels.dispatch import dispatcher as serving
from gemmtune.kernels.dispatch.operands import is_traced
from gemmtune.kernels.ops.tunable import traced
from gemmtune.kernels.ops.tunable.declaration import Declaration
from gemmtune.kernels.ops.tunable.plans import first_tensor, plan


def dispatching(declared: Declaration) -> Callable[..., Any]:
    """A closure is faster to call than an object. A parameter that the caller names wins over the table's."""
    name, sizes, parameters = declared.name, declared.sizes, declared.parameters

    def call(*arguments: Any, **keywords: Any) -> Any:
        is_plain = arguments and type(arguments[0]) is Tensor
        first = arguments[0] if is_plain else first_tensor(name, arguments, keywords)
        if is_traced(first):
            return traced.call(name, arguments, keywords)
        try:
            found = sizes(*arguments, **keywords) if parameters.isdisjoint(keywords) else None
            launch = serving.current.plans[declared, found, first.device]
        except (KeyError, TypeError):  # Planning names any fault in `sizes`.
            launch = None
        return (launch or plan(declared, arguments, keywords, serving.current))(*arguments, **keywords)

    return call
