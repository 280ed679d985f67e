"""Linear layers with FP4 weights.

Ours takes the place of the whole method, not of its kernel: by then vLLM has given a fused layer one tensor scale.
"""

from typing import Any, Self

import torch
from torch import nn

from gemmtune.kernels.engines.vllm.linear_method import MethodReplacement
from gemmtune.kernels.engines.vllm.policy import Matchup
from gemmtune.kernels.formats.fp4.packing import pack_fp4
from gemmtune.kernels.models.linear import PackedLinear, linear_for

_COMPRESSED = ("CompressedTensorsW4A4Fp4", "CompressedTensorsW4A4Mxfp4", "CompressedTensorsW4A8Mxfp4")
# Later releases have only the last, for all of ModelOpt's formats.
_MODELOPT = ("ModelOptNvFp4LinearMethod", "ModelOptNvFp4W4A16LinearMethod", "ModelOptLinearMethod")
_SCALES = ("weight_scale", "weight_global_scale", "weight_scale_2")


def is_fp4(layer: nn.Module, method: Any) -> bool:
    name = type(method).__name__
    return name in _COMPRESSED or (name in _MODELOPT and hasattr(layer, "weight_scale_2"))


class GemmtuneFp4LinearMethod(MethodReplacement):
    note = "gemmtune runs FP4 linear layers weight-only, even where the checkpoint asks for FP4 activations."

    @classmethod
    def of(cls, layer: Any, method: Any) -> Self | str:
        """Or the reason why there is none."""
        if getattr(method.kernel, "input_quant_key", lambda: None)() is not None:
            return "vLLM may quantise their input before it reaches them"
        if getattr(layer, "_retain_weight_for_gather", False):
            return "the model gathers rows of their weights"
        return cls(layer, Matchup("FP4 linear layers", 4, type(method.kernel).__name__))

    def _pack(self, layer: Any) -> dict[str, PackedLinear]:
        name, by_part = "weight_packed" if hasattr(layer, "weight_packed") else "weight", None
        if hasattr(layer, "weight_scale_2"):
            by_part = layer.weight_scale_2.data
        elif hasattr(layer, "weight_global_scale"):
            by_part = 1 / layer.weight_global_scale.data
        widths = torch.tensor(layer.logical_widths, device=layer.weight_scale.device)
        by_row = None if by_part is None else by_part.repeat_interleave(widths)
        w = pack_fp4(getattr(layer, name).data, layer.weight_scale.data, by_row, dtype=layer.params_dtype)
        return {name: linear_for(w)}

    def _sources(self, layer: nn.Module) -> list[str]:
        return [name for name in _SCALES if hasattr(layer, name)]
