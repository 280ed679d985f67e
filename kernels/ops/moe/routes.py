"""Sorts the tokens' picks by expert before the GEMMs, and adds them up after."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from gemmtune.kernels.core.buckets import MAX_M
from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.moe import MAX_TOP_K
from gemmtune.kernels.core.problem import ceil_div
from gemmtune.kernels.cuda import compiler, devices
from gemmtune.kernels.cuda.auxiliary import AuxiliaryKernel
from gemmtune.kernels.cuda.launch_spec import Pointer, Struct
from gemmtune.kernels.dispatch import custom_ops
from gemmtune.kernels.dispatch.call import Output, Tensors, Untuned, call
from gemmtune.kernels.dispatch.operands import check
from gemmtune.kernels.families.instance import Launch, Operands
from gemmtune.kernels.families.strides import with_layouts
from gemmtune.kernels.formats.tensors import require_tensor

THREADS, CHUNK_VALUES = {"route": 512, "sum_slots": 128}, 8
_INTEGERS, _FLOATS = (torch.int32, torch.int64), (torch.float32, torch.float16, torch.bfloat16)


class Routes(NamedTuple):
    """A slot is one of a token's top-k picks. The rows are the slots sorted by expert, with those of no expert last."""

    counts: Tensor  # each expert's rows
    tokens: Tensor  # and for each row, these three
    slots: Tensor
    weights: Tensor


def route(topk_ids: Tensor, topk_weights: Tensor, expert_map: Tensor | None, experts: int) -> Routes:
    return Routes(*call(ROUTE, (topk_ids, topk_weights, expert_map), experts))


def sum_slots(rows: Tensor, top_k: int, out: Tensor | None = None) -> Tensor:
    """Contiguous [T * top_k, K] -> [T, K]."""
    return call(SUM, (rows,), top_k, None, () if out is None else (out,))[0]


