"""One of a layer's two GEMMs, as an operation."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gemmtune.kernels.core.keys.dense import DenseKey, check_activations
from gemmtune.kernels.core.keys.moe import UNFUSED, MoeKey
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.dispatch import custom_ops
from gemmtune.kernels.dispatch.call import Operation, Output, Tensors, call
from gemmtune.kernels.dispatch.operands import check
from gemmtune.kernels.formats.packed.weight import PackedWeight, check_packed, packed_key
from gemmtune.kernels.formats.tensors import dtype_name
from gemmtune.kernels.ops.grouped.gemm import Weights, checked_weights, format_of, shape_of
from gemmtune.kernels.ops.moe import histogram
from gemmtune.kernels.ops.moe.routes import Routes


class Role(NamedTuple):
    """The fields of a MoeKey that its weights do not give."""

    projection: str
    top_k: int
    all_experts: int = 0
    activation: str = UNFUSED
    interleaved: bool = False
    activations: str = ""
    routing: str = ""  # only for the tuner's calls

    def key(self, w: Weights) -> MoeKey:
        return _key(*_parted(w), self)


Form = tuple[DenseKey | None, Role]


def project(
    x: Tensor, w: Weights, bias: Tensor | None, routes: Routes, role: Role, config: Config | None = None
) -> Tensor:
    data, key = _parted(w)
    return _call((x, data, bias, *routes), key, role, config)


def _call(inputs: Tensors, key: DenseKey | None, role: Role, config: Config | None) -> Tensor:
    (result,) = call(PROJECTION, inputs, (key, role), config)
    if role.projection == "up":
        histogram.record(inputs[1], inputs[3])
    return result


class Projection(Operation[Form]):
    """kernels.py lists the inputs."""

    def outputs(self, inputs: Tensors, form: Form) -> Sequence[Output]:
        (x, w, bias, _, tokens, *_), (key, role) = inputs, form
        name, source = ("w13", "x") if role.projection == "up" else ("w2", "the activation's result")
        experts, n, k = checked_weights(w, key, x, name, is_stacked=True)
        check_activations(role.activations, key.op if key else "16-bit", key.format if key else None)
        check(x, source, ((x if role.projection == "up" else tokens).shape[0], k), x)
        check(bias, f"{name}_bias", (experts, n), x)
        return [Output("out", (tokens.shape[0], n if role.activation == UNFUSED else n // 2), x.dtype)]

    def problem(self, inputs: Tensors, form: Form) -> Problem[Key] | None:
        (_, w, _, _, tokens, *_), (key, role) = inputs, form
        if key:
            check_packed(w, key)
        return Problem(_key(w, key, role), len(tokens) // role.top_k) if len(tokens) else None

    def traced(self, inputs: Tensors, form: Form, instance: str | None, kbatch: int) -> Sequence[Tensor]:
        (x, w, bias, *routes), (key, role) = inputs, form
        return [_op(x, w, bias, routes, shape_of(w, key)[1], *format_of(key), *role[:-1], instance, kbatch)]


def _parted(w: Weights) -> tuple[Tensor, DenseKey | None]:
    return (w.data, w.key) if isinstance(w, PackedWeight) else (w, None)


def _key(w: Tensor, key: DenseKey | None, role: Role) -> MoeKey:
    (experts, n, k), (format, group_size, zero_points) = shape_of(w, key), format_of(key)
    dtype = key.dtype if key else dtype_name(w.dtype, "x")
    return MoeKey(n, k, dtype, group_size, zero_points, 16, experts, weights=format, **role._asdict())


def _run(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    routes: list[Tensor],
    n: int,
    format: str,
    group_size: int,
    zero_points: bool,
    projection: str,
    top_k: int,
    all_experts: int,
    activation: str,
    interleaved: bool,
    activations: str,
    instance: str | None,
    kbatch: int,
) -> Tensor:
    key = packed_key(format, n, x.shape[1], x.dtype, group_size, zero_points) if format else None
    role = Role(projection, top_k, all_experts, activation, interleaved, activations)
    return _call((x, w, bias, *routes), key, role, custom_ops.config_of(instance, kbatch))


def _empty(*arguments: Any) -> Tensor:
    given = inspect.signature(_run).bind(*arguments).arguments
    width = given["n"] if given["activation"] == UNFUSED else given["n"] // 2
    result: Tensor = given["x"].new_empty(Routes(*given["routes"]).tokens.shape[0], width)
    return result


PROJECTION = Projection()
_op = custom_ops.define("moe_projection", _run, _empty)
