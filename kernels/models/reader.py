"""Reads one quantised layer from a checkpoint, in the layout that its config names."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.formats.packed.packing import convert_scales
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.models import formats, saved
from gemmtune.kernels.models.checkpoint import Checkpoint
from gemmtune.kernels.models.codes import Codes, regrouped
from gemmtune.kernels.models.fp4_codes import Fp4Codes
from gemmtune.kernels.models.layer import sizes
from gemmtune.kernels.models.quantization.scheme import Scheme

UNQUANTISED = (
    "it has no quantization_config; for an unquantised model, use swap_linears or from_pretrained(quantize='int4')"
)
_GPTQ = "qweight", "scales", "qzeros", "g_idx"
_COMPRESSED = "weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape"
_UNUSED = "input_scale", "input_global_scale", "input_zero_point"  # Static scales of quantised activations.
LEAVES = {  # A layer's tensors in each layout, first the one that shows it. Any layer may have a bias too.
    "gptq": _GPTQ,
    "gptq_v2": _GPTQ,
    "awq": ("qweight", "scales", "qzeros"),
    "compressed-tensors": (*_COMPRESSED, "weight_global_scale", "weight", *_UNUSED),
    "modelopt": ("weight_scale", "weight_scale_2", "weight", *_UNUSED),
    "gpt-oss": ("blocks", "scales"),
    "packed": ("packed", "layout", "order"),
}


class LayerReader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, names = checkpoint, checkpoint.names
        # The tensors tell, since a model that gemmtune 0.1.0 packed kept the config that it came with.
        self.is_packed = any(f"{name}.layout" in names for name in self._owners(".packed"))
        if self.is_packed:
            self._layout = "packed"
        elif checkpoint.quantization is None:
            raise InputError(UNQUANTISED)
        else:
            self._layout = checkpoint.quantization.layout()
        if self._layout == "modelopt" and (stacks := self._owners("_weight_scale_2")):
            cause = f"{min(stacks)} is a stack of experts, and ModelOpt's are read only where each is stored apart"
            raise InputError(f"{cause}; use the model's MXFP4 checkpoint, or its dense one with quantize='nvfp4'")
        # gpt-oss's layers are stacks of experts, whose tensors are named after the parameter: down_proj_blocks.
        self.has_stacks = self._layout == "gpt-oss"
        self._leaves, self._joint = LEAVES[self._layout], "_" if self.has_stacks else "."
        mark = self._joint + self._leaves[0]
        unpacked = self._owners(".weight_scale") if self._layout == "compressed-tensors" else set()
        self.layers = sorted(self._owners(mark) | unpacked)
        if not self.layers:
            raise InputError(f"the config says {self._layout}, but no tensor is named *{mark}; correct it")
        leaves = *self._leaves, "bias"
        self.tensors = names & {name + self._joint + leaf for name in self.layers for leaf in leaves}

    def weight_name(self, name: str) -> str:
        """What a dense checkpoint would call the layer's weight."""
        return name if self.has_stacks else f"{name}.weight"

    def size(self, name: str) -> int:
        """About the layer's bytes once packed, where scales and zero points add up to a fifth."""
        leaf = "weight" if self._has(name, "weight") else self._leaves[0]
        size = self._checkpoint.size(self._tensor(name, leaf))
        return size if self.is_packed else size * 6 // 5

    def bias(self, name: str, expected: bool, device: torch.device) -> Tensor | None:
        bias = self._optional(name, "bias", device, expected)
        return bias if bias is None or expected or bias.any() else None  # AutoGPTQ gave every layer one.

    def packed(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> tuple[PackedWeight, Tensor | None]:
        w = saved.restore(self._read(name, "packed", device), self._read(name, "layout", device))
        order = self._optional(name, "order", device)
        _require_shape(w.shape, shape)
        saved.check_order(order, w)
        return convert_scales(w, dtype), order

    def codes(self, name: str, alias: str, shape: Sequence[int], device: torch.device) -> Codes | Fp4Codes:
        scheme = self._scheme(name, alias)
        if scheme.floats:
            fp4 = self._fp4_codes(name, scheme.floats, device)
            _require_shape((*fp4.pairs.shape[:-1], 2 * fp4.pairs.shape[-1]), shape)
            return fp4
        codes = self._integer_codes(name, scheme, device)
        _require_shape(codes.q.shape, shape)
        return regrouped(codes, scheme.group_size)

    def activations(self, name: str, alias: str) -> str | None:
        if self.is_packed:
            return saved.activations_in(self._read(name, "layout", torch.device("cpu")))
        return self._scheme(name, alias).activations

    def _scheme(self, name: str, alias: str) -> Scheme:
        """`alias` is the layer's name in the model, by which the config may know it."""
        quantization = self._checkpoint.quantization
        assert quantization is not None
        return quantization.scheme_of([name, alias]) or quantization.usual

    def _integer_codes(self, name: str, scheme: Scheme, device: torch.device) -> Codes:
        read = functools.partial(self._read, name, device=device)
        optional = functools.partial(self._optional, name, device=device)
        if self._layout == "awq":
            return formats.decode_awq(read("qweight"), read("qzeros"), read("scales"))
        if self._layout != "compressed-tensors":
            tensors = read("qweight"), read("qzeros"), read("scales"), optional("g_idx", needed=scheme.act_order)
            return formats.decode_gptq(*tensors, 1 if self._layout == "gptq" else 2, scheme.bits)
        zeros = optional("weight_zero_point", needed=scheme.zero_points)
        g_idx = optional("weight_g_idx", needed=scheme.act_order)
        if self._has(name, "weight_packed") or (unpacked := optional("weight")) is None:
            words, shape = read("weight_packed"), optional("weight_shape")
        else:
            words, shape = formats.as_words(unpacked, scheme.bits), torch.tensor(unpacked.shape)
        return formats.decode_compressed(words, read("weight_scale"), zeros, g_idx, shape, scheme.bits)

    def _fp4_codes(self, name: str, format: str, device: torch.device) -> Fp4Codes:
        def read(leaf: str, axes: int) -> Tensor:
            tensor = self._read(name, leaf, device)
            if (tensor.numel() != 1) if axes == 0 else tensor.dim() != axes:
                wanted = f"have {axes} axes" if axes else "be one number"
                raise InputError(f"{leaf} must {wanted} in {format}, not {list(tensor.shape)}; check the format")
            return tensor if axes else tensor.float().reshape(())

        if self._layout == "gpt-oss":
            return Fp4Codes(format, read("blocks", 4).flatten(2), read("scales", 3))
        if self._layout == "modelopt":
            return Fp4Codes(format, read("weight", 2), read("weight_scale", 2), read("weight_scale_2", 0))
        tensor_scale = 1 / read("weight_global_scale", 0) if format == "nvfp4" else None
        return Fp4Codes(format, read("weight_packed", 2), read("weight_scale", 2), tensor_scale)

    def _owners(self, ending: str) -> set[str]:
        return {name.removesuffix(ending) for name in self._checkpoint.names if name.endswith(ending)}

    def _has(self, name: str, leaf: str) -> bool:
        return name + self._joint + leaf in self.tensors

    def _tensor(self, name: str, leaf: str) -> str:
        if not self._has(name, leaf):
            raise InputError(f"the checkpoint lacks its {leaf}; check that the files and the config belong together")
        return name + self._joint + leaf

    def _read(self, name: str, leaf: str, device: torch.device) -> Tensor:
        return self._checkpoint.read(self._tensor(name, leaf), device)

    def _optional(self, name: str, leaf: str, device: torch.device, needed: bool = False) -> Tensor | None:
        return self._read(name, leaf, device) if needed or self._has(name, leaf) else None


def _require_shape(found: Sequence[int], wanted: Sequence[int]) -> None:
    if tuple(found) != tuple(wanted):
        cause = f"it is {sizes(found)} here but {sizes(wanted)} in the model"
        raise InputError(f"{cause}; build that from this checkpoint's config")
