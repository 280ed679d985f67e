"""Reads from a module's forward where a layer's result goes. This module does not import vLLM."""

import inspect
import operator

from torch import fx, nn


def sole_consumer(module: nn.Module, layer: str, leaves: tuple[type, ...]) -> str | None:
    """The child that alone takes the layer's result, unchanged, and serves nothing else. `leaves` are not read."""
    if len(inspect.signature(module.forward).parameters) != 1:  # Further arguments may choose another path.
        return None
    try:
        graph = _Tracer(leaves).trace(nn.Sequential(module))  # Of a root, fx would miss a forward set on the instance.
    except Exception:  # Whatever cannot be traced is not known to be that simple.
        return None
    calls = graph.find_nodes(op="call_module", target=f"0.{layer}")
    if len(calls) != 1:
        return None
    users = [user for result in _results(calls[0]) for user in result.users]
    if len(users) != 1 or graph.find_nodes(op="call_module", target=users[0].target) != users:
        return None
    return str(users[0].target).removeprefix("0.")


def _results(call: fx.Node) -> list[fx.Node]:
    """A layer of vLLM's returns its result, or that and a bias."""
    parts = [each for each in call.users if each.target is operator.getitem and each.args[1] in (0, 1)]
    return parts if len(parts) == len(call.users) else [call]


class _Tracer(fx.Tracer):
    def __init__(self, leaves: tuple[type, ...]) -> None:
        super().__init__()
        self._leaves = leaves

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, self._leaves)
