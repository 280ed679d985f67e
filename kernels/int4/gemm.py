"""`int4_gemm` and `warmup`."""

import contextlib
from collections.abc import Callable, Hashable, Iterable

import torch
from torch.compiler import is_dynamo_compiling

from gemmtune.kernels import catalog, dispatch
from gemmtune.kernels.devices import allocator, describe
from gemmtune.kernels.errors import CompileError, InputError
from gemmtune.kernels.family import Instance, Launch
from gemmtune.kernels.int4.key import Int4Key
from gemmtune.kernels.int4.packing import Int4Weight
from gemmtune.kernels.problem import Config, Device, Problem

ALIGNMENT = 16  # bytes, for TMA and cp.async
_ALIGNED_VALUES = ALIGNMENT // 2


# A launch, what allocates its output, and the output's shape. A plain tuple unpacks fastest.
_Plan = tuple[Launch, Callable[[], torch.Tensor], tuple[int, ...]]
_REAL_TENSORS = (torch.Tensor, torch.nn.Parameter)  # Another subclass may be a tracer's stand-in, with no memory.


def int4_gemm(
    x: torch.Tensor,
    w: Int4Weight,
    bias: torch.Tensor | None = None,
    *,
    out: torch.Tensor | None = None,
    config: Config | None = None,
) -> torch.Tensor:
    """x @ w.T + bias, for x [..., K] and packed weights [N, K]. It is for inference, and has no gradient.

    The result goes into `out`, if given. `config` overrides the tables.
    """
    if type(w) is not Int4Weight:
        raise InputError(f"w must come from pack_int4 or quantize_int4, not be a {type(w).__name__}")
    if is_dynamo_compiling() or type(x) not in _REAL_TENSORS:
        result = _custom_op(x, w, bias, config)
        return result if out is None else _checked(out, "out", x, tuple(result.shape)).copy_(result)

    # Every eager call pays for these lines, so whatever follows from the signature is checked only once.
    data, stride = w.data, w.k
    signature = (x.shape, x.dtype, x.device, data.get_device(), w.label, config)
    launch, allocate, out_shape = dispatch.current.plans.get(signature) or _plan(signature, x, w, config)
    if not x.is_contiguous() or x.data_ptr() % ALIGNMENT or stride % _ALIGNED_VALUES:
        x = _aligned_rows(x)
        stride = x.stride(0)
    if bias is not None:
        bias = _checked(bias, "bias", x, (w.n,)).contiguous()
    if out is not None and _is_writable_in_place(_checked(out, "out", x, out_shape), x, bias):
        launch(x, stride, data, bias, out)
        return out
    result = allocate()
    launch(x, stride, data, bias, result)
    return result if out is None else out.copy_(result)


def _plan(signature: Hashable, x: torch.Tensor, w: Int4Weight, config: Config | None) -> _Plan:
    _check_activations(x, w)
    dispatcher, m, out_shape = dispatch.current, x.numel() // w.k, (*x.shape[:-1], w.n)
    launch = dispatcher.bind(Problem(w.key, m), x.device, config) if m else lambda *operands: None
    plan = launch, allocator(out_shape, x.dtype, x.device), out_shape
    dispatcher.remember(signature, plan)
    return plan


def _check_activations(x: torch.Tensor, w: Int4Weight) -> None:
    if x.dtype != w.dtype:
        raise InputError(f"x is {x.dtype}, but the weights were packed for {w.dtype}")
    if x.device != w.data.device:
        raise InputError(f"x is on {x.device}, but the weights are on {w.data.device}")
    if x.dim() == 0 or x.shape[-1] != w.k:
        raise InputError(f"x must have the shape [..., {w.k}] for these weights, not {list(x.shape)}")


def _checked(tensor: torch.Tensor, name: str, x: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    if tensor.shape != shape:
        raise InputError(f"{name} must have the shape {list(shape)}, not {list(tensor.shape)}")
    if tensor.dtype != x.dtype or tensor.device != x.device:
        raise InputError(f"{name} must be {x.dtype} on {x.device} like x, not {tensor.dtype} on {tensor.device}")
    return tensor


def _is_writable_in_place(out: torch.Tensor, x: torch.Tensor, bias: torch.Tensor | None) -> bool:
    storage = out.untyped_storage()
    shared = storage is x.untyped_storage() or (bias is not None and storage is bias.untyped_storage())
    return out.is_contiguous() and out.data_ptr() % 4 == 0 and not shared


def _aligned_rows(x: torch.Tensor) -> torch.Tensor:
    """x as a matrix whose rows are contiguous and start on 16 bytes; a copy only if need be."""
    k = x.shape[-1]
    rows = x.detach().reshape(-1, k)
    row_stride, value_stride = rows.stride()
    if value_stride == 1 and row_stride >= k and row_stride % _ALIGNED_VALUES == rows.data_ptr() % ALIGNMENT == 0:
        return rows
    return rows.new_empty(len(rows), k + -k % _ALIGNED_VALUES)[:, :k].copy_(rows)


def _custom_op(x: torch.Tensor, w: Int4Weight, bias: torch.Tensor | None, config: Config | None) -> torch.Tensor:
    _check_activations(x, w)
    choice = (None, 1) if config is None else (config.instance, config.kbatch)
    with torch.no_grad():
        result: torch.Tensor = _op(x, w.data, bias, w.n, w.group_size, w.zero_points, *choice)
    return result


@torch.library.custom_op("gemmtune::int4_gemm", mutates_args=())
def _op(
    x: torch.Tensor,
    data: torch.Tensor,
    bias: torch.Tensor | None,
    n: int,
    group_size: int,
    zero_points: bool,
    instance: str | None,
    kbatch: int,
) -> torch.Tensor:
    w = Int4Weight(data, n, x.shape[-1], x.dtype, group_size, zero_points)
    return int4_gemm(x, w, bias, config=None if instance is None else Config(instance, kbatch))


@_op.register_fake
def _op_result(x: torch.Tensor, data: torch.Tensor, bias: torch.Tensor | None, n: int, *rest: object) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], n)


def warmup(weights: Iterable[Int4Weight], max_m: int = 8192) -> None:
    """Compiles and loads now, in parallel, every kernel that these weights need for M up to `max_m`."""
    if max_m < 1:
        raise InputError(f"max_m must be at least 1, not {max_m}")
    dispatcher = dispatch.current
    needed: dict[tuple[Instance[Int4Key], Int4Key, Device], tuple[Int4Weight, int]] = {}
    for w in {(w.key, w.device): w for w in weights}.values():
        key, device = w.key, describe(w.device)
        for m in sorted({max_m, *(top + 1 for top in (0, *dispatcher.breakpoints(key, device)) if top < max_m)}):
            instance = catalog.instances(key.op)[dispatcher.resolve(Problem(key, m), device).instance]
            needed.setdefault((instance, key, device), (w, m))

    def compile_quietly(instance: Instance[Int4Key], key: Int4Key, device: Device) -> None:
        with contextlib.suppress(CompileError):  # The call below warns, and falls back.
            instance.compile(key, device)

    with catalog.compile_pool() as pool:
        list(pool.map(lambda job: compile_quietly(*job), needed))
    for w, m in needed.values():
        if w.device.type == "cuda":  # Only a call loads a kernel, and makes Triton compile.
            x = _aligned_rows(torch.zeros(m, w.k, dtype=w.dtype, device=w.device))
            launch = dispatcher.bind(Problem(w.key, m), w.device, recorded=False)
            launch(x, x.stride(0), w.data, None, x.new_empty(m, w.n))
