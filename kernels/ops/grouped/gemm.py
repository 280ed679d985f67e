"""`grouped_gemm`."""

import functools
from collections.abc import Sequence
from typing import Any, overload

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import PER_CHANNEL
from gemmtune.kernels.core.keys.grouped import GroupedKey, format_groups, largest_sizes
from gemmtune.kernels.core.problem import Config
from gemmtune.kernels.dispatch import dispatcher
from gemmtune.kernels.formats import tensors
from gemmtune.kernels.formats.int4.packing import Int4Weight
from gemmtune.kernels.formats.tensors import checked
from gemmtune.kernels.ops.grouped.launch import Group

Weights = Int4Weight | torch.Tensor
Optionals = Sequence[torch.Tensor | None]
_LISTS = (list, tuple, torch.nn.ParameterList)


@overload
def grouped_gemm(
    x: torch.Tensor,
    w: Weights,
    counts: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    config: Config | None = None,
) -> torch.Tensor: ...
@overload
def grouped_gemm(
    x: Sequence[torch.Tensor],
    w: Sequence[Weights],
    *,
    bias: Optionals | None = None,
    residual: Optionals | None = None,
    out: Optionals | None = None,
    config: Config | None = None,
) -> list[torch.Tensor]: ...
def grouped_gemm(
    x: Any,
    w: Any,
    counts: torch.Tensor | None = None,
    *,
    bias: Any = None,
    residual: Any = None,
    out: Any = None,
    config: Config | None = None,
) -> torch.Tensor | list[torch.Tensor]:
    """x @ w.T + bias + residual for several products in one launch, with int4 or 16-bit weights.

    For a list of groups, every argument has an item for each: x [M, K], w [N, K], bias [N], residual and out [M, N].

    For stacked experts, w is [E, N, K] and bias [E, N]. The first counts[0] rows of x [M, K] go to expert 0, the next
    counts[1] to expert 1, and so on. `counts` stays on the device. Rows that it leaves over get only their residual.
    """
    if isinstance(x, torch.Tensor) != (counts is not None):
        raise InputError("pass a list of groups and no counts, or one x with stacked experts and their counts")
    if counts is not None:
        return _gemm([x], [w], counts, [bias], [residual], [out], config)[0]
    if not isinstance(x, _LISTS):
        raise InputError(f"x must be a tensor or a list of them, not a {type(x).__name__}")
    named = ("w", w), ("bias", bias), ("residual", residual), ("out", out)
    ws, biases, residuals, outs = (_items(name, given, len(x)) for name, given in named)
    return _gemm(list(x), ws, None, biases, residuals, outs, config) if len(x) else []


def _items(name: str, given: Any, count: int) -> list[Any]:
    if given is None:
        return [None] * count
    if not isinstance(given, _LISTS) or len(given) != count:
        raise InputError(f"{name} must be a list with an item for each of the {count} groups")
    return list(given)


def _gemm(
    xs: Sequence[torch.Tensor],
    ws: Sequence[Weights],
    counts: torch.Tensor | None,
    biases: Optionals,
    residuals: Optionals,
    outs: Optionals,
    config: Config | None,
) -> list[torch.Tensor]:
    for index, operands in enumerate(zip(xs, ws, biases, residuals, outs, strict=True)):
        _check(*operands, counts, xs[0], ws[0], "" if counts is not None else f"[{index}]")
    if tensors.is_traced(xs[0]) or xs[0].is_meta:  # Neither has counts that could be read.
        weights, sizes, choice = [_data(w) for w in ws], [w.shape[-2] for w in ws], tensors.config_to_op(config)
        with torch.no_grad():
            results = _op(xs, weights, counts, biases, residuals, sizes, *_format(ws[0])[1:], *choice)
    else:
        results = _multiply(xs, ws, counts, biases, residuals, outs, config)
    return [tensors.deliver(result, out) for result, out in zip(results, outs, strict=True)]


def _multiply(
    xs: Sequence[torch.Tensor],
    ws: Sequence[Weights],
    counts: torch.Tensor | None,
    biases: Optionals,
    residuals: Optionals,
    outs: Optionals,
    config: Config | None,
) -> list[torch.Tensor]:
    key = _key(tuple(w.shape for w in ws), xs[0].dtype, *_format(ws[0]))
    if any(out is not None for out in outs):
        read = tensors.storages(*xs, *map(_data, ws), counts, *biases, *residuals)
        outs = [None if out is None or out.untyped_storage() in read else out for out in outs]
    groups = [_group(*operands) for operands in zip(xs, ws, biases, residuals, outs, strict=True)]
    if m := sum(x.shape[0] for x in xs):
        dispatcher.current.launch_for(key, m, xs[0].device, config)(groups, counts)
    return [group.out for group in groups]


