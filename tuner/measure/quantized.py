"""Random quantised weights, before any kernel's packing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from gemmtune.kernels.core.keys.dense import DenseKey
from gemmtune.kernels.formats.fp4.packing import FORMATS as FP4_FORMATS
from gemmtune.kernels.formats.fp4.packing import Fp4Weight
from gemmtune.kernels.formats.fp4.recoding import fp4_tiles
from gemmtune.kernels.formats.packed.layout import pack_tiles, scale_dtype
from gemmtune.kernels.formats.packed.weight import PackedWeight


@dataclass(frozen=True, eq=False)
class Quantized:
    key: DenseKey
    codes: torch.Tensor  # [N, K], a byte each
    scales: torch.Tensor  # [N, groups]
    zeros: torch.Tensor | None  # likewise
    tensor_scale: float = 1  # NVFP4's

    @classmethod
    def random(cls, key: DenseKey, device: torch.device, exact: bool = False) -> Self:
        groups, levels = (key.n, key.row_groups), key.largest_code + 1
        codes = torch.randint(levels, (key.n, key.k), device=device, dtype=torch.uint8)
        if key.op in FP4_FORMATS:
            return cls(key, codes, *_fp4_scales(key, device, exact))
        zeros = torch.randint(levels, groups, device=device, dtype=torch.uint8) if key.zero_points else None
        if exact:  # Only a power of two leaves an 8-bit code exact in bf16.
            sizes = 2 ** torch.randint(3, groups, device=device) / 4
        else:
            sizes = torch.rand(groups, device=device) / 6 + 0.03
        return cls(key, codes, (sizes / levels).to(scale_dtype(key)), zeros)

    def packed(self) -> PackedWeight:
        if self.key.op in FP4_FORMATS:
            by_row = torch.full((self.key.n,), float(self.tensor_scale), device=self.codes.device)
            return Fp4Weight.of(fp4_tiles(self.codes, self.scales.view(torch.uint8), by_row, self.key), self.key)
        return PackedWeight.of(pack_tiles(self.codes, self.scales, self.zeros, self.key), self.key)

    def values(self) -> torch.Tensor:
        """In float32, worked out without the packing."""
        values = self.key.format.decode(self.codes).view(*self.scales.shape, -1)
        if self.zeros is not None:
            values -= self.key.format.decode(self.zeros)[..., None]
        return values.mul_(self.scales.float()[..., None] * self.tensor_scale).flatten(1)


def _fp4_scales(key: DenseKey, device: torch.device, exact: bool) -> tuple[torch.Tensor, None, float]:
    """In the types that checkpoints have."""
    sizes = 2 ** torch.randint(2, (key.n, key.row_groups), device=device).float()
    if key.op == "mxfp4":
        return (sizes / 32).to(torch.float8_e8m0fnu), None, 1
    if not exact:
        sizes *= torch.rand_like(sizes) + 0.5
    return sizes.to(torch.float8_e4m3fn), None, 1 / 32 if exact else 0.02


def words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """The last axis as checkpoints pack it: in int32, the first code lowest."""
    return (codes[..., 0::2] | codes[..., 1::2] << 4 if bits == 4 else codes).contiguous().view(torch.int32)


def stack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """As bytes, since few of torch's kernels take 8-bit floats."""
    return torch.stack([each.contiguous().view(torch.uint8) for each in tensors]).view(tensors[0].dtype)
