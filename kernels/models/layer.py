"""A module that holds packed weights, and moves, casts, saves and loads them as torch does its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.problem import Key
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.families.instance import Instances
from gemmtune.kernels.formats.packed.packing import convert_scales
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.formats.tensors import TORCH_DTYPES
from gemmtune.kernels.models import saved
from gemmtune.kernels.models.naming import naming
from gemmtune.kernels.models.quantization.scheme import weight_only_notice


class PackedLayer(nn.Module):
    """Weights [N, K] or [E, N, K] in any format. The order and the bias of a stack have its axis in front too."""

    packed: Tensor
    order: Tensor | None  # With act-order, the input that each packed column takes.
    bias: nn.Parameter | None
    asked_activations: str | None = None  # "fp8", as a W4A8 checkpoint asks
    activations: str | None = None  # The same while the device has a kernel for them. Calls take these.
    instances: Instances = staticmethod(catalog.instances)  # that its calls run

    def __init__(self, w: PackedWeight, order: Tensor | None = None, bias: Tensor | None = None) -> None:
        super().__init__()
        _check_bias(bias, w)
        self.in_features, self.out_features, self._weight = w.k, w.n, w
        self.register_buffer("packed", w.data)
        self.register_buffer("order", order)
        own_bias = None if bias is None else nn.Parameter(bias.detach().to(w.device, w.dtype, copy=True), False)
        self.register_parameter("bias", own_bias)

    @classmethod
    def holding(cls, w: PackedWeight, order: Tensor | None = None, bias: Tensor | None = None) -> Self:
        """Wraps existing weights, whatever the subclass's constructor takes."""
        layer = cls.__new__(cls)
        PackedLayer.__init__(layer, w, order, bias)
        return layer

    @property
    def weight(self) -> PackedWeight:
        """The packed weights, as `warmup` takes them. With act-order, their columns are sorted by group."""
        # Offloading libraries and `functional_call` replace a buffer without telling its module.
        if self._weight.data is not self.packed:
            self._weight = replace(self._weight, data=self.packed)
        return self._weight

    @property
    def key(self) -> Key:
        """Under which its calls are tuned."""
        return self._weight.key_for(self.activations)

    def ask_for(self, activations: str | None) -> str | None:
        """Sets `asked_activations`. Returns a notice for the user if calls cannot take them on this device."""
        self.asked_activations = self.activations = activations
        if activations is None or self._can_take_activations():
            return None
        self.activations = None
        return weight_only_notice(activations.upper())

    def _can_take_activations(self) -> bool:
        return bool(catalog.families(self.key, devices.describe(self.packed.device)))

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The dense weight that this layer stands for."""
        values = self.weight.dequantize(dtype)
        return values if self.order is None else values.take_along_dim(self.order.argsort().unsqueeze(-2), -1)

    def extra_repr(self) -> str:
        key = self._weight.key
        form = f"{key.op}, dtype={key.dtype}, group_size={key.group_size}, zero_points={key.zero_points}"
        form += f", activations={self.activations}" if self.activations else ""
        return f"{sizes(self._weight.shape)} {form}, bias={self.bias is not None}, act_order={self.order is not None}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Every `.to()` and `.half()` ends here. A cast passes over bytes, so empty tensors show what it is meant to do.
        w = self.weight
        dtype = fn(w.data.new_empty(0, dtype=w.dtype)).dtype
        if dtype not in TORCH_DTYPES.values():
            raise InputError(f"{type(self).__name__} has no kernel for {dtype}; use .half() or .bfloat16()")
        if fn(w.data.new_empty(0)).dtype != torch.uint8:
            raise InputError(f"{type(self).__name__}'s packed bytes cannot be cast by .type(); use .to()")
        w = convert_scales(w, dtype)
        self._weight, self.packed = w, w.data
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._weight = replace(w, data=self.packed)
        self.ask_for(self.asked_activations)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "layout"] = saved.layout_of(self._weight, self.asked_activations)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        packed, layout = state.get(prefix + "packed"), state.pop(prefix + "layout", None)
        if packed is not None or layout is not None:
            with naming(prefix.removesuffix(".") or type(self).__name__):
                w, order = saved.restore(packed, layout), state.get(prefix + "order")
                if w.shape != self._weight.shape:
                    raise InputError(f"the saved weights are {sizes(w.shape)}, not {sizes(self._weight.shape)}")
                if w.format != self._weight.format:
                    raise InputError(f"the saved weights are {w.key.op}, not {self._weight.key.op}")
                saved.check_order(order, w)
                _check_bias(state.get(prefix + "bias"), w)
                state[prefix + "packed"] = self._make_room(w, order, metadata.get("assign_to_params_buffers", False))
                self.ask_for(saved.activations_in(layout))
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _make_room(self, w: PackedWeight, order: Tensor | None, assign: bool) -> Tensor:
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
        self.ask_for(self.asked_activations)


def sizes(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _check_bias(bias: Tensor | None, w: PackedWeight) -> None:
    if bias is not None and bias.shape != w.shape[:-1]:
        raise InputError(f"bias must have the shape {list(w.shape[:-1])}, not {list(bias.shape)}")