def _check(
    x: torch.Tensor,
    w: Weights,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    out: torch.Tensor | None,
    counts: torch.Tensor | None,
    first_x: torch.Tensor,
    first_w: Weights,
    index: str,
) -> None:
    if not isinstance(w, Int4Weight | torch.Tensor):
        raise InputError(
            f"w{index} must be a tensor or come from pack_int4 or quantize_int4, not be a {type(w).__name__}"
        )
    *experts, n, k = (0, 0) if len(w.shape) < 2 else w.shape
    if len(experts) != (counts is not None) or n * k == 0:
        raise InputError(f"w{index} must be {'[N, K]' if counts is None else '[E, N, K]'}, not {list(w.shape)}")
    tensors.require_tensor(x, "x" + index)
    if isinstance(w, torch.Tensor):
        checked(w, "w" + index, w.shape, first_x)
    elif (w.dtype, w.device) != (first_x.dtype, first_x.device):
        raise InputError(f"w{index} is for {w.dtype} on {w.device}, but x is {first_x.dtype} on {first_x.device}")
    if _format(w) != _format(first_w):
        raise InputError(f"w{index} differs from w[0] in bits, group size or zero points, which all groups must share")
    m = x.shape[0] if x.dim() else 1
    for name, tensor, shape in (
        ("x", x, (m, k)),
        ("bias", bias, (*experts, n)),
        ("residual", residual, (m, n)),
        ("out", out, (m, n)),
    ):
        if tensor is not None:
            checked(tensor, name + index, shape, first_x)
    if counts is not None:
        if not isinstance(counts, torch.Tensor) or counts.dtype not in (torch.int32, torch.int64):
            raise InputError("counts must be a tensor of int32 or int64")
        checked(counts, "counts", tuple(experts), x, counts.dtype)


def _data(w: Weights) -> torch.Tensor:
    return w.data if isinstance(w, Int4Weight) else w


def _format(w: Weights) -> tuple[int, int, bool]:
    return (4, w.group_size, w.zero_points) if isinstance(w, Int4Weight) else (16, PER_CHANNEL, False)


@functools.lru_cache(maxsize=4096)
def _key(shapes: Sequence[Sequence[int]], dtype: torch.dtype, bits: int, size: int, zero_points: bool) -> GroupedKey:
    fields = tensors.dtype_name(dtype, "x"), size, zero_points, bits
    if len(shapes[0]) == 3:
        experts, n, k = shapes[0]
        return GroupedKey(n, k, *fields, experts)
    pairs = [(n, k) for n, k in shapes]
    n, k = largest_sizes(pairs)
    return GroupedKey(n, k, *fields, groups=format_groups(pairs))


def _group(
    x: torch.Tensor, w: Weights, bias: torch.Tensor | None, residual: torch.Tensor | None, out: torch.Tensor | None
) -> Group:
    if out is None or not _has_writable_rows(out):
        out = x.new_empty(x.shape[0], w.shape[-2])
    if residual is not None and residual.stride(1) != 1:
        residual = residual.contiguous()
    weights = w.data if isinstance(w, Int4Weight) else tensors.aligned(w)
    return Group(tensors.aligned(x), weights, None if bias is None else bias.contiguous(), residual, out)


def _has_writable_rows(out: torch.Tensor) -> bool:
    (row_stride, value_stride), n = out.stride(), out.shape[1]
    return value_stride == 1 and row_stride >= n and (n % 2 == 1 or (out.data_ptr() | row_stride * 2) % 4 == 0)


@torch.library.custom_op("gemmtune::grouped_gemm", mutates_args=())
def _op(
    xs: list[torch.Tensor],
    data: list[torch.Tensor],
    counts: torch.Tensor | None,
    biases: list[torch.Tensor | None],
    residuals: list[torch.Tensor | None],
    ns: list[int],
    group_size: int,
    zero_points: bool,
    instance: str | None,
    kbatch: int,
) -> list[torch.Tensor]:
    ws = [
        Int4Weight(w, n, x.shape[1], x.dtype, group_size, zero_points) if w.dtype == torch.uint8 else w
        for x, w, n in zip(xs, data, ns, strict=True)
    ]
    return _multiply(xs, ws, counts, biases, residuals, [None] * len(xs), tensors.config_from_op(instance, kbatch))


_op.register_fake(
    lambda xs, data, counts, biases, residuals, ns, *rest: [
        x.new_empty(x.shape[0], n) for x, n in zip(xs, ns, strict=True)
    ]
)
