"""Checks the tensors that callers pass, and lays them out as kernels need."""

import torch
from torch._C import _len_torch_dispatch_stack as active_modes
from torch.compiler import is_dynamo_compiling

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Config

ALIGNMENT = 16  # bytes, for TMA and cp.async
TORCH_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_REAL_TENSORS = (torch.Tensor, torch.nn.Parameter)  # Another subclass may be a tracer's stand-in, with no memory.


def dtype_name(dtype: torch.dtype, of: str) -> str:
    for name, known in TORCH_DTYPES.items():
        if dtype == known:
            return name
    raise InputError(f"{of} must be float16 or bfloat16, the activations' dtype, not {dtype}")


def is_traced(x: torch.Tensor) -> bool:
    """Whether a call must go through its custom op. A tracer that missed the launch would record only an allocation."""
    return is_dynamo_compiling() or type(x) not in _REAL_TENSORS or active_modes() > 0


def config_to_op(config: Config | None) -> tuple[str | None, int]:
    """A custom op takes only plain values."""
    return (None, 1) if config is None else (config.instance, config.kbatch)


def config_from_op(instance: str | None, kbatch: int) -> Config | None:
    return None if instance is None else Config(instance, kbatch)


def require_tensor(value: object, name: str) -> None:
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{name} must be a tensor, not a {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise InputError(f"{name} must be a dense tensor, not a sparse or nested one")


def require_values(value: torch.Tensor, name: str) -> None:
    require_tensor(value, name)
    if value.is_meta:
        raise InputError(f"{name} is on the meta device, so it has no values to pack")


def checked(
    tensor: torch.Tensor, name: str, shape: tuple[int, ...], x: torch.Tensor, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """An operand that goes with `x`: on its device, and by default of its dtype."""
    if type(tensor) not in _REAL_TENSORS or tensor.layout is not torch.strided:
        require_tensor(tensor, name)
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not is_traced(x):
            raise InputError(f"{name} is a {type(tensor).__name__}, which no kernel can read; pass a plain tensor")
    if tensor.shape != shape:
        raise InputError(f"{name} must have the shape {list(shape)}, not {list(tensor.shape)}")
    if tensor.dtype is not (dtype or x.dtype) or tensor.device != x.device:
        raise InputError(f"{name} must be {dtype or x.dtype} on {x.device}, not {tensor.dtype} on {tensor.device}")
    return tensor


def holds_integers(values: torch.Tensor, low: int, high: int) -> bool:
    whole = torch.equal(values, values.round()) if values.is_floating_point() else not values.is_complex()
    return whole and low <= values.min().item() and values.max().item() <= high


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A matrix, or a stack of them, with rows that are contiguous and start on 16 bytes; a copy only if need be."""
    width, unit = tensor.shape[-1], ALIGNMENT // tensor.element_size()
    *strides, value_stride = tensor.stride()
    is_on_units = tensor.data_ptr() % ALIGNMENT == 0 and not any(stride % unit for stride in strides)
    if value_stride == 1 and strides[-1] >= width and is_on_units:
        return tensor
    return tensor.new_empty(*tensor.shape[:-1], width + -width % unit)[..., :width].copy_(tensor.detach())


def storages(*inputs: torch.Tensor | None) -> set[torch.UntypedStorage]:
    """An output in one of these is computed elsewhere first, since writing it might change an input."""
    return {each.untyped_storage() for each in inputs if each is not None}


def is_writable_in_place(out: torch.Tensor, *inputs: torch.Tensor | None) -> bool:
    return out.is_contiguous() and out.data_ptr() % 4 == 0 and out.untyped_storage() not in storages(*inputs)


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
