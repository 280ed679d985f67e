"""Random quantised weights, before any kernel's packing."""

from dataclasses import dataclass
from typing import Self

import torch

from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.formats.packed.layout import pack_tiles, scale_dtype
from gemmtune.kernels.formats.packed.weight import PackedWeight


@dataclass(frozen=True, eq=False)
class Quantized:
    key: DenseKey
    codes: torch.Tensor  # [N, K], a byte each
    scales: torch.Tensor  # [N, groups]
    zeros: torch.Tensor | None  # likewise

    @classmethod
    def random(cls, key: DenseKey, device: torch.device, exact: bool = False) -> Self:
        groups, levels = (key.n, key.row_groups), key.largest_code + 1
        codes = torch.randint(levels, (key.n, key.k), device=device, dtype=torch.uint8)
        zeros = torch.randint(levels, groups, device=device, dtype=torch.uint8) if key.zero_points else None
        if exact:  # Only a power of two leaves an 8-bit code exact in bf16.
            sizes = 2 ** torch.randint(3, groups, device=device) / 4
        else:
            sizes = torch.rand(groups, device=device) / 6 + 0.03
        return cls(key, codes, (sizes / levels).to(scale_dtype(key)), zeros)

    def packed(self) -> PackedWeight:
        return PackedWeight.of(pack_tiles(self.codes, self.scales, self.zeros, self.key), self.key)

    def values(self) -> torch.Tensor:
        """In float32, worked out without the packing."""
        values = self.key.format.decode(self.codes).view(*self.scales.shape, -1)
        if self.zeros is not None:
            values -= self.key.format.decode(self.zeros)[..., None]
        return values.mul_(self.scales.float()[..., None]).flatten(1)


def words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """The last axis as checkpoints pack it: in int32, the first code lowest."""
    return (codes[..., 0::2] | codes[..., 1::2] << 4 if bits == 4 else codes).contiguous().view(torch.int32)
