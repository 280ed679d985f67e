"""`batched_gemm`."""

import functools

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.kernels.core.problem import Config
from gemmtune.kernels.dispatch import dispatcher
from gemmtune.kernels.formats import tensors
from gemmtune.kernels.formats.tensors import checked

_key = functools.lru_cache(maxsize=4096)(BatchedKey)


def batched_gemm(
    a: torch.Tensor, b: torch.Tensor, *, out: torch.Tensor | None = None, config: Config | None = None
) -> torch.Tensor:
    """`torch.bmm` for fp16 or bf16, without a gradient: a [B, M, K] times b [B, K, N].

    Either may be a transposed view, with any batch stride. `config` overrides the tables.
    """
    tensors.require_tensor(a, "a")
    tensors.require_tensor(b, "b")
    if a.dim() != 3 or b.dim() != 3:
        raise InputError(f"a and b must be [B, M, K] and [B, K, N], not {list(a.shape)} and {list(b.shape)}")
    (batch, m, k), n = a.shape, b.shape[2]
    checked(b, "b", (batch, k, n), a)
    if out is not None:
        checked(out, "out", (batch, m, n), a)
    if not tensors.is_traced(a):
        return tensors.deliver(_multiply(a, b, out, config), out)
    with torch.no_grad():
        return tensors.deliver(_op(a, b, *tensors.config_to_op(config)), out)


def _multiply(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None, config: Config | None) -> torch.Tensor:
    (batch, m, k), n, dtype = a.shape, b.shape[2], tensors.dtype_name(a.dtype, "a")
    if 0 in (batch, m, n, k):
        return a.new_zeros(batch, m, n)
    if out is None or not tensors.is_writable_in_place(out, a, b):
        out = a.new_empty(batch, m, n)
    key = _key(n, k, dtype, batch, _is_transposed(a), _is_transposed(b))
    dispatcher.current.launch_for(key, m, a.device, config)(a, b, out)
    return out


def _is_transposed(stack: torch.Tensor) -> bool:
    _, row_stride, value_stride = stack.stride()
    return row_stride == 1 and value_stride != 1


@torch.library.custom_op("gemmtune::batched_gemm", mutates_args=())
def _op(a: torch.Tensor, b: torch.Tensor, instance: str | None, kbatch: int) -> torch.Tensor:
    return _multiply(a, b, None, tensors.config_from_op(instance, kbatch))


_op.register_fake(lambda a, b, *rest: a.new_empty(*a.shape[:2], b.shape[2]))