class Route(Untuned[int]):
    """The inputs are the ids, their weights and the expert map. The form is the number of experts."""

    def outputs(self, inputs: Tensors, experts: int) -> Sequence[Output]:
        ids, weights, expert_map = inputs
        _require(ids, "topk_ids", "[tokens, top-k]", 2, _INTEGERS)
        _require(weights, "topk_weights", "[tokens, top-k]", 2, _FLOATS)
        if not 1 <= ids.shape[1] <= MAX_TOP_K:
            raise InputError(f"topk_ids must have from 1 to {MAX_TOP_K} picks for each token, not {ids.shape[1]}")
        check(weights, "topk_weights", ids.shape, ids, weights.dtype)
        if expert_map is not None:
            _require(expert_map, "expert_map", "[all experts], not empty,", 1, _INTEGERS)
            check(expert_map, "expert_map", (max(1, expert_map.shape[0]),), ids, expert_map.dtype)
        rows, dtypes = ids.shape[0] * ids.shape[1], (torch.int32, torch.int32, torch.int32, torch.float32)
        return [Output(*each) for each in zip(Routes._fields, [(experts,), *[(rows,)] * 3], dtypes, strict=True)]

    def bind(self, experts: int, operands: Operands) -> Launch:
        ids, weights, expert_map = operands[:3]
        if ids.numel() > MAX_M:
            raise InputError(f"tokens times top-k may be at most {MAX_M}, not {ids.numel()}; split the batch")
        if not _has_kernels(ids):
            return _route_in_torch
        kernel = auxiliary(
            "route",
            TOP_K=ids.shape[1],
            ID_BYTES=ids.element_size(),
            MAP_BYTES=0 if expert_map is None else expert_map.element_size(),
            WEIGHT_BYTES=weights.element_size(),
            BF16=int(weights.dtype == torch.bfloat16),
        )
        names = "ids", "slot_weights", "expert_map", *Routes._fields
        argument: Struct = {
            **{name: Pointer(position) for position, name in enumerate(names)},
            "slot_count": ids.numel(),
            "experts": experts,
            "map_size": 0 if expert_map is None else len(expert_map),
        }
        launch = kernel.bind(ids.device, experts + 1, argument, shared_bytes=THREADS["route"] // 32 * 8)
        return with_layouts([Tensor.contiguous] * 3, operands, lambda arranged: launch)

    def traced(self, inputs: Tensors, experts: int, instance: str | None, kbatch: int) -> Sequence[Tensor]:
        results: list[Tensor] = _route_op(*inputs, experts)
        return results


class SumSlots(Untuned[int]):
    """The form is top-k."""

    def outputs(self, inputs: Tensors, top_k: int) -> Sequence[Output]:
        (rows,) = inputs
        return [Output("out", (rows.shape[0] // top_k, rows.shape[1]), rows.dtype)]

    def bind(self, top_k: int, operands: Operands) -> Launch:
        rows, out = operands
        if not _has_kernels(rows):
            return functools.partial(_sum_in_torch, top_k)
        values = 1 if rows.shape[1] % CHUNK_VALUES else CHUNK_VALUES
        kernel = auxiliary("sum_slots", TOP_K=top_k, VALUES=values, BF16=int(rows.dtype == torch.bfloat16))
        blocks = ceil_div(chunks := rows.shape[1] // values, THREADS["sum_slots"])
        argument: Struct = {"rows": Pointer(0), "out": Pointer(1), "row_chunks": chunks, "row_blocks": blocks}
        return kernel.bind(rows.device, len(out) * blocks, argument)

    def traced(self, inputs: Tensors, top_k: int, instance: str | None, kbatch: int) -> Sequence[Tensor]:
        return [_sum_op(*inputs, top_k)]

    def can_write(self, out: Tensor) -> bool:
        return out.is_contiguous() and out.data_ptr() % (2 * CHUNK_VALUES) == 0


def _require(tensor: Tensor, name: str, shape: str, dims: int, dtypes: Sequence[torch.dtype]) -> None:
    require_tensor(tensor, name)
    if tensor.dim() != dims or tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise InputError(f"{name} must be {shape} of {wanted}, not {list(tensor.shape)} of {tensor.dtype}")


def _has_kernels(x: Tensor) -> bool:
    device = devices.describe(x.device)
    return len(x) > 0 and device.capability >= 80 and compiler.target(device) is not None


@functools.cache
def auxiliary(name: str, **constants: int) -> AuxiliaryKernel:
    return AuxiliaryKernel(compiler.Source(Path(__file__).with_name(f"{name}.cu")), THREADS[name], constants)


@torch.inference_mode()
def _route_in_torch(ids: Tensor, weights: Tensor, expert_map: Tensor | None, *outs: Tensor) -> None:
    routes, experts = Routes(*outs), ids.flatten().long()
    if expert_map is not None:
        known = experts.clamp(0, len(expert_map) - 1)
        experts = expert_map[known].long().where(known == experts, -1)
    count = len(routes.counts)
    experts, slots = experts.where((experts >= 0) & (experts < count), count).sort(stable=True)
    routes.counts.copy_(torch.searchsorted(experts, torch.arange(count + 1, device=ids.device)).diff())
    routes.tokens.copy_(slots // ids.shape[1])
    routes.slots.copy_(slots)
    routes.weights.copy_(weights.flatten()[slots].where(experts < count, 0))


@torch.inference_mode()
def _sum_in_torch(top_k: int, rows: Tensor, out: Tensor) -> None:
    first, *others = rows.view(len(out), top_k, out.shape[1]).unbind(1)
    out.copy_(sum(others, first.float()))


def _route(ids: Tensor, weights: Tensor, expert_map: Tensor | None, experts: int) -> list[Tensor]:
    return list(route(ids, weights, expert_map, experts))


def _sum(rows: Tensor, top_k: int) -> Tensor:
    return sum_slots(rows, top_k)


def _empty_routes(ids: Tensor, weights: Tensor, expert_map: Tensor | None, experts: int) -> list[Tensor]:
    return [ids.new_empty(each.shape, dtype=each.dtype) for each in ROUTE.outputs((ids, weights, expert_map), experts)]


ROUTE, SUM = Route(), SumSlots()
_route_op = custom_ops.define("moe_route", _route, _empty_routes)
_sum_op = custom_ops.define("moe_sum", _sum, lambda rows, top_k: rows.new_empty(rows.shape[0] // top_k, rows.shape[1]))
