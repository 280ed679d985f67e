"""Checks the tensors of a call, and hands over its results."""

from collections.abc import Iterable

import torch
from torch._C import _len_torch_dispatch_stack as active_modes
from torch.compiler import is_dynamo_compiling

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.formats.tensors import require_tensor

_REAL_TENSORS = (torch.Tensor, torch.nn.Parameter)  # Another subclass may be a tracer's stand-in, with no memory.


def is_traced(x: object) -> bool:
    """Whether a call must go through its custom op. A tracer that missed the launch would record only an allocation."""
    return is_dynamo_compiling() or type(x) not in _REAL_TENSORS or active_modes() > 0


def check(
    tensor: torch.Tensor | None, name: str, shape: tuple[int, ...], x: torch.Tensor, dtype: torch.dtype | None = None
) -> None:
    """An operand that goes with `x`, if given: on its device, and by default of its dtype."""
    if tensor is None:
        return
    if type(tensor) not in _REAL_TENSORS or tensor.layout is not torch.strided:
        require_tensor(tensor, name)
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not is_traced(x):
            raise InputError(f"{name} is a {type(tensor).__name__}, which no kernel can read; pass a plain tensor")
    if tensor.shape != shape:
        raise InputError(f"{name} must have the shape {list(shape)}, not {list(tensor.shape)}")
    if tensor.dtype is not (dtype or x.dtype) or tensor.device != x.device:
        raise InputError(f"{name} must be {dtype or x.dtype} on {x.device}, not {tensor.dtype} on {tensor.device}")


def storages(tensors: Iterable[torch.Tensor | None]) -> set[torch.UntypedStorage]:
    return {each.untyped_storage() for each in tensors if each is not None}


def deliver(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    """Copies a result that no kernel could write into `out` itself. As with a kernel, autograd has no say."""
    if out is None or out is result:
        return result
    if not is_traced(out) and _overlaps_itself(out):
        raise InputError(f"out's elements share memory, with strides of {list(out.stride())}; clone it")
    with torch.no_grad() if is_traced(out) else torch.inference_mode():
        out.copy_(result)
    return out


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += stride * (size - 1)
    return False
