"""Loads a checkpoint that is quantised already."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn
from transformers.quantizers.auto import register_quantizer

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.engines.transformers.quantizer import Quantizer
from gemmtune.kernels.models.checkpoint import Checkpoint
from gemmtune.kernels.models.reader import LEAVES, UNQUANTISED
from gemmtune.kernels.models.slots import Slot
from gemmtune.kernels.models.stored import SPARE, StoredLayers

# Stacking renames an expert's `weight_scale` to `down_proj_scale`.
_OWN_LEAVES = {leaf.removeprefix("weight") for leaves in LEAVES.values() for leaf in (*leaves, "bias")} - {""}


@register_quantizer("gemmtune-stored")
class Stored(Quantizer):
    """Reads the quantised tensors itself, a layer at a time, once the dense ones are in place."""

    def choose(self, model: Any, files: Sequence[Path]) -> list[Slot]:
        if any(each.suffix != ".safetensors" for each in files):
            is_dense = self.request.quantization is None
            raise InputError(UNQUANTISED if is_dense else "it holds no .safetensors file; convert it to that format")
        self._stored = stored = StoredLayers(model, Checkpoint(files, self.request.quantization))
        layers = set(stored.reader.layers)
        for name in stored.other_names:
            # Such a tensor changes what a layer computes, as AWQ's scaled activations do.
            if name.rpartition(".")[0] in layers or (name.endswith(".scales") and not stored.renaming.place(name)):
                raise InputError(f"the model has no place for {name}; use a checkpoint without it")
        for slot in stored.slots:
            stand_in = model.get_parameter(slot.weight).new_empty([1] * len(slot.shape))
            setattr(model.get_submodule(slot.owner), slot.weight.rpartition(".")[2], nn.Parameter(stand_in))
        absent = (f"^{re.escape(name)}$" for slot in stored.slots for name in slot.tensors)
        model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), *absent}
        ours = f"({'|'.join(_OWN_LEAVES)})$", SPARE.pattern
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}
        self._names = model.state_dict().keys()
        return stored.slots

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """A packed model is saved as it stands, so a conversion that keeps a name must not apply twice."""
        is_converted = self._stored.reader.is_packed and self._names >= set(self._stored.other_names)
        return [] if is_converted else weight_conversions

    def size(self, slot: Slot) -> int:
        return self._stored.size(slot)

    def layer(self, model: Any, slot: Slot) -> nn.Module:
        return self._stored.layer(slot, self.dtype, self.request.device or model.get_parameter(slot.weight).device)
