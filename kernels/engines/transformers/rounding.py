"""Which of a dense model's weights are rounded as it loads, and to what."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.core.keys.dense import PER_CHANNEL, TILE_K, DenseKey
from gemmtune.kernels.core.keys.registry import format_key_type, plain_value
from gemmtune.kernels.formats.fp4.packing import FORMATS as FP4_FORMATS
from gemmtune.kernels.formats.fp4.packing import quantize_fp4
from gemmtune.kernels.formats.int4.packing import Int4Weight
from gemmtune.kernels.formats.int8.packing import Int8Weight
from gemmtune.kernels.formats.packed import packing
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.models.quantization.scheme import exact_group
from gemmtune.kernels.models.slots import Slot, dense_experts, is_plain, routers, slots
from gemmtune.kernels.models.swap import named

_FORMATS: dict[str, type[PackedWeight]] = {"int4": Int4Weight, "int8": Int8Weight}


@dataclass(frozen=True)
class Rounding:
    format: str
    group_size: int
    zero_points: bool
    skip: tuple[str, ...]

    @classmethod
    def of(cls, quantize: str, group_size: int | None, zero_points: bool, skip: str | Iterable[str] | None) -> Self:
        if quantize not in (names := (*_FORMATS, *FP4_FORMATS)):
            raise InputError(f"quantize must be {' or '.join(map(repr, names))}, not {quantize!r}")
        sizes = {} if group_size is None else {"group_size": plain_value("group_size", group_size)}
        key = format_key_type(quantize)(TILE_K, 2 * TILE_K, zero_points=bool(zero_points), **sizes)  # It checks them.
        patterns = (skip,) if isinstance(skip, str) else tuple(skip or ())
        return cls(quantize, key.group_size, key.zero_points, patterns)

    def choose(self, model: Any) -> list[Slot]:
        """All but the head, tied weights, routers, what the model keeps in float32, and what `skip` names."""
        found, experts = list(slots(model).values()), dense_experts(model)
        skipped = {*named([each.owner for each in found], self.skip), *routers(model)}
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        dense_parts = set(model._keep_in_fp32_modules_strict or ())

        def is_wanted(slot: Slot) -> bool:
            module = model.get_submodule(slot.owner)
            is_kept = slot.owner in skipped or slot.weight in tied or dense_parts.intersection(slot.owner.split("."))
            return is_plain(module) and not is_kept and module is not model.get_output_embeddings()

        wanted = list(filter(is_wanted, found))
        unfit = {each.owner for each in wanted if self._group_size(each) is None}
        unit, way = (self.group_size, "quantize='int8'") if self.format in FP4_FORMATS else (32, "group_size=-1")
        if not (chosen := [each for each in wanted if each.owner not in unfit]):
            raise InputError(f"it has no layer to quantise; check skip, or use {way} if no K is a multiple of {unit}")
        if unfit:
            _warn(sorted(unfit), f"K is not a multiple of {unit}; {way} quantises them")
        if unknown := sorted(set(experts) - {each.owner for each in found}):
            _warn(unknown, "these experts do not follow transformers' interface for them")
        return chosen

    def key(self, slot: Slot) -> DenseKey:
        *_, n, k = slot.shape
        group_size = self._group_size(slot) or PER_CHANNEL
        return format_key_type(self.format)(n, k, group_size=group_size, zero_points=self.zero_points)

    def round(self, slot: Slot, weight: torch.Tensor) -> PackedWeight:
        if self.format in FP4_FORMATS:
            return quantize_fp4(weight, self.format)
        packed = packing.quantize(self.format, weight, self.key(slot).group_size, self.zero_points)
        return _FORMATS[self.format].of(*packed)

    def _group_size(self, slot: Slot) -> int | None:
        """Smaller for a layer whose K the chosen size does not divide."""
        if self.format in FP4_FORMATS:
            return None if slot.shape[-1] % self.group_size else self.group_size
        return PER_CHANNEL if self.group_size == PER_CHANNEL else exact_group(self.group_size, slot.shape[-1])


def _warn(names: list[str], cause: str) -> None:
    warnings.warn(f"{len(names)} modules, such as {names[0]}, stay dense: {cause}", stacklevel=2)
