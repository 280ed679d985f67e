"""What our linear kernel and our experts share: taking a layer over from vLLM, or handing it back."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

import torch
from torch import nn
from vllm.model_executor.utils import replace_parameter

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.cuda.devices import describe
from gemmtune.kernels.dispatch import dispatcher
from gemmtune.kernels.engines.vllm.policy import Matchup
from gemmtune.kernels.models.layer import PackedLayer

P = TypeVar("P", bound=PackedLayer)


class Replacement(ABC, Generic[P]):
    """vLLM calls it in place of `own`, its kernel or method for one layer."""

    own: Any
    matchup: Matchup
    packed: tuple[P, ...] = ()  # once the layer is ours
    refusal: str | None = None  # once it is handed back
    note: str | None = None  # for the user, where ours computes something else than the checkpoint asks

    @abstractmethod
    def install(self, chosen: object) -> None:
        """Makes vLLM call `chosen`, which is this object or `own`."""

    @abstractmethod
    def _pack(self, layer: nn.Module) -> Mapping[str, P]:
        """Our layers, each under the name of the parameter that held its codes. It leaves `layer` as it was."""

    @abstractmethod
    def _sources(self, layer: nn.Module) -> Iterable[str]:
        """The parameters that `_pack` makes needless."""

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        try:
            packed = self._pack(layer)
            for each in packed.values():  # In the batch-invariant mode, this refuses a key that has no order.
                dispatcher.current.order(each.key, describe(each.packed.device))
        except Exception as error:  # Whatever went wrong, vLLM's kernel can still have the layer.
            if self.packed:  # A reload, which cannot change kernels under captured graphs.
                raise
            self.refusal = str(error) if isinstance(error, InputError) else f"packing them failed with {error!r}"
            self.install(self.own)
            self.own.process_weights_after_loading(layer)
            return
        if self.packed:
            packed = dict(zip(packed, map(_refill, self.packed, packed.values()), strict=True))
        for name in set(self._sources(layer)) - set(packed):
            replace_parameter(layer, name, getattr(layer, name).data.new_empty(0))
        for name, each in packed.items():
            # Under the codes' name, the bytes are where vLLM's LoRA and reloading look for a layer's weights.
            replace_parameter(layer, name, each.packed)
            each.packed = getattr(layer, name).data
        self.packed = tuple(packed.values())


def form(packed: PackedLayer) -> str:
    """All that a traced graph fixes of a layer."""
    return repr(packed)


@torch.no_grad()
def _refill(old: P, new: P) -> P:
    """Captured graphs hold the old addresses."""
    if form(new) != form(old):
        raise InputError(f"the new weights are {form(new)}, but the engine started with {form(old)}; restart it")
    for target, source in zip((*old.buffers(), *old.parameters()), (*new.buffers(), *new.parameters()), strict=True):
        target.copy_(source)
    return old
