"""`grouped_gemm`."""

import itertools
from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import PER_CHANNEL, DenseKey
from gemmtune.kernels.core.keys.grouped import GroupedKey, format_groups, largest_sizes
from gemmtune.kernels.core.problem import Config, Key, Problem
from gemmtune.kernels.dispatch import custom_ops
from gemmtune.kernels.dispatch.call import Operation, Output, Tensors, call
from gemmtune.kernels.dispatch.operands import check
from gemmtune.kernels.formats.packed.weight import PackedWeight, check_packed, packed_key
from gemmtune.kernels.formats.tensors import TORCH_DTYPES, dtype_name, require_tensor

Weights = PackedWeight | Tensor
Optionals = Sequence[Tensor | None]
Keys = tuple[DenseKey | None, ...]  # of each group's weights; None if they are plain
_LISTS = (list, tuple, torch.nn.ParameterList)


@overload
def grouped_gemm(
    x: Tensor,
    w: Weights,
    counts: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    config: Config | None = None,
) -> Tensor: ...
@overload
def grouped_gemm(
    x: Sequence[Tensor],
    w: Sequence[Weights],
    *,
    bias: Optionals | None = None,
    residual: Optionals | None = None,
    out: Optionals | None = None,
    config: Config | None = None,
) -> list[Tensor]: ...
def grouped_gemm(
    x: Any,
    w: Any,
    counts: Tensor | None = None,
    *,
    bias: Any = None,
    residual: Any = None,
    out: Any = None,
    config: Config | None = None,
) -> Tensor | list[Tensor]:
    """x @ w.T + bias + residual for several products in one launch, with packed or 16-bit weights.

    For a list of groups, every argument has an item for each: x [M, K], w [N, K], bias [N], residual and out [M, N].

    For stacked experts, w is [E, N, K] and bias [E, N]. The first counts[0] rows of x [M, K] go to expert 0, the next
    counts[1] to expert 1, and so on. `counts` stays on the device. Rows that it leaves over get only their residual.
    """
    if isinstance(x, Tensor) != (counts is not None):
        raise InputError("pass a list of groups and no counts, or one x with stacked experts and their counts")
    if counts is not None:
        outs: Tensors = () if out is None else (out,)
        if not isinstance(w, PackedWeight):
            return call(GROUPED, (x, w, bias, residual, counts), (None,), config, outs)[0]
        shorthand = (w.signature, w.data.get_device()), (x, bias, residual, counts)
        return call(GROUPED, (x, w.data, bias, residual, counts), (w.key,), config, outs, None, shorthand)[0]
    if not isinstance(x, _LISTS):
        raise InputError(f"x must be a tensor or a list of them, not a {type(x).__name__}")
    inputs: list[Any] = []
    count, keys = len(x), []
    lists = _items("w", w, count), _items("bias", bias, count), _items("residual", residual, count)
    for own_x, own_w, own_bias, own_residual in zip(x, *lists, strict=True):
        data, key = (own_w.data, own_w.key) if isinstance(own_w, PackedWeight) else (own_w, None)
        inputs += own_x, data, own_bias, own_residual
        keys.append(key)
    outs = () if out is None else tuple(_items("out", out, count))
    return call(GROUPED, (*inputs, None), tuple(keys), config, outs) if count else []


def _items(name: str, given: Any, count: int) -> Any:
    if given is None:
        return [None] * count
    if not isinstance(given, _LISTS) or len(given) != count:
        raise InputError(f"{name} must be a list with an item for each of the {count} groups")
    return given


