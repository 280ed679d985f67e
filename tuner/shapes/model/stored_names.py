"""What checkpoints, and so their ignore lists, call the layers that transformers renames as it loads."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from transformers.core_model_loading import revert_weight_conversion

from gemmtune.kernels.models.renaming import Renaming
from gemmtune.kernels.models.slots import Slot

_FIRST_EXPERT = re.compile(r"\.0(?=\.\w+$)")


def stored_names(model: Any, slots: Sequence[Slot]) -> dict[Slot, list[str]]:
    """One name for a layer, and for a stack of experts one for each part, with `*` for an expert's number."""
    weights = {each.weight: model.get_parameter(each.weight)[: 1 if each.is_stack else None] for each in slots}
    renaming, found = Renaming(model), defaultdict[str, dict[int, str]](dict)
    for name in revert_weight_conversion(model, weights):
        if (place := renaming.place(name)) and not place.converted:
            layer = name.removesuffix(".weight")
            found[place.name][place.part] = layer if place.expert is None else _FIRST_EXPERT.sub(".*", layer)
    return {slot: _names(slot, [name for _, name in sorted(found[slot.weight].items())]) for slot in slots}


def _names(slot: Slot, stored: list[str]) -> list[str]:
    if not slot.is_stack:
        return stored or [slot.name]
    if stored and "*" in stored[0]:
        return stored
    # Even where the model's own checkpoints are stacked, quantisers store one expert at a time.
    leaf = slot.weight.rpartition(".")[2]
    return [f"{slot.owner}.*.{each}" for each in (("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,))]
