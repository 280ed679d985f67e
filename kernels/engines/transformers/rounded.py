"""Quantises a dense checkpoint as it loads."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantizer

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.engines.transformers.quantizer import Quantizer, Request
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.models.naming import naming
from gemmtune.kernels.models.slots import Slot


@register_quantizer("gemmtune-rounded")
class Rounded(Quantizer, ConversionOps):
    """Packs each dense weight as it arrives, so the dense model is never whole in memory."""

    def __init__(self, request: Request, **options: Any) -> None:
        super().__init__(request, **options)
        assert request.rounding is not None
        self._rounding, self._packed = request.rounding, dict[str, PackedWeight | Exception]()

    def choose(self, model: Any, files: Sequence[Path]) -> list[Slot]:
        return self._rounding.choose(model)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.slots

    def get_quantize_ops(self) -> ConversionOps:
        return self

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Tensor]:  # type: ignore[override]
        arrived = {name: value[0] if isinstance(value, list) else value for name, value in input_dict.items()}
        for name in arrived.keys() & self.slots.keys():
            slot, weight = self.slots[name], arrived[name]
            arrived[name] = weight.new_zeros([1] * weight.dim())
            try:
                self._packed[name] = self._pack(slot, weight.mT if slot.transposed else weight)
            except InputError as error:  # transformers would bury it in a report, so `layer` raises it.
                self._packed[name] = InputError(f"{name}: {error}")
        return arrived

    def size(self, slot: Slot) -> int:
        return math.prod(slot.shape[:-2]) * self._rounding.key(slot).weight_bytes()

    def layer(self, model: Any, slot: Slot) -> nn.Module:
        if isinstance(w := self._packed.pop(slot.weight), Exception):
            raise w
        with naming(slot.name):
            return slot.layer(w, None, None if slot.bias is None else model.get_parameter(slot.bias))

    def _pack(self, slot: Slot, weight: Tensor) -> PackedWeight:
        if weight.shape != slot.shape:
            raise InputError(f"it is {list(weight.shape)} here but {list(slot.shape)} in the model; check its config")
        return self._rounding.round(slot, weight.to(self.request.device, self.dtype))
