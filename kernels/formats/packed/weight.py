"""Packed weights."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys import registry
from gemmtune.kernels.core.keys.dense import DenseKey, check_activations
from gemmtune.kernels.formats.packed.layout import dequantize_tiles
from gemmtune.kernels.formats.tensors import TORCH_DTYPES, dtype_name


@dataclass(frozen=True, eq=False)
class PackedWeight:
    data: torch.Tensor  # Stacked experts have one more axis in front.
    n: int
    k: int
    dtype: torch.dtype  # of the activations that these weights take
    group_size: int  # -1 for one scale a row
    zero_points: bool
    format: str
    key: DenseKey = field(init=False, repr=False)
    fp8_key: DenseKey = field(init=False, repr=False)  # made here, since Dynamo cannot trace the making
    signature: object = field(init=False, repr=False)  # shared by weights that differ only in their values

    def __post_init__(self) -> None:
        fields = self.format, self.n, self.k, self.dtype, self.group_size, self.zero_points
        key = packed_key(*fields)
        check_packed(self.data, key)
        object.__setattr__(self, "key", key)
        object.__setattr__(self, "fp8_key", packed_key(*fields, "fp8") if key.format.fp8_decoder else key)
        object.__setattr__(self, "signature", _signature(key, type(self.data), self.data.shape, self.device))

    @classmethod
    def of(cls, data: torch.Tensor, key: DenseKey) -> Self:
        return cls(data, key.n, key.k, TORCH_DTYPES[key.dtype], key.group_size, key.zero_points, key.op)

    @property
    def shape(self) -> tuple[int, ...]:
        """[N, K], or [experts, N, K]."""
        return *self.data.shape[:-3], self.n, self.k

    @property
    def device(self) -> torch.device:
        return self.data.device

    def key_for(self, activations: str | None) -> DenseKey:
        """The key of a call with such activations."""
        check_activations(activations or "", self.format, self.key.format)
        return self.fp8_key if activations else self.key

    def to(self, device: torch.device | str) -> Self:
        return replace(self, data=self.data.to(device))

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The weights' values. They are exact in float32, but for the product with NVFP4's tensor scale."""
        values = dequantize_tiles(self.data.flatten(0, -3), self.key)
        return values.view(*self.data.shape[:-3], -1, values.shape[1])[..., : self.n, : self.k].to(dtype or self.dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__match_args__}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release's pickles also hold a `label`, and leave the format to their class."""
        type(self).__init__(self, **{name: state[name] for name in self.__match_args__ if name in state})


def packed_key(
    format: str, n: int, k: int, dtype: torch.dtype, group_size: int, zero_points: bool, activations: str = ""
) -> DenseKey:
    return _shared_key(registry.format_key_type(format), n, k, dtype, group_size, zero_points, activations)


@functools.lru_cache(maxsize=4096)  # A custom op asks at every call, and one object compares with itself at once.
def _shared_key(
    key_type: type[DenseKey], n: int, k: int, dtype: torch.dtype, size: int, zeros: bool, activations: str
) -> DenseKey:
    return key_type(n, k, dtype_name(dtype, "dtype"), size, zeros, activations=activations)


@functools.lru_cache(maxsize=4096)
def _signature(*facts: Hashable) -> object:
    """It hashes and compares at once."""
    return object()


def check_packed(data: torch.Tensor, key: DenseKey) -> None:
    if (data.shape[-3:], data.dtype) != (key.packed_shape, torch.uint8) or data.dim() > 4:
        raise InputError(f"{data.dtype} data of shape {list(data.shape)} is not the packed form of {key}")
    if not data.is_contiguous() or data.storage_offset() % 16:
        raise InputError("packed data must be contiguous and start on 16 bytes; clone it")
