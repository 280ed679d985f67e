"""Checks the tensors that callers give to be packed."""

import torch

from gemmtune.kernels.core.errors import InputError

TORCH_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def dtype_name(dtype: torch.dtype, of: str) -> str:
    for name, known in TORCH_DTYPES.items():
        if dtype == known:
            return name
    raise InputError(f"{of} must be float16 or bfloat16, the activations' dtype, not {dtype}")


def require_tensor(value: object, name: str) -> None:
    if not isinstance(value, torch.Tensor):
        raise InputError(f"{name} must be a tensor, not a {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise InputError(f"{name} must be a dense tensor, not a sparse or nested one")


def require_values(value: torch.Tensor, name: str) -> None:
    require_tensor(value, name)
    if value.is_meta:
        raise InputError(f"{name} is on the meta device, so it has no values to pack")


def holds_integers(values: torch.Tensor, low: int, high: int) -> bool:
    whole = torch.equal(values, values.round()) if values.is_floating_point() else not values.is_complex()
    return whole and low <= values.min().item() and values.max().item() <= high
