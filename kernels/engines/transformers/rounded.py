"""Quantises a dense checkpoint as it loads."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.quantizers.auto import register_quantizer

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.engines.transformers.quantizer import Quantizer, Request
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.models.naming import naming
from gemmtune.kernels.models.slots import Slot


@register_quantizer("gemmtune-rounded")
class Rounded(Quantizer):
    """Packs each dense weight as it arrives, so the dense model is never whole in memory."""

    def __init__(self, request: Request, **options: Any) -> None:
        super().__init__(request, **options)
        assert request.rounding is not None
        self._rounding, self._packed = request.rounding, dict[str, PackedWeight | Exception]()

    def choose(self, model: Any, files: Sequence[Path]) -> list[Slot]:
        return self._rounding.choose(model)

    def receive(self, slot: Slot, weight: Tensor) -> None:
        try:
            self._packed[slot.weight] = self._pack(slot, weight.mT if slot.transposed else weight)
        except InputError as error:  # transformers would bury it in a report, so `layer` raises it.
            self._packed[slot.weight] = InputError(f"{slot.weight}: {error}")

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
