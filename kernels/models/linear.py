"""`Int4Linear`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.kernels.formats.int4.packing import Int4Weight, quantize_int4
from gemmtune.kernels.formats.packed.packing import convert_scales
from gemmtune.kernels.formats.tensors import TORCH_DTYPES, dtype_name
from gemmtune.kernels.models import formats, saved
from gemmtune.kernels.models.codes import Codes, pack_codes
from gemmtune.kernels.models.naming import naming
from gemmtune.kernels.ops.int4.gemm import int4_gemm


class Int4Linear(nn.Module):
    """`nn.Linear` with int4 weights, for inference. A new one holds zeros, for `load_state_dict` to replace."""

    packed: Tensor
    order: Tensor | None  # With act-order, the input that each packed column takes.
    bias: nn.Parameter | None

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
        super().__init__()
        key = Int4Key(out_features, in_features, dtype_name(dtype, "dtype"), group_size, zero_points)
        data = torch.zeros(key.n_tiles, key.k_tiles, key.tile_bytes, dtype=torch.uint8, device=device)
        self.in_features, self.out_features = in_features, out_features
        self._weight = Int4Weight(data, key.n, key.k, dtype, group_size, zero_points)
        self.register_buffer("packed", data)
        self.register_buffer("order", None)
        self.register_parameter("bias", nn.Parameter(data.new_zeros(key.n, dtype=dtype), False) if bias else None)

    @classmethod
    def from_linear(cls, linear: nn.Linear, group_size: int = 128, *, zero_points: bool = False) -> Self:
        """Rounds to nearest, as `quantize_int4` does. A layer on the meta device gives one on the meta device."""
        weight, bias = linear.weight, linear.bias
        if not weight.is_meta:
            return cls._holding(quantize_int4(weight, group_size, zero_points=zero_points), None, bias)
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
        return cls._holding(*pack_codes(codes, dtype), bias)

    @classmethod
    def _holding(cls, w: Int4Weight, order: Tensor | None, bias: Tensor | None) -> Self:
        _check_bias(bias, w.n)
        layer = cls(w.k, w.n, False, group_size=w.group_size, device="meta")
        layer._weight, layer.packed, layer.order = w, w.data, order
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().to(w.device, w.dtype, copy=True), False)
        return layer

    @property
    def weight(self) -> Int4Weight:
        """The packed weights, as `warmup` takes them. With act-order, their columns are sorted by group."""
        # Offloading libraries and `functional_call` replace a buffer without telling its module.
        if self._weight.data is not self.packed:
            self._weight = replace(self._weight, data=self.packed)
        return self._weight

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight of the `nn.Linear` that this layer stands for."""
        values = self.weight.dequantize(dtype)
        return values if self.order is None else values[:, self.order.argsort()]

    def forward(self, x: Tensor) -> Tensor:
        if is_compiling():
            return self._traced(x)
        # Finding a module's tensor as an attribute takes about a microsecond, so these go to its dictionaries.
        w, buffers = self._weight, self._buffers
        if w.data is not buffers["packed"]:
            w = self.weight
        if buffers["order"] is not None:
            x = self._gathered(x)
        return int4_gemm(x, w, self._parameters["bias"])

    def _traced(self, x: Tensor) -> Tensor:
        """The graph must read the buffer itself, and a trace cannot afford to wrap that in a new Int4Weight."""
        w = self._weight
        if x.dtype != w.dtype:
            raise InputError(f"x is {x.dtype}, but the weights were packed for {w.dtype}")
        with torch.no_grad():
            operands = self._gathered(x), self.packed, self.bias
            y: Tensor = torch.ops.gemmtune.int4_gemm(*operands, self.out_features, w.group_size, w.zero_points, None, 1)
        return y

    def _gathered(self, x: Tensor) -> Tensor:
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            raise InputError(f"x must have the shape [..., {self.in_features}] for these weights, not {list(x.shape)}")
        if (order := self._buffers["order"]) is None:
            return x
        if x.device != order.device:
            raise InputError(f"x is on {x.device}, but the weights are on {order.device}")
        return x.index_select(-1, order)

    def extra_repr(self) -> str:
        return f"{self._weight.label}, bias={self.bias is not None}, act_order={self.order is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Every `.to()` and `.half()` ends here. A cast passes over bytes, so empty tensors show what it is meant to do.
        w = self.weight
        dtype = fn(w.data.new_empty(0, dtype=w.dtype)).dtype
        if dtype not in TORCH_DTYPES.values():
            raise InputError(f"Int4Linear has no kernel for {dtype}; use .half() or .bfloat16()")
        if fn(w.data.new_empty(0)).dtype != torch.uint8:
            raise InputError("Int4Linear's packed bytes cannot be cast by .type(); use .to()")
        w = convert_scales(w, dtype)
        self._weight, self.packed = w, w.data
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._weight = replace(w, data=self.packed)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "layout"] = saved.layout_of(self._weight)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        packed, layout = state.get(prefix + "packed"), state.pop(prefix + "layout", None)
        if packed is not None or layout is not None:
            with naming(prefix.removesuffix(".") or "Int4Linear"):
                w, order = saved.restore(packed, layout), state.get(prefix + "order")
                if (w.n, w.k) != (self.out_features, self.in_features):
                    raise InputError(f"the saved weights are {w.n}x{w.k}, not {self.out_features}x{self.in_features}")
                saved.check_order(order, w.k)
                _check_bias(state.get(prefix + "bias"), w.n)
                state[prefix + "packed"] = self._make_room(w, order, metadata.get("assign_to_params_buffers", False))
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _make_room(self, w: Int4Weight, order: Tensor | None, assign: bool) -> Tensor:
        """Takes on the form of saved weights, and returns the bytes to load.

        Buffers that already fit are kept, since a captured CUDA graph has their addresses.
        """
        if assign:
            # A file's mapping may put a tensor at any address, and the kernels need 16 bytes.
            self.packed = data = w.data.clone()
        else:
            w = convert_scales(w, self._weight.dtype)
            data = w.data
            if data.shape != self.packed.shape:
                self.packed = self.packed.new_empty(data.shape)
        if order is None or self.order is None:
            self.order = None if order is None else torch.empty_like(order, device=self.packed.device)
        self._weight = replace(w, data=self.packed)
        return data

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_weight": saved.layout_of(self._weight)}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        w = saved.restore(state["_buffers"]["packed"], state["_weight"])
        super().__setstate__({**state, "_weight": w})  # type: ignore[no-untyped-call]


def _check_bias(bias: Tensor | None, n: int) -> None:
    if bias is not None and bias.shape != (n,):
        raise InputError(f"bias must have the shape [{n}], not {list(bias.shape)}")
