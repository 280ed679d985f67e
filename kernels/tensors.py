"""Checks the tensors that callers pass, and lays them out as kernels need."""

from collections.abc import Iterable

import torch
from torch.compiler import is_dynamo_compiling

from gemmtune.kernels.errors import InputError
from gemmtune.kernels.problem import Config

ALIGNMENT = 16  # bytes, for TMA and cp.async
TORCH_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_REAL_TENSORS = (torch.Tensor, torch.nn.Parameter)  # Another subclass may be a tracer's stand-in, with no memory.


def dtype_name(dtype: torch.dtype, of: str) -> str:
    for name, known in TORCH_DTYPES.items():
        if dtype == known:
            return name
    raise InputError(f"{of} must be float16 or bfloat16, the activations' dtype, not {dtype}")


def is_traced(x: torch.Tensor) -> bool:
    """Whether a call must go through its custom op."""
    return is_dynamo_compiling() or type(x) not in _REAL_TENSORS


def config_to_op(config: Config | None) -> tuple[str | None, int]:
    """A custom op takes only plain values."""
    return (None, 1) if config is None else (config.instance, config.kbatch)


def config_from_op(instance: str | None, kbatch: int) -> Config | None:
    return None if instance is None else Config(instance, kbatch)


def checked(
    tensor: torch.Tensor, name: str, shape: tuple[int, ...], dtype: torch.dtype, where: torch.device
) -> torch.Tensor:
    if tensor.shape != shape:
        raise InputError(f"{name} must have the shape {list(shape)}, not {list(tensor.shape)}")
    if tensor.dtype != dtype or tensor.device != where:
        raise InputError(f"{name} must be {dtype} on {where}, not {tensor.dtype} on {tensor.device}")
    return tensor


def holds_integers(values: torch.Tensor, low: int, high: int) -> bool:
    whole = not values.is_floating_point() or torch.equal(values, values.round())
    return whole and low <= values.min().item() and values.max().item() <= high


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A matrix, or a stack of them, with rows that are contiguous and start on 16 bytes; a copy only if need be."""
    width, unit = tensor.shape[-1], ALIGNMENT // tensor.element_size()
    *strides, value_stride = tensor.stride()
    is_on_units = tensor.data_ptr() % ALIGNMENT == 0 and not any(stride % unit for stride in strides)
    if value_stride == 1 and strides[-1] >= width and is_on_units:
        return tensor
    return tensor.new_empty(*tensor.shape[:-1], width + -width % unit)[..., :width].copy_(tensor.detach())


def overlaps(out: torch.Tensor, inputs: Iterable[torch.Tensor | None]) -> bool:
    """Whether writing `out` might change an input."""
    storage = out.untyped_storage()
    return any(each is not None and each.untyped_storage() is storage for each in inputs)


def is_writable_in_place(out: torch.Tensor, *inputs: torch.Tensor | None) -> bool:
    return out.is_contiguous() and out.data_ptr() % 4 == 0 and not overlaps(out, inputs)
