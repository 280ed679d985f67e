"""One projection of all experts, as each of vLLM's methods has loaded it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gemmtune.kernels.core.keys.dense import TILE_N
from gemmtune.kernels.models.codes import Codes, pack_experts
from gemmtune.kernels.models.experts import StackedLinear
from gemmtune.kernels.models.formats import decode_awq, decode_compressed

GPTQ, AWQ = "AutoGPTQMoEMethod", "AutoAWQMoEMethod"
WNA16 = "MoeWNA16Method"  # for GPTQ and AWQ where Marlin cannot serve, as when a group is split between ranks
W4A8 = "CompressedTensorsW4A8Fp8MoEMethod"
COMPRESSED = ("CompressedTensorsWNA16MarlinMoEMethod", "CompressedTensorsWNA16MoEMethod", W4A8)
METHODS = (GPTQ, AWQ, WNA16, *COMPRESSED)
BYTES_AT_ONCE = 1 << 28


def has_act_order(method: Any) -> bool:
    """Later releases dropped it."""
    if type(method).__name__ in COMPRESSED:
        return getattr(method, "actorder", None) == "group"
    return getattr(method.quant_config, "desc_act", False)


@dataclass(frozen=True)
class LoadedStack:
    layer: Any
    method: Any
    prefix: str  # of its parameters' names

    @property
    def name(self) -> str:
        """Of the parameter that holds the codes."""
        return self.prefix + ("weight_packed" if self._format in COMPRESSED else "qweight")

    def pack(self, dtype: torch.dtype) -> StackedLinear:
        """A model has thousands of experts, and each packing waits for the GPU. So several go as one matrix."""
        words = getattr(self.layer, self.name)
        count, n = len(words), len(self._codes(slice(1)).q)
        most = 1 if has_act_order(self.method) or n % TILE_N else max(1, BYTES_AT_ONCE // words[0].nbytes)
        step = max(each for each in range(1, min(most, count) + 1) if count % each == 0)
        w, order = pack_experts([self._codes(slice(first, first + step)) for first in range(0, count, step)], dtype)
        return StackedLinear(replace(w, data=w.data.view(count, -1, *w.data.shape[2:]), n=n), order)

    def _codes(self, experts: slice) -> Codes:
        """Of these experts, joined along N."""
        if self._format == AWQ:
            return decode_awq(*(self._read(leaf, experts).T for leaf in ("qweight", "qzeros", "scales")))
        if self._format == WNA16:
            return self._decode_bytes(experts)
        if self._format == GPTQ:  # vLLM takes only symmetric GPTQ.
            words, scales, zeros, groups = "qweight", "scales", None, "g_idx"
        else:
            words, scales, groups = "weight_packed", "weight_scale", "weight_g_idx"
            has_zeros = hasattr(self.layer, self.prefix + "weight_zero_point")
            zeros = self._read("weight_zero_point", experts) if has_zeros else None
        first = experts.start or 0
        g_idx = getattr(self.layer, self.prefix + groups).data[first] if has_act_order(self.method) else None
        return decode_compressed(self._read(words, experts), self._read(scales, experts), zeros, g_idx, None)

    def _decode_bytes(self, experts: slice) -> Codes:
        """This method cuts the groups of both stacks, and repeats their scales, even if only one stack needs it."""
        config, pairs = self.method.quant_config, self._read("qweight", experts)
        repeats = 1 if 2 * pairs.shape[1] % config.group_size else self.layer.group_size_div_factor
        scales, zeros = self._read("scales", experts)[:, ::repeats], None
        if config.has_zp:
            zeros = self._read("qzeros", experts)[:, ::repeats].T.contiguous().view(torch.int32).T
        return decode_compressed(pairs.view(torch.int32), scales, zeros, None, None)

    def _read(self, leaf: str, experts: slice) -> Tensor:
        parameter = getattr(self.layer, self.prefix + leaf)
        data: Tensor = parameter.data[experts]
        return (data.mT if self._format != W4A8 and parameter.is_transposed else data).flatten(0, 1)

    @property
    def _format(self) -> str:
        return type(self.method).__name__