class Grouped(Operation[Keys]):
    """kernels.py lists the inputs."""

    def outputs(self, inputs: Tensors, keys: Keys) -> Sequence[Output]:
        first_x, counts, outputs = inputs[0], inputs[-1], []
        for index, key in enumerate(keys):
            (x, w, bias, residual), place = inputs[4 * index : 4 * index + 4], f"[{index}]" if counts is None else ""
            require_tensor(x, "x" + place)
            *experts, n, k = checked_weights(w, key, first_x, "w" + place, is_stacked=counts is not None)
            if format_of(key) != format_of(keys[0]):
                raise InputError(f"w{place} differs from w[0] in bits, group size or zero points, which all must share")
            m = x.shape[0] if x.dim() else 1
            check(x, "x" + place, (m, k), first_x)
            check(bias, "bias" + place, (*experts, n), first_x)
            check(residual, "residual" + place, (m, n), first_x)
            outputs.append(Output("out" + place, (m, n), first_x.dtype))
        if counts is not None:
            if not isinstance(counts, Tensor) or counts.dtype not in (torch.int32, torch.int64):
                raise InputError("counts must be a tensor of int32 or int64")
            check(counts, "counts", tuple(experts), first_x, counts.dtype)
        return outputs

    def problem(self, inputs: Tensors, keys: Keys) -> Problem[Key] | None:
        shapes = []
        for w, key in zip(inputs[1::4], keys, strict=True):
            if key:
                check_packed(w, key)
            shapes.append(shape_of(w, key))
        format, group_size, zero_points = format_of(keys[0])
        dtype, pairs = dtype_name(inputs[0].dtype, "x"), [(shape[-2], shape[-1]) for shape in shapes]
        stack = (1, format_groups(pairs)) if inputs[-1] is None else (shapes[0][0], "")
        grouped = GroupedKey(*largest_sizes(pairs), dtype, group_size, zero_points, 16, *stack, weights=format)
        return Problem(grouped, m) if (m := sum(len(x) for x in inputs[:-1:4])) else None

    def traced(self, inputs: Tensors, keys: Keys, instance: str | None, kbatch: int) -> Sequence[Tensor]:
        xs, ws, biases, residuals = (list(inputs[first:-1:4]) for first in range(4))
        ns, (format, *packing) = [shape_of(w, key)[-2] for w, key in zip(ws, keys, strict=True)], format_of(keys[0])
        results: list[Tensor] = _op(xs, ws, inputs[-1], biases, residuals, ns, *packing, instance, kbatch, format)
        return results

    def can_write(self, out: Tensor) -> bool:
        (row_stride, value_stride), n = out.stride(), out.shape[1]
        return value_stride == 1 and row_stride >= n and (n % 2 == 1 or (out.data_ptr() | row_stride * 2) % 4 == 0)


def checked_weights(w: Any, key: DenseKey | None, x: Tensor, name: str, is_stacked: bool) -> tuple[int, ...]:
    if not isinstance(w, Tensor):
        raise InputError(f"{name} must be a tensor or packed weights, not a {type(w).__name__}")
    shape = shape_of(w, key)
    if len(shape) != 2 + is_stacked or shape[-2] * shape[-1] == 0:
        raise InputError(f"{name} must be {'[E, N, K]' if is_stacked else '[N, K]'}, not {list(shape)}")
    if key is None:
        check(w, name, shape, x)
    elif (TORCH_DTYPES[key.dtype], w.device) != (x.dtype, x.device):
        raise InputError(f"{name} is for {TORCH_DTYPES[key.dtype]} on {w.device}, but x is {x.dtype} on {x.device}")
    return shape


def shape_of(w: Tensor, key: DenseKey | None) -> tuple[int, ...]:
    return tuple(w.shape) if key is None else (*w.shape[:-3], key.n, key.k)


def format_of(key: DenseKey | None) -> tuple[str, int, bool]:
    return ("", PER_CHANNEL, False) if key is None else (key.op, key.group_size, key.zero_points)


def _run(
    xs: list[Tensor],
    data: list[Tensor],
    counts: Tensor | None,
    biases: list[Tensor | None],
    residuals: list[Tensor | None],
    ns: list[int],
    group_size: int,
    zero_points: bool,
    instance: str | None,
    kbatch: int,
    format: str = "int4",
) -> list[Tensor]:
    keys = tuple(
        packed_key(format, n, x.shape[1], x.dtype, group_size, zero_points) if w.dtype == torch.uint8 else None
        for x, w, n in zip(xs, data, ns, strict=True)
    )
    inputs = itertools.chain(*zip(xs, data, biases, residuals, strict=True))
    return call(GROUPED, (*inputs, counts), keys, custom_ops.config_of(instance, kbatch))


GROUPED = Grouped()
_op = custom_ops.define(
    "grouped_gemm", _run, lambda xs, *rest: [x.new_empty(x.shape[0], n) for x, n in zip(xs, rest[4], strict=True)]
)
