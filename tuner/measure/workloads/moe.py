"""Random problems for one GEMM of `fused_moe`, under the key's routing."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F

from gemmtune.kernels.core.keys.moe import UNFUSED, MoeKey
from gemmtune.kernels.dispatch.call import Tensors
from gemmtune.kernels.ops.gated.activations import gated
from gemmtune.kernels.ops.moe.projection import PROJECTION, Role, project
from gemmtune.kernels.ops.moe.routes import Routes, route
from gemmtune.tuner.measure.peer import Peer, Variants, floor
from gemmtune.tuner.measure.reference import GuardedOutput, ReferenceRows
from gemmtune.tuner.measure.workload import Case
from gemmtune.tuner.measure.workloads.grouped import GroupedWorkload


def topk_ids(key: MoeKey, m: int, device: torch.device, turn: int = 0) -> torch.Tensor:
    """Each turn starts at the expert after the last one's busy experts."""
    picks = _picks(key, device)
    ids = picks[torch.arange(m, device=device) % len(picks)]
    return ((ids + turn * key.products(m)) % key.experts).where(ids >= 0, -1)


@functools.lru_cache(maxsize=16)
def _picks(key: MoeKey, device: torch.device) -> torch.Tensor:
    return torch.tensor(key.picks, dtype=torch.int32, device=device)


class MoeWorkload(GroupedWorkload):
    """A turn moves only the counts, which hands the same sorted rows to other experts."""

    key: MoeKey

    def __init__(self, key: MoeKey, device: torch.device, exact: bool) -> None:
        super().__init__(key, device, exact, key.activations)
        self.role = Role(*(getattr(key, name) for name in Role._fields))
        (reference,) = self._references
        # Each reference row has a router's weight of its own. A power of two changes no rounding.
        self._row_weights = (torch.arange(len(reference.rows), device=device) % 3 - 1.0).exp2()
        if key.projection == "down":
            reference = _scaled(reference, self._row_weights[:, None])
        elif key.activation != UNFUSED:
            reference = _activated(reference, key)
        zeros = (0, 0, 0, 0, 0, 1)  # One more matrix, for the slots of no expert.
        products, tolerances = F.pad(reference.products, zeros), F.pad(reference.tolerances, zeros, value=1e-9)
        self._reference = replace(reference, products=products, tolerances=tolerances)

    def case(self, m: int) -> Case:
        (x, routes, buffer), counts = self.routed(m), self.counts(m)

        def inputs(weights: torch.Tensor, turn: int) -> Tensors:
            return x, self.stacked(weights).data, None, counts[turn], *routes[1:]

        form = self.key.dense() if self.key.format else None, self.role
        return self.case_of(m, [buffer], PROJECTION, form, inputs, (buffer.out,))

    def routed(self, m: int) -> tuple[torch.Tensor, Routes, GuardedOutput]:
        """The GEMM's x, its routes, and its output."""
        key, reference, device = self.key, self._reference, self.weights.device
        ids, sources = topk_ids(key, m, device), torch.randint(len(reference.rows), (m,), device=device)
        routes = route(ids, self._row_weights[sources, None].expand_as(ids), None, key.experts)
        experts = ids.flatten().long() % (key.experts + 1)
        if key.projection == "up":
            buffer = GuardedOutput(reference, len(experts), experts[routes.slots], sources[routes.tokens])
            return reference.rows[sources][:, : key.k], routes, buffer
        buffer = GuardedOutput(reference, len(experts), experts, sources.repeat_interleave(key.top_k))
        return reference.rows[sources[routes.tokens]][:, : key.k], routes, buffer


workload = MoeWorkload


def _scaled(reference: ReferenceRows, factors: torch.Tensor) -> ReferenceRows:
    return replace(reference, products=reference.products * factors, tolerances=reference.tolerances * factors)


def _activated(reference: ReferenceRows, key: MoeKey) -> ReferenceRows:
    """The rows shrink until the products are near 1, where no clamp hides a fault and their product cannot overflow."""
    factor = (-reference.products.square().mean().log2() / 2).round().clamp(-8, 0).exp2()
    reference = _scaled(replace(reference, rows=reference.rows * factor), factor)
    slack = torch.finfo(reference.dtype).eps * reference.products.abs()  # Exact products have been rounded.
    values, tolerances = gated_and_bound(reference.products, reference.tolerances + slack, key, reference.dtype)
    return replace(reference, products=values, tolerances=tolerances)


def gated_and_bound(
    products: torch.Tensor, bounds: torch.Tensor, key: MoeKey, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """The key's activation, and how far it may be off if the products are within `bounds`."""
    columns, values = torch.arange(key.n, device=products.device), gated(products, key.activation, key.interleaved)
    is_gate = columns % 2 == 0 if key.interleaved else columns < key.n // 2
    corners = (products + bounds * torch.where(is_gate, a, b) for a, b in itertools.product((-1, 1), repeat=2))
    errors = ((gated(each, key.activation, key.interleaved) - values).abs() for each in corners)
    return values, functools.reduce(torch.maximum, errors) + torch.finfo(dtype).eps * values.abs() + 1e-7


def peers(key: MoeKey, device: torch.device) -> Mapping[str, Peer]:
    own = MoeWorkload(key, device, exact=False)
    routed, counts = functools.lru_cache(maxsize=2)(own.routed), functools.lru_cache(maxsize=2)(own.counts)

    def ours() -> Variants:
        w = own.stacked(own.weights.clone())

        def call(m: int, turn: int) -> functools.partial[torch.Tensor]:
            x, routes, _ = routed(m)
            return functools.partial(project, x, w, None, routes._replace(counts=counts(m)[turn]), own.role)

        return [call]

    def error(m: int, result: torch.Tensor) -> float:
        buffer = routed(m)[2]
        buffer.out.copy_(result)
        return buffer.error()

    return {"gemmtune": Peer(ours, own.weights.nbytes, error), "floor": floor(key, own.weights)}
