"""The gate and up of a dense MLP, with the activation between them and the way down."""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from gemmtune.kernels.models.codes import Codes, pack_codes
from gemmtune.kernels.models.linear import PackedLinear
from gemmtune.kernels.ops.gated.gemm import GATED, gated_gemm


class GatedLinear(PackedLinear):
    """Computes silu(gate) * up, without a bias. Its rows are the gate's and up's in turn."""

    instances = staticmethod(GATED.instances)

    @classmethod
    def of(cls, codes: Codes, dtype: torch.dtype) -> Self:
        """`codes` has all of the gate first."""
        rows = torch.arange(len(codes.q), device=codes.q.device).view(2, -1).T.flatten()
        zeros = None if codes.zeros is None else codes.zeros[rows]
        return cls.holding(*pack_codes(replace(codes, q=codes.q[rows], scales=codes.scales[rows], zeros=zeros), dtype))

    def forward(self, x: Tensor) -> Tensor:
        return gated_gemm(self._gathered(x), self.packed, self._weight.key)
