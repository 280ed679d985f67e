"""Where a checkpoint's tensor goes. transformers 5 renames tensors, and stacks experts, as it loads them."""

import contextlib
import re
from dataclasses import dataclass
from typing import Any

from torch import nn

_EXPERT = re.compile(r"(.*)\.(\d+)\.(\w+)\.weight")
# For models whose own checkpoints are stacked, but which quantisers store one expert at a time.
_PARTS = {"gate_proj": ("gate_up_proj", 0, 2), "up_proj": ("gate_up_proj", 1, 2), "down_proj": ("down_proj", 0, 1)}


@dataclass(frozen=True)
class Place:
    name: str  # of the model's tensor
    expert: int | None = None
    part: int = 0  # Gate is 0 of 2, and up is 1.
    parts: int = 1
    converted: bool = False  # transformers would split or permute it.


class Renaming:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._state = model, dict.fromkeys(model.state_dict(), True)
        self._renamings: list[Any] = []
        self._converters: list[Any] = []
        if hasattr(model, "base_model_prefix"):
            with contextlib.suppress(ImportError):  # transformers 4 renames nothing.
                from transformers.conversion_mapping import get_model_conversion_mapping

                for each in get_model_conversion_mapping(model):  # type: ignore[arg-type]
                    (self._converters if hasattr(each, "operations") else self._renamings).append(each)

    def place(self, stored: str) -> Place | None:
        """None if the model has no such tensor."""
        name, pattern = self._renamed(stored)
        if name not in self._state:
            return Place(stored) if stored in self._state else self._in_stack(name)
        if pattern is None:
            return Place(name)
        converter = next(each for each in self._converters if pattern in each.source_patterns)
        steps = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
        is_stacking = steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
        if not is_stacking or not (expert := _EXPERT.fullmatch(stored)):
            return Place(name, converted=True)
        return Place(name, int(expert[2]), converter.source_patterns.index(pattern), len(converter.source_patterns))

    def _renamed(self, stored: str) -> tuple[str, str | None]:
        if not self._renamings:
            return stored, None
        from transformers.core_model_loading import rename_source_key

        prefix = str(self._model.base_model_prefix)
        return rename_source_key(stored, self._renamings, self._converters, prefix, self._state)

    def _in_stack(self, name: str) -> Place | None:
        if not (expert := _EXPERT.fullmatch(name)) or expert[3] not in _PARTS:
            return None
        leaf, part, parts = _PARTS[expert[3]]
        if f"{expert[1]}.{leaf}" not in self._state:
            return None
        is_interleaved = not getattr(self._model.get_submodule(expert[1]), "is_concatenated", True)
        return Place(f"{expert[1]}.{leaf}", int(expert[2]), part, parts, converted=is_interleaved)
