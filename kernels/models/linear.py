"""`nn.Linear` with packed weights."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.formats.fp4.packing import Fp4Weight
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.kernels.formats.int4.packing import Int4Weight, quantize_int4
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.formats.tensors import dtype_name
from gemmtune.kernels.models import formats
from gemmtune.kernels.models.codes import Codes, pack_codes
from gemmtune.kernels.models.layer import PackedLayer
from gemmtune.kernels.ops.dense.gemm import dense_gemm


class PackedLinear(PackedLayer):
    """For inference."""

    def forward(self, x: Tensor) -> Tensor:
        w = self._weight
        if x.dtype is not w.dtype and x.is_floating_point() and torch.is_autocast_enabled(x.device.type):
            return self.forward(x.to(w.dtype)).to(torch.get_autocast_dtype(x.device.type))
        if is_compiling():
            return self._traced(x)
        # Finding a module's tensor as an attribute takes about a microsecond, so these go to its dictionaries.
        buffers = self._buffers
        if w.data is not buffers["packed"]:
            w = self.weight
        if buffers["order"] is not None:
            x = self._gathered(x)
        return dense_gemm(x, w, self._parameters["bias"], None, None, self.activations)

    def _traced(self, x: Tensor) -> Tensor:
        """The graph must read the buffer itself, and a trace cannot afford to wrap that in a new PackedWeight."""
        w = self._weight
        if x.dtype != w.dtype:
            raise InputError(f"x is {x.dtype}, but the weights were packed for {w.dtype}")
        form = w.n, w.group_size, w.zero_points, None, 1, w.format, self.activations or ""
        with torch.no_grad():
            y: Tensor = torch.ops.gemmtune.dense_gemm(self._gathered(x), self.packed, self.bias, *form)
        return y

    def _gathered(self, x: Tensor) -> Tensor:
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            raise InputError(f"x must have the shape [..., {self.in_features}] for these weights, not {list(x.shape)}")
        if (order := self._buffers["order"]) is None:
            return x
        if x.device != order.device:
            raise InputError(f"x is on {x.device}, but the weights are on {order.device}")
        return x.index_select(-1, order)


class Int8Linear(PackedLinear):
    """With int8 weights."""


class Fp4Linear(PackedLinear):
    """With MXFP4 or NVFP4 weights."""


class Int4Linear(PackedLinear):
    """`nn.Linear` with int4 weights, for inference. A new one holds zeros, for `load_state_dict` to replace."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        group_size: int = 128,
        zero_points: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float16,
    ) -> None:
        key = Int4Key(out_features, in_features, dtype_name(dtype, "dtype"), group_size, zero_points)
        data = torch.zeros(key.packed_shape, dtype=torch.uint8, device=device)
        w = Int4Weight(data, key.n, key.k, dtype, group_size, zero_points)
        super().__init__(w, None, data.new_zeros(key.n, dtype=dtype) if bias else None)

    @classmethod
    def from_linear(cls, linear: nn.Linear, group_size: int = 128, *, zero_points: bool = False) -> Self:
        """Rounds to nearest, as `quantize_int4` does. A layer on the meta device gives one on the meta device."""
        weight, bias = linear.weight, linear.bias
        if not weight.is_meta:
            return cls.holding(quantize_int4(weight, group_size, zero_points=zero_points), None, bias)
        n, k = weight.shape
        return cls(
            k, n, bias is not None, group_size=group_size, zero_points=zero_points, device="meta", dtype=weight.dtype
        )

    @classmethod
    def from_gptq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        g_idx: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        version: int = 1,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """`version` is 2 where the checkpoint's format is `gptq_v2`. `dtype` defaults to that of the scales."""
        return cls._decoded(formats.decode_gptq(qweight, qzeros, scales, g_idx, version), bias, dtype)

    @classmethod
    def from_awq(
        cls,
        qweight: Tensor,
        qzeros: Tensor,
        scales: Tensor,
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Takes the tensors of AWQ's GEMM version."""
        return cls._decoded(formats.decode_awq(qweight, qzeros, scales), bias, dtype)

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: Tensor,
        weight_scale: Tensor,
        weight_zero_point: Tensor | None = None,
        weight_g_idx: Tensor | None = None,
        weight_shape: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Takes the tensors of the pack-quantized format."""
        codes = formats.decode_compressed(weight_packed, weight_scale, weight_zero_point, weight_g_idx, weight_shape)
        return cls._decoded(codes, bias, dtype)

    @classmethod
    def _decoded(cls, codes: Codes, bias: Tensor | None, dtype: torch.dtype | None) -> Self:
        return cls.holding(*pack_codes(codes, dtype), bias)


def linear_for(w: PackedWeight, order: Tensor | None = None, bias: Tensor | None = None) -> PackedLinear:
    """The layer of the weights' format."""
    kind = Int4Linear if isinstance(w, Int4Weight) else Fp4Linear if isinstance(w, Fp4Weight) else Int8Linear
    return kind.holding(w, order, bias)
