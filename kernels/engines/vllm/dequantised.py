"""Linear layers for which vLLM has no kernel object, since it would dequantise them at every call.

Under VLLM_BATCH_INVARIANT it does that for AWQ, and in later releases for GPTQ and compressed-tensors.
"""

from typing import Any

import torch
from torch import nn

from gemmtune.kernels.engines.vllm.linear_method import MethodReplacement
from gemmtune.kernels.engines.vllm.policy import Matchup
from gemmtune.kernels.models.codes import pack_codes
from gemmtune.kernels.models.formats import decode_awq, decode_compressed
from gemmtune.kernels.models.linear import PackedLinear, linear_for

AWQ, GPTQ, COMPRESSED = "AutoAWQLinearMethod", "AutoGPTQLinearMethod", "CompressedTensorsWNA16"
# The parameters that hold the codes, the scales and the zero points.
PARAMETERS = dict.fromkeys((AWQ, GPTQ), ("qweight", "scales", "qzeros"))
PARAMETERS[COMPRESSED] = "weight_packed", "weight_scale", "weight_zero_point"


def replacement_for(layer: nn.Module, method: Any) -> "GemmtuneLinearMethod | str":
    """Or the reason why there is none. `method` is the layer's scheme, if it has one."""
    if (name := type(method).__name__) not in PARAMETERS:
        return f"it has no kernel for {name}"
    if (bits := method.num_bits if name == COMPRESSED else method.quant_config.weight_bits) not in (4, 8):
        return f"it has no kernel for {bits}-bit weights"
    return GemmtuneLinearMethod(layer, Matchup("linear layers", bits, name))


class GemmtuneLinearMethod(MethodReplacement):
    def _pack(self, layer: nn.Module) -> dict[str, PackedLinear]:
        """The parameters are still as the checkpoint has them."""
        names, bits = PARAMETERS[self.matchup.rival], self.matchup.bits
        words, scales = (getattr(layer, name).data for name in names[:2])
        zeros: Any = getattr(layer, names[2]).data if hasattr(layer, names[2]) else None
        if self.matchup.rival == AWQ:
            codes = decode_awq(words, zeros, scales)
        elif self.matchup.rival == GPTQ:  # vLLM takes only symmetric GPTQ.
            codes = decode_compressed(words.T, scales.T, None, None, None, bits)
        else:
            shape = torch.tensor([len(words), layer.input_size_per_partition], device="cpu")
            codes = decode_compressed(words, scales, zeros, None, shape, bits)
        return {names[0]: linear_for(*pack_codes(codes, scales.dtype))}

    def _sources(self, layer: nn.Module) -> list[str]:
        return [name for name in PARAMETERS[self.matchup.rival] if hasattr(layer, name)]
