"""Packed weights."""

import functools
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.formats.packed.layout import dequantize_tiles
from gemmtune.kernels.formats.tensors import dtype_name


@dataclass(frozen=True, eq=False)
class PackedWeight:
    key_type: ClassVar[type[DenseKey]]
    data: torch.Tensor  # Stacked experts have one more axis in front.
    n: int
    k: int
    dtype: torch.dtype  # of the scales, and of the activations that these weights take
    group_size: int  # -1 for one scale a row
    zero_points: bool
    label: str = field(init=False, repr=False)  # the key as text, which is quick to hash

    def __post_init__(self) -> None:
        key, data = self.key, self.data
        if (data.shape[-3:], data.dtype) != ((key.n_tiles, key.k_tiles, key.tile_bytes), torch.uint8) or data.dim() > 4:
            raise InputError(f"{data.dtype} data of shape {list(data.shape)} is not the packed form of {key}")
        if not data.is_contiguous() or data.storage_offset() % 16:
            raise InputError("packed data must be contiguous and start on 16 bytes; clone it")
        object.__setattr__(self, "label", _label(key, data.dim()))

    @property
    def key(self) -> DenseKey:
        return self.key_type(self.n, self.k, dtype_name(self.dtype, "dtype"), self.group_size, self.zero_points)

    @property
    def shape(self) -> tuple[int, ...]:
        """[N, K], or [experts, N, K]."""
        return *self.data.shape[:-3], self.n, self.k

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: torch.device | str) -> Self:
        return replace(self, data=self.data.to(device))

    def dequantize(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The values (q - zero) * scale. They are exact in float32."""
        values = dequantize_tiles(self.data.flatten(0, -3), self.key)
        return values.view(*self.data.shape[:-3], -1, values.shape[1])[..., : self.n, : self.k].to(dtype or self.dtype)


@functools.lru_cache(maxsize=4096)
def _label(key: DenseKey, axes: int) -> str:
    return f"{key} {axes}"
