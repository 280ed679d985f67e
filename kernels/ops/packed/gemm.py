"""The call behind `int4_gemm` and `int8_gemm`."""

from collections.abc import Callable, Hashable

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Config, Problem
from gemmtune.kernels.cuda.devices import allocator
from gemmtune.kernels.dispatch import dispatcher
from gemmtune.kernels.families.instance import Launch
from gemmtune.kernels.formats import tensors
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.formats.tensors import ALIGNMENT, checked, is_traced

# A launch, what allocates its output, and the output's shape. A plain tuple unpacks fastest.
_Plan = tuple[Launch, Callable[[], torch.Tensor], tuple[int, ...]]
CustomOp = Callable[..., torch.Tensor]


def gemm(
    op: CustomOp | None,
    x: torch.Tensor,
    w: PackedWeight,
    bias: torch.Tensor | None,
    out: torch.Tensor | None,
    config: Config | None,
) -> torch.Tensor:
    """`op` is None inside the custom op itself."""
    if is_traced(x) and op:
        _check(x, w)
        for name, tensor, shape in (("bias", bias, (w.n,)), ("out", out, (*x.shape[:-1], w.n))):
            if tensor is not None:
                checked(tensor, name, shape, x)
        with torch.no_grad():
            result = op(x, w.data, bias, w.n, w.group_size, w.zero_points, *tensors.config_to_op(config))
        return tensors.deliver(result, out)

    # Every eager call pays for these lines, so whatever follows from the signature is checked only once.
    data, stride = w.data, w.k
    signature = (x.shape, x.dtype, x.device, data.get_device(), w.label, config)
    launch, allocate, out_shape = dispatcher.current.plans.get(signature) or _plan(signature, x, w, config)
    if not x.is_contiguous() or (x.data_ptr() | stride * 2) % ALIGNMENT:
        tensors.require_tensor(x, "x")
        x = tensors.aligned(x.detach().reshape(-1, w.k))
        stride = x.stride(0)
    if bias is not None:
        bias = checked(bias, "bias", (w.n,), x).contiguous()
    if out is not None and tensors.is_writable_in_place(checked(out, "out", out_shape, x), x, bias):
        launch(x, stride, data, bias, out)
        return out
    result = allocate()
    launch(x, stride, data, bias, result)
    return result if out is None else tensors.deliver(result, out)


def custom_op(kind: type[PackedWeight]) -> CustomOp:
    """Registers gemmtune::int4_gemm or gemmtune::int8_gemm."""

    @torch.library.custom_op(f"gemmtune::{kind.key_type.op}_gemm", mutates_args=())
    def op(
        x: torch.Tensor,
        data: torch.Tensor,
        bias: torch.Tensor | None,
        n: int,
        group_size: int,
        zero_points: bool,
        instance: str | None,
        kbatch: int,
    ) -> torch.Tensor:
        w = kind(data, n, x.shape[-1], x.dtype, group_size, zero_points)
        return gemm(None, x, w, bias, None, tensors.config_from_op(instance, kbatch))

    op.register_fake(lambda x, data, bias, n, *rest: x.new_empty(*x.shape[:-1], n))
    return op


def _plan(signature: Hashable, x: torch.Tensor, w: PackedWeight, config: Config | None) -> _Plan:
    _check(x, w)
    m, out_shape = x.numel() // w.k, (*x.shape[:-1], w.n)
    launch = dispatcher.current.bind(Problem(w.key, m), x.device, config) if m else lambda *operands: None
    plan = launch, allocator(out_shape, x.dtype, x.device), out_shape
    dispatcher.current.remember(signature, plan)
    return plan


def _check(x: torch.Tensor, w: PackedWeight) -> None:
    tensors.require_tensor(x, "x")
    if w.data.dim() != 3:
        raise InputError("w holds stacked experts; use grouped_gemm")
    if x.dtype != w.dtype:
        raise InputError(f"x is {x.dtype}, but the weights were packed for {w.dtype}")
    if x.device != w.data.device:
        raise InputError(f"x is on {x.device}, but the weights are on {w.data.device}")
    if x.dim() == 0 or x.shape[-1] != w.k:
        raise InputError(f"x must have the shape [..., {w.k}] for these weights, not {list(x.shape)}")
