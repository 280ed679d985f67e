"""Reads one quantised layer from a checkpoint, in the layout that its config names."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.formats.packed.packing import convert_scales
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.models import formats, saved
from gemmtune.kernels.models.checkpoint import Checkpoint
from gemmtune.kernels.models.codes import Codes, regrouped
from gemmtune.kernels.models.layer import sizes

UNQUANTISED = (
    "it has no quantization_config; for an unquantised model, use swap_linears or from_pretrained(quantize='int4')"
)
_GPTQ = "qweight", "scales", "qzeros", "g_idx"
LEAVES = {  # A layer's tensors in each layout, its codes first. Any layer may have a bias too.
    "gptq": _GPTQ,
    "gptq_v2": _GPTQ,
    "awq": ("qweight", "scales", "qzeros"),
    "compressed-tensors": ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape"),
    "packed": ("packed", "layout", "order"),
}


class LayerReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, names = checkpoint, checkpoint.names
        # The tensors tell, since a model that gemmtune 0.1.0 packed kept the config that it came with.
        self.is_packed = any(f"{name}.layout" in names for name in self._owners("packed"))
        if self.is_packed:
            self._layout = "packed"
        elif checkpoint.quantization is None:
            raise InputError(UNQUANTISED)
        else:
            self._layout = checkpoint.quantization.layout()
        self._leaves = LEAVES[self._layout]
        self.layers = self._owners(self._leaves[0])
        if not self.layers:
            raise InputError(f"the config says {self._layout}, but no tensor is named *.{self._leaves[0]}; correct it")
        self.tensors = names & {f"{name}.{leaf}" for name in self.layers for leaf in (*self._leaves, "bias")}

    def size(self, name: str) -> int:
        """About the layer's bytes once packed, where scales and zero points add up to a fifth."""
        count = math.prod(self._checkpoint.shape(f"{name}.{self._leaves[0]}"))
        return count if self.is_packed else count * 4 * 6 // 5

    def bias(self, name: str, expected: bool, device: torch.device) -> Tensor | None:
        if not expected and f"{name}.bias" not in self.tensors:
            return None
        bias = self._read(name, "bias", device)
        return bias if expected or bias.any() else None  # AutoGPTQ gave every layer one.

    def packed(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> tuple[PackedWeight, Tensor | None]:
        w = saved.restore(self._read(name, "packed", device), self._read(name, "layout", device))
        order = self._read(name, "order", device) if f"{name}.order" in self.tensors else None
        _require_shape(w.shape, shape)
        saved.check_order(order, w)
        return convert_scales(w, dtype), order

    def codes(self, name: str, alias: str, shape: Sequence[int], device: torch.device) -> Codes:
        """`alias` is the layer's name in the model, by which the config may know it."""
        quantization = self._checkpoint.quantization
        assert quantization is not None
        scheme = quantization.scheme_of([name, alias]) or quantization.usual

        def optional(leaf: str, needed: bool = False) -> Tensor | None:
            return self._read(name, leaf, device) if needed or f"{name}.{leaf}" in self.tensors else None

        q, scales = (self._read(name, leaf, device) for leaf in self._leaves[:2])
        if self._layout == "compressed-tensors":
            zeros, g_idx = optional("weight_zero_point", scheme.zero_points), optional("weight_g_idx", scheme.act_order)
            codes = formats.decode_compressed(q, scales, zeros, g_idx, optional("weight_shape"), scheme.bits)
        elif self._layout == "awq":
            codes = formats.decode_awq(q, self._read(name, "qzeros", device), scales)
        else:
            qzeros, g_idx = self._read(name, "qzeros", device), optional("g_idx", scheme.act_order)
            codes = formats.decode_gptq(q, qzeros, scales, g_idx, 1 if self._layout == "gptq" else 2, scheme.bits)
        _require_shape(codes.q.shape, shape)
        return regrouped(codes, scheme.group_size)

    def _owners(self, leaf: str) -> list[str]:
        return sorted(name.removesuffix(f".{leaf}") for name in self._checkpoint.names if name.endswith(f".{leaf}"))

    def _read(self, name: str, leaf: str, device: torch.device) -> Tensor:
        if f"{name}.{leaf}" not in self.tensors:
            raise InputError(f"the checkpoint lacks its {leaf}; check that the files and the config belong together")
        return self._checkpoint.read(f"{name}.{leaf}", device)


def _require_shape(found: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(found) != tuple(wanted):
        cause = f"it is {sizes(found)} here but {sizes(wanted)} in the model"
        raise InputError(f"{cause}; build that from this checkpoint's config")
