"""A checkpoint's quantised layers, matched to a model's slots."""

import re
import warnings
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import nn

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.models.checkpoint import Checkpoint
from gemmtune.kernels.models.codes import Codes, fuse, pack_codes, pack_experts
from gemmtune.kernels.models.fp4_codes import Fp4Codes, stacked
from gemmtune.kernels.models.layer import PackedLayer
from gemmtune.kernels.models.naming import naming
from gemmtune.kernels.models.quantization.scheme import weight_only_notice
from gemmtune.kernels.models.reader import LayerReader
from gemmtune.kernels.models.renaming import Place, Renaming
from gemmtune.kernels.models.slots import Slot, slots

# Older checkpoints saved the rotary frequencies in every layer. The scales serve only a quantised KV cache.
SPARE = re.compile(r"\.(rotary_emb\.inv_freq|(kv?|v)_(scale|zero_point))$")


class StoredLayers:
    def __init__(self, model: nn.Module, checkpoint: Checkpoint) -> None:
        self.reader, self.renaming = LayerReader(checkpoint), Renaming(model)
        self.other_names = sorted(name for name in checkpoint.names - self.reader.tensors if not SPARE.search(name))
        self._sources: dict[Slot, dict[Place, str]] = defaultdict(dict)  # A slot's one stored layer, or its experts'.
        by_weight = slots(model)
        packed = {each.name: Place(each.weight) for each in by_weight.values() if self.reader.is_packed}
        for name in self.reader.layers:
            place = packed.get(name) or self.renaming.place(self.reader.weight_name(name))
            if place is None or place.name not in by_weight:
                what = "no such layer" if place is None else f"a {_class_at(model, place)} there"
                raise InputError(
                    f"{name} is quantised, but the model has {what}; build a model where it is an nn.Linear"
                )
            if place.converted:
                raise InputError(
                    f"transformers splits or permutes {name} as it loads; use a checkpoint where it is dense"
                )
            self._sources[by_weight[place.name]][place] = name
        self.slots = list(self._sources)
        filled = {each.owner for each in self.slots}
        if dense := [each for each in by_weight.values() if each.owner in filled and each not in self._sources]:
            raise InputError(f"{dense[0].weight} is dense, unlike the experts' other weights; quantise them alike")
        self._notices = set[str]()
        if checkpoint.quantization and (asked := checkpoint.quantization.unserved_activations):
            self._warn_once(weight_only_notice(asked))

    def size(self, slot: Slot) -> int:
        """About the bytes that its packed layer takes."""
        return sum(map(self.reader.size, self._sources[slot].values()))

    def layer(self, slot: Slot, dtype: torch.dtype, device: torch.device) -> PackedLayer:
        layer, (name, *_) = self._layer(slot, dtype, device), self._sources[slot].values()
        if notice := layer.ask_for(self.reader.activations(name, name if slot.is_stack else slot.name)):
            self._warn_once(f"{notice}, off Hopper GPUs")
        return layer

    def _warn_once(self, notice: str) -> None:
        if notice not in self._notices:
            self._notices.add(notice)
            warnings.warn(notice, stacklevel=1)

    def _layer(self, slot: Slot, dtype: torch.dtype, device: torch.device) -> PackedLayer:
        if slot.is_stack and not (self.reader.is_packed or self.reader.has_stacks):
            return self._stack(slot, dtype, device)
        name, *_ = self._sources[slot].values()
        with naming(name):
            bias = self.reader.bias(name, slot.bias is not None, device)
            if self.reader.is_packed:
                return slot.layer(*self.reader.packed(name, slot.shape, dtype, device), bias)
            codes = self.reader.codes(name, slot.name, slot.shape, device)
            w, order = pack_codes(codes, dtype) if isinstance(codes, Codes) else (codes.pack(dtype), None)
            return slot.layer(w, order, bias)

    def _stack(self, slot: Slot, dtype: torch.dtype, device: torch.device) -> PackedLayer:
        (count, n, k), parts = slot.shape, next(iter(self._sources[slot])).parts
        places = [Place(slot.weight, expert, part, parts) for expert in range(count) for part in range(parts)]
        if set(places) != self._sources[slot].keys():
            found = f"{len(self._sources[slot])} quantised layers, not {len(places)}"
            raise InputError(f"{slot.weight} has {found}; check for a missing shard, and quantise all experts alike")
        codes, biases = [], []
        for name in map(self._sources[slot].__getitem__, places):
            with naming(name):
                codes.append(self.reader.codes(name, name, (n // parts, k), device))
                biases.append(self.reader.bias(name, slot.bias is not None, device))
        with naming(slot.weight):
            bias = None
            if any(each is not None for each in biases):
                zeros = torch.zeros(n // parts, device=device)
                bias = torch.cat([zeros if each is None else each for each in biases]).view(count, -1)
            return slot.layer(*_pack_stack(codes, count, dtype), bias)


def _pack_stack(
    parts: Sequence[Codes | Fp4Codes], experts: int, dtype: torch.dtype
) -> tuple[PackedWeight, torch.Tensor | None]:
    integers, step = [each for each in parts if isinstance(each, Codes)], len(parts) // experts
    if not integers:
        return stacked([each for each in parts if isinstance(each, Fp4Codes)], experts).pack(dtype), None
    if len(integers) < len(parts):
        raise InputError("some experts hold integers and some floats; quantise them alike")
    return pack_experts([fuse(integers[first : first + step]) for first in range(0, len(parts), step)], dtype)


def _class_at(model: nn.Module, place: Place) -> str:
    return type(model.get_submodule(place.name.rpartition(".")[0])).__name__
