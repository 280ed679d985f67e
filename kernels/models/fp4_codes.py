"""FP4 weights as checkpoints store them, and their way into our layout."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.formats.fp4.packing import Fp4Weight, pack_fp4


@dataclass(frozen=True, eq=False)
class Fp4Codes:
    """What `pack_fp4` takes."""

    format: str
    pairs: Tensor
    scales: Tensor
    tensor_scale: Tensor | None = None

    def pack(self, dtype: torch.dtype) -> Fp4Weight:
        return pack_fp4(self.pairs, self.scales, self.tensor_scale, format=self.format, dtype=dtype)


def stacked(parts: Sequence[Fp4Codes], experts: int) -> Fp4Codes:
    """Each expert's parts, such as its gate and up, in turn. Each part keeps its own tensor scale."""
    if len({(each.format, each.pairs.dtype, each.scales.dtype, each.scales.shape) for each in parts}) > 1:
        raise InputError("the experts differ in their format or groups; quantise them alike")

    def joined(tensors: list[Tensor]) -> Tensor:
        return torch.unflatten(torch.cat(tensors), 0, (experts, -1))

    by_row = [each.tensor_scale.expand(len(each.pairs)) for each in parts if each.tensor_scale is not None]
    pairs, scales = joined([each.pairs for each in parts]), joined([each.scales for each in parts])
    return Fp4Codes(parts[0].format, pairs, scales, joined(by_row) if by_row else None)
