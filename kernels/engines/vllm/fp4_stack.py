"""One projection of all experts, as each of vLLM's FP4 methods has loaded it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmtune.kernels.core.problem import ceil_div
from gemmtune.kernels.formats.fp4.packing import pack_fp4
from gemmtune.kernels.models.experts import StackedLinear


class Leaves(NamedTuple):
    """The ends of a method's parameters' names."""

    codes: str
    tensor_scale: str | None = None
    divides: bool = False  # by its tensor scale


GPT_OSS = "GptOssMxfp4MoEMethod"
FP4_METHODS = {
    GPT_OSS: Leaves("weight"),
    "CompressedTensorsW4A4Mxfp4MoEMethod": Leaves("weight_packed"),
    "PackedMxfp4MoEMethod": Leaves("weight_packed"),  # in later releases, where no activations are named
    "CompressedTensorsW4A4Nvfp4MoEMethod": Leaves("weight_packed", "weight_global_scale", divides=True),
    "ModelOptNvFp4FusedMoE": Leaves("weight", "weight_scale_2"),
}


@dataclass(frozen=True)
class Fp4Stack:
    layer: Any
    method: Any
    prefix: str  # of its parameters' names

    @property
    def name(self) -> str:
        """Of the parameter that holds the codes."""
        return self.prefix + self._leaves.codes

    def pack(self, dtype: torch.dtype) -> StackedLinear:
        """Without the padding that vLLM adds for its own kernel. Ranks share I in whole groups."""
        codes, scales, moe = self._read(self._leaves.codes), self._read("weight_scale"), self.layer.moe_config
        group = 2 * codes.shape[2] // scales.shape[2]
        width = ceil_div(moe.intermediate_size_per_partition_unpadded, group) * group
        k = moe.hidden_dim_unpadded if self.prefix == "w13_" else width

        def rows(values: Tensor) -> Tensor:
            if self.prefix == "w2_":
                return values[:, : moe.hidden_dim_unpadded]
            parts = 1 if type(self.method).__name__ == GPT_OSS else 2  # Its gate and up are interleaved.
            return torch.unflatten(values, 1, (parts, -1))[:, :, : 2 * width // parts].flatten(1, 2)

        codes, scales, by_row = rows(codes[..., : k // 2]), rows(scales[..., : k // group]), None
        if self._leaves.tensor_scale:  # Gate and up each have their own.
            stored = self._read(self._leaves.tensor_scale).view(len(codes), -1)
            factors = 1 / stored if self._leaves.divides else stored
            by_row = factors.repeat_interleave(codes.shape[1] // factors.shape[1], 1)
        bias = rows(self._read("bias")) if moe.has_bias else None
        return StackedLinear(pack_fp4(codes, scales, by_row, dtype=dtype), None, bias)

    def _read(self, leaf: str) -> Tensor:
        data: Tensor = getattr(self.layer, self.prefix + leaf).data
        return data

    @property
    def _leaves(self) -> Leaves:
        return FP4_METHODS[type(self.method).__name__]
